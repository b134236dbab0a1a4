"""Build a response, or the chunks of a stream, from a request's choices."""

import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from draftloop.chat.tool_calls import MARKERS, CallReader, open_thinking
from draftloop.engine.grammar import Grammar
from draftloop.engine.request import AnswerText, Request
from draftloop.models.source import Source
from draftloop.serve.protocols.openai import Generation, Piece

_PROMPT_END = 16  # tokens, in which a template may have opened the thinking


class Choice:
    """Cuts one answer into pieces. Logprobs wait with the text that is held back."""

    def __init__(
        self, index: int, requests: Sequence[Request], calls: CallReader | None, prompt: int
    ) -> None:
        self.request, self._prompt, self._calls = requests[index], prompt, calls
        self._first = requests[index - self.request.choice]  # it alone scores the prompt
        self._text = AnswerText(self.request, MARKERS if calls else ())
        self._offsets: list[int] = []  # of the tokens that are yet to be sent
        self.tokens = 0  # sent so far

    def advance(self, length: int, finished: bool) -> Piece | None:
        """The next piece to send, if any, now that the request's text has `length` tokens."""
        request, text = self.request, self._text.read(length, finished)
        self._offsets += self._text.offsets
        text, calls = self._calls.push(text, finished) if self._calls else (text, [])
        if not (text or finished):
            return None
        tokens, opens = length - request.prompt_length, not self.tokens
        piece = Piece(
            text=text,
            offsets=self._offsets,
            logprobs=request.logprobs[self.tokens : tokens],
            calls=calls,
            prompt_index=self._prompt,
            prompt=request.text[: request.prompt_length] if opens else [],
            prompt_logprobs=self._first.prompt_logprobs if opens else [],
        )
        self.tokens, self._offsets = tokens, []
        return piece


class Reply:
    def __init__(
        self,
        body: Generation,
        requests: Sequence[Request],
        source: Source,
        judges: Mapping[str, Grammar],
        model: str,
    ) -> None:
        """`judges` has a grammar for the arguments of each strict tool."""
        self._body, self._requests, self._source = body, requests, source
        self._choices = [
            Choice(index, requests, self._call_reader(request, judges), index // body.n)
            for index, request in enumerate(requests)
        ]
        self._head = {
            "id": f"{body.id_prefix}-{uuid.uuid4().hex}",
            "object": body.chunk_object if body.stream else body.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def _call_reader(self, request: Request, judges: Mapping[str, Grammar]) -> CallReader | None:
        if not (names := {function.name for function in self._body.callable_tools()}):
            return None

        def valid(name: str, arguments: str) -> bool:
            return name in names and (name not in judges or judges[name].accepts(arguments))

        skips, ending = request.sampling.skip_special_tokens, request.text[-_PROMPT_END:]
        hidden = MARKERS.intersection(self._source.special_tokens.values()) if skips else ()
        thinking = None if request.grammar else open_thinking(self._source.tokenizer.decode(ending))
        most = None if self._body.parallel_tool_calls else 1
        return CallReader(valid, most, hidden, thinking, self._body.bare_calls)

    def whole(self) -> dict[str, Any]:
        choices = [
            self._advance(at, len(r.text), r.finish_reason) for at, r in enumerate(self._requests)
        ]
        return self._head | {"choices": choices} | self._totals()

    def chunk(self, index: int, length: int, finish_reason: str | None) -> dict[str, Any] | None:
        if (choice := self._advance(index, length, finish_reason)) is None:
            return None
        options = self._body.stream_options
        running = options.include_usage and options.continuous_usage_stats
        return self._head | {"choices": [choice]} | ({"usage": self._usage()} if running else {})

    def closing_chunks(self) -> list[dict[str, Any]]:
        wanted = self._body.stream_options.include_usage
        return [self._head | {"choices": []} | self._totals()] if wanted else []

    def _advance(self, index: int, length: int, finish_reason: str | None) -> dict[str, Any] | None:
        if (piece := self._choices[index].advance(length, finish_reason is not None)) is None:
            return None
        reason = "tool_calls" if piece.calls and finish_reason == "stop" else finish_reason
        return {"index": index, **self._body.content(piece, self._source), "finish_reason": reason}

    def _usage(self) -> dict[str, Any]:
        firsts = [request for request in self._requests if not request.choice]
        read, written = sum(r.prompt_length for r in firsts), sum(c.tokens for c in self._choices)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(request.reused for request in firsts)},
        }

    def _totals(self) -> dict[str, Any]:
        each = [request.speculation() for request in self._requests]
        sums = {key: sum(one[key] for one in each) for key in ("steps", "drafted", "accepted")}
        return {"usage": self._usage(), "speculation": each[0] | sums}
