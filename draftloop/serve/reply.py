"""A request's answers, cut into the pieces from which each API builds its reply."""

import json
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from draftloop.backends.native import Update
from draftloop.chat.answers import AnswerReader
from draftloop.chat.parts import Call, Part, joined
from draftloop.engine.request import AnswerText, Logprob, Request
from draftloop.models.source import Source
from draftloop.models.text import BROKEN

Json = dict[str, Any]


@dataclass(frozen=True)
class Piece:
    """An answer, or the next part of a streamed one."""

    parts: list[Part]
    tokens: list[int]
    offsets: list[int]  # where each of the tokens begins in the answer
    logprobs: list[Logprob]
    prompt: list[int]  # with the first piece only
    prompt_logprobs: list[Logprob]
    finish_reason: str | None  # with the last piece: stop, length or tool_calls


class Usage(NamedTuple):
    prompt: int
    cached: int  # of the prompt's tokens
    answer: int
    thinking: int  # of the answer's tokens


class Choice:
    """Cuts one answer into pieces. Tokens and logprobs wait with the text that is held back."""

    def __init__(self, request: Request, first: Request, reader: AnswerReader | None) -> None:
        """`first` is the first choice for the same prompt, which alone scores the prompt."""
        self.request, self._first, self._reader = request, first, reader
        self._text = AnswerText(request, reader.markers if reader else ())
        self._offsets: list[int] = []
        self._calls, self._characters = False, 0
        self.tokens = 0  # sent so far

    @property
    def thinking_tokens(self) -> int:
        """How many of the tokens sent so far are between the thinking's tags."""
        if not (span := self._reader and self._reader.thinking):
            return 0
        offsets, sent = self._offsets, self.tokens
        first = bisect_left(offsets, span.start, hi=sent)
        if self._characters <= span.stop:  # it is still thinking
            return sent - first
        # A token with the rest of a character has the offset of the next character.
        last_at_end = bisect_right(offsets, span.stop, hi=sent) - 1
        return max(bisect_left(offsets, span.stop, hi=sent), last_at_end) - first

    def is_broken(self, call: Call | None) -> bool:
        """Whether a call that was streamed in part proved to be cut off or malformed."""
        return bool(self._reader and call in self._reader.broken)

    def advance(self, length: int, finish_reason: str | None) -> Piece | None:
        """The next piece to send, if any, now that the request's text has `length` tokens."""
        request, reader, finished = self.request, self._reader, finish_reason is not None
        text = self._text.read(length, finished)
        self._offsets += self._text.offsets
        self._characters += len(text)
        parts = reader.push(text, finished) if reader else joined([Part("text", text)])
        if not (parts or finished):
            return None
        self._calls |= any(part.call for part in parts)
        calls = self._calls and reader and not reader.broken and finish_reason == "stop"
        sent, self.tokens = self.tokens, length - request.prompt_length
        return Piece(
            parts=parts,
            tokens=request.text[request.prompt_length + sent : length],
            offsets=self._offsets[sent:],
            logprobs=request.logprobs[sent : self.tokens],
            prompt=[] if sent else request.text[: request.prompt_length],
            prompt_logprobs=[] if sent else self._first.prompt_logprobs,
            finish_reason="tool_calls" if calls else finish_reason,
        )

    def stop_string(self, source: Source) -> str | None:
        """The stop string that ended the answer, if one did: the earliest in its last token."""
        sampling, answer = self.request.sampling, self.request.answer
        if not self._text.stopped:
            return None
        for skip in sampling.skip_special_tokens, False:  # a stop string can spell a special token
            text, known = (
                source.decode(answer, skip),
                source.decode(answer[:-1], skip).rstrip(BROKEN),
            )
            found = {text.find(x, max(0, len(known) - len(x) + 1)): x for x in sampling.stop}
            if places := found.keys() - {-1}:
                return found[min(places)]
        return None


class Answers:
    """All the answers to one HTTP request: `n` for each of its prompts."""

    def __init__(
        self,
        requests: Sequence[Request],
        readers: Sequence[AnswerReader | None],
        source: Source,
        model: str,
    ) -> None:
        """`model` is the name that replies give."""
        self.source, self.model, self._requests = source, model, requests
        self.choices = [
            Choice(request, requests[index - request.choice], reader)
            for index, (request, reader) in enumerate(zip(requests, readers, strict=True))
        ]

    def advance(self, update: Update) -> Piece | None:
        return self.choices[update.choice].advance(update.length, update.finish_reason)

    def whole(self) -> list[Piece]:
        """Each finished answer as one piece."""
        pieces = (x.advance(len(x.request.text), x.request.finish_reason) for x in self.choices)
        return [piece for piece in pieces if piece]

    def usage(self) -> Usage:
        firsts = [request for request in self._requests if not request.choice]
        return Usage(
            prompt=sum(request.prompt_length for request in firsts),
            cached=sum(request.reused for request in firsts),
            answer=sum(choice.tokens for choice in self.choices),
            thinking=sum(choice.thinking_tokens for choice in self.choices),
        )

    def speculation(self) -> Json:
        each = [request.speculation() for request in self._requests]
        counts = each[0].keys() & {"steps", "drafted", "accepted", "relaxed"}
        sums = {key: sum(one[key] for one in each) for key in counts}
        return each[0] | sums


class Reply(ABC):
    """Answers in one API's shape: either whole, or as server-sent events."""

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def events(self, update: Update) -> str:
        """The events that an update leads to, if any."""

    @abstractmethod
    def closing(self) -> str:
        """The events that end a stream whose answers have all finished."""

    @abstractmethod
    def failure(self, message: str, status: int) -> str:
        """The event that ends a stream which has failed."""


Writer = Callable[[Answers], Reply]


def event(value: Json, named: bool = False) -> str:
    """A server-sent event. A `named` one has the value's type as its name."""
    name = f"event: {value['type']}\n" if named else ""
    return f"{name}data: {json.dumps(value)}\n\n"
