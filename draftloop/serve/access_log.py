"""A log line for each request, with its id. It holds none of the user's text."""

import logging
import re
import uuid
from collections.abc import Mapping, Sequence

from draftloop.engine.request import Request

log = logging.getLogger("draftloop.requests")


def request_id(headers: Mapping[str, str]) -> str:
    """The request's X-Request-Id, made safe to log. Serve sets one if the client did not."""
    return _tame(headers.get("x-request-id") or uuid.uuid4().hex)


def note_answers(name: str, requests: Sequence[Request], seconds: float) -> None:
    first = requests[0]
    log.info(
        "request=%s route=%s version=%s prompt_tokens=%d tokens=%d finish=%s seconds=%.3f",
        name,
        first.route,
        first.speculation()["version"],
        first.prompt_length,
        sum(len(request.answer) for request in requests),
        ",".join(sorted({request.finish_reason or "cancelled" for request in requests})),
        seconds,
    )


def note_refusal(name: str, status: int, field: str | None) -> None:
    log.info("request=%s status=%d field=%s", name, status, field and _tame(field))


def _tame(text: str) -> str:
    return re.sub(r"[^\w.:-]", "_", text[:128], flags=re.ASCII)
