"""Tell tool calls from text as an answer streams, and pass their arguments on as they are written.

A call follows one of the opening tags, or else calls are the whole answer, as Llama 3's are.
`call_formats` reads the call itself.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from draftloop.chat.call_formats import (
    CLOSERS,
    FUNCTION,
    OPENERS,
    Written,
    checked_arguments,
    read_call,
)
from draftloop.chat.parts import Call, Part, before_partial

# The reader must see these, also where they are special tokens.
MARKERS = frozenset({*OPENERS, *CLOSERS, "[CALL_ID]", "[ARGS]"})

_OPENER, _CLOSER = ("|".join(map(re.escape, tags)) for tags in (OPENERS, CLOSERS))
_TAG = re.compile(rf"(?:(?<!\s)\s+)?(?:(?:{_OPENER})\s*+(?:\[\s*+(?=\{{))?|(?={FUNCTION}))")
_BARE = re.compile(r"\s*+(?:\[\s*+)?(?=\{|\Z)")
_NEXT = re.compile(r"[\s;,]*+(?:\]?[\s;,]*+\[?\s*+)(?=\{)")
_AFTER = re.compile(rf"(?:\s*+\])?(?:[\s;,]*+(?:{_CLOSER}|\Z))?")
_PUNCTUATION = " \t\r\n;,[]"


@dataclass(frozen=True)
class Callables:
    """The tools that an answer may call."""

    schemas: Mapping[str, Any]  # each tool's parameters, by its name
    # Whether some arguments fit a strict tool. Its calls are held back until they are whole.
    judges: Mapping[str, Callable[[str], bool]] = field(default_factory=dict)
    most: int | None = None  # calls beyond this many are dropped
    bare: bool = True  # an answer that is only JSON may be a call
    streamed: bool = False  # arguments are passed on before their call is known to be sound

    def streams(self, name: str) -> bool:
        return self.streamed and name in self.schemas and name not in self.judges

    def allow(self, name: str, arguments: str) -> bool:
        if name not in self.schemas or (usual := checked_arguments(arguments)) is None:
            return False
        return name not in self.judges or self.judges[name](usual)


class CallReader:
    """Holds text back from where a call may begin. What proves to be none is text after all.

    A streamed call cannot be taken back. If it proves to be cut off or malformed, it is noted in
    `broken`, and reading goes on behind it. How the text is cut into pieces changes nothing, so
    neither does a drafter.
    """

    def __init__(self, tools: Callables) -> None:
        self._tools, self._held = tools, ""
        self._at_start, self._behind_call = tools.bare, False
        self._count, self._sent = 0, 0  # of the calls so far, and of the open one's arguments
        self._open: Call | None = None
        self.broken: set[Call] = set()

    def push(self, piece: str, finished: bool) -> list[Part]:
        """The text and arguments that are now final."""
        self._held += piece
        return list(self._read(finished)) if finished or self._tools.streamed else []

    def _read(self, finished: bool) -> Iterator[Part]:
        while lead := self._next_call(finished):
            yield Part("text", self._take(lead.start()))
            at = len(lead[0])
            call = read_call(self._held, at, self._tools.schemas, finished)
            if call and call.named_first and self._tools.streams(call.name):
                yield from self._arguments(call)
            if not finished and (call is None or call.end is None):
                return
            self._at_start = False
            if call and call.end and self._tools.allow(call.name, call.arguments):
                yield from self._arguments(call)
                self._end_call(call.end)
            elif call and call.end and self._open:
                self.broken.add(self._open)
                self._end_call(call.end)
            else:
                self._behind_call = False
                yield Part("text", self._take(max(at, 1)))
        if not self._behind_call:
            yield Part("text", self._take(self._final_text(finished)))

    def _next_call(self, finished: bool) -> re.Match[str] | None:
        """The markup that may lead to the next call. That behind the last call is dropped."""
        if self._at_start:
            bare = _BARE.match(self._held)
            if bare and (self._tools.streamed or self._is_bare()):
                return bare
            self._at_start = False
        if self._behind_call:
            if following := _NEXT.match(self._held):
                return following
            rest = self._held.lstrip(_PUNCTUATION)
            if not finished and any(x.startswith(rest) and x != rest for x in CLOSERS):
                return None
            self._take(_after_call(self._held, 0))
            self._behind_call = False
        return _TAG.search(self._held)

    def _is_bare(self) -> bool:
        """Whether the held text is calls and nothing else."""
        text, at, following = self._held, 0, _BARE.match(self._held)
        while following:
            call = read_call(text, following.end(), self._tools.schemas, finished=True)
            if not (call and call.end and self._tools.allow(call.name, call.arguments)):
                return False
            following = _NEXT.match(text, at := call.end)
        return not text[_after_call(text, at) :].strip()

    def _arguments(self, call: Written) -> Iterator[Part]:
        """What is new of a call's arguments."""
        if self._tools.most is None or self._count < self._tools.most:
            self._open = self._open or Call.new(self._count, call.name)
            yield Part("call", call.arguments[self._sent :], self._open)
            self._sent = len(call.arguments)

    def _end_call(self, end: int) -> None:
        self._take(end)
        self._count, self._open, self._sent, self._behind_call = self._count + 1, None, 0, True

    def _final_text(self, finished: bool) -> int:
        """How many of the held characters are text, whatever follows them."""
        if finished:
            return len(self._held.rstrip() if self._count else self._held)
        return len(self._held[: before_partial(self._held, [*OPENERS, FUNCTION])].rstrip())

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken


def _after_call(text: str, end: int) -> int:
    """Where the markup behind a call ends."""
    return after.end() if (after := _AFTER.match(text, end)) else end
