"""Build a response, or the chunks of a stream, from a request's choices."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from draftloop.engine.request import AnswerText, Request
from draftloop.errors import RequestError
from draftloop.models.source import Source
from draftloop.serve.protocol import Generation, Piece

_MOST_ECHOED = 1_000_000  # logprobs in one reply


class Choice:
    """Cuts one answer into pieces. Logprobs wait with the text that is held back."""

    def __init__(self, body: Generation, request: Request, first: Request, source: Source) -> None:
        self._body, self._request, self._first, self._source = body, request, first, source
        self._text = AnswerText(request)
        self._tokens = self._characters = 0  # sent so far

    def advance(self, length: int, finish_reason: str | None) -> dict[str, Any] | None:
        """What there is to send, now that the request's text has `length` tokens."""
        request, text = self._request, self._text.read(length, finish_reason is not None)
        if not (text or finish_reason):
            return None
        tokens, opens = length - request.prompt_length, not self._tokens
        prompt = request.text[: request.prompt_length] if opens else []
        piece = Piece(
            text=text,
            offset=self._characters,
            logprobs=request.logprobs[self._tokens : tokens],
            prompt=prompt,
            prompt_logprobs=self._first.prompt_logprobs if opens else [],
        )
        self._tokens, self._characters = tokens, self._characters + len(text)
        content = self._body.content(piece, self._source)
        return {"index": request.choice, **content, "finish_reason": finish_reason}


class Reply:
    def __init__(self, body: Generation, requests: Sequence[Request], source: Source) -> None:
        first = requests[0]
        listed = first.sampling.prompt_logprobs
        if listed is not None and len(requests) * first.prompt_length * (1 + listed) > _MOST_ECHOED:
            raise RequestError(
                f"echo: n times the prompt's tokens times (logprobs + 1) exceeds {_MOST_ECHOED}.",
                "echo",
            )
        self._requests = requests
        self._choices = [Choice(body, request, requests[0], source) for request in requests]
        self._head = {
            "id": f"{body.id_prefix}-{uuid.uuid4().hex}",
            "object": body.chunk_object if body.stream else body.whole_object,
            "created": int(time.time()),
            "model": source.name,
        }

    def whole(self) -> dict[str, Any]:
        choices = [
            choice.advance(len(request.text), request.finish_reason)
            for choice, request in zip(self._choices, self._requests, strict=True)
        ]
        return self._head | {"choices": choices} | self._totals()

    def chunk(self, index: int, length: int, finish_reason: str | None) -> dict[str, Any] | None:
        choice = self._choices[index].advance(length, finish_reason)
        return choice and self._head | {"choices": [choice]}

    def usage_chunk(self) -> dict[str, Any]:
        return self._head | {"choices": []} | self._totals()

    def _totals(self) -> dict[str, Any]:
        first, written = self._requests[0], sum(len(request.answer) for request in self._requests)
        usage = {
            "prompt_tokens": first.prompt_length,
            "completion_tokens": written,
            "total_tokens": first.prompt_length + written,
            "prompt_tokens_details": {"cached_tokens": first.reused},
        }
        each = [request.speculation() for request in self._requests]
        sums = {key: sum(one[key] for one in each) for key in ("steps", "drafted", "accepted")}
        return {"usage": usage, "speculation": each[0] | sums}
