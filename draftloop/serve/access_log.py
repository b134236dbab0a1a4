"""A log line for each request, with its id. It holds none of the user's text."""

import logging
import re
import uuid
from collections.abc import Mapping, Sequence

from draftloop.backends.answer import Answer

log = logging.getLogger("draftloop.requests")


def request_id(headers: Mapping[str, str]) -> str:
    """The request's X-Request-Id, made safe to log. Serve sets one if the client did not."""
    return _tame(headers.get("x-request-id") or uuid.uuid4().hex)


def note_answers(name: str, answers: Sequence[Answer], seconds: float) -> None:
    first = answers[0]
    log.info(
        "request=%s route=%s version=%s prompt_tokens=%d tokens=%d finish=%s seconds=%.3f",
        name,
        first.origin.route,
        first.version,
        first.prompt_length,
        sum(answer.length for answer in answers),
        ",".join(sorted({answer.finish_reason or "cancelled" for answer in answers})),
        seconds,
    )


def note_status(name: str, status: int, field: str | None = None) -> None:
    log.info("request=%s status=%d field=%s", name, status, field and _tame(field))


def _tame(text: str) -> str:
    return re.sub(r"[^\w.:-]", "_", text[:128], flags=re.ASCII)
