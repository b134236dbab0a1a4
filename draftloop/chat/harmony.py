"""Read an answer in Harmony, the format of gpt-oss: messages, each with a header and a body.

A header names a channel, and for a call its recipient too:
`<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>`.

transformers' parser does not say where in the text a field stands, which the count of thinking
tokens needs. And it stops at a faulty call, behind which any further thinking would become text.
"""

import re
from typing import Literal

from draftloop.chat.parts import Call, Part, before_partial
from draftloop.chat.tool_calls import Callables

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONTROLS = frozenset({START, CHANNEL, MESSAGE, END})  # a tokenizer with these speaks Harmony
MARKERS = CONTROLS | {"<|constrain|>", "<|call|>", "<|return|>"}
EFFORTS = "low", "medium", "high"

_ENDS = END, "<|call|>", "<|return|>", START, CHANNEL  # the last two, if an end is left out
_BODY_END = re.compile("|".join(map(re.escape, _ENDS)))
_RECIPIENT = re.compile(r"\bto=functions\.([^\s<]+)")
_UNFINISHED_HEADER = re.compile(
    r"(?:<\|\w+\|>(?:assistant|analysis|commentary|final|[a-z]*)| to(?:=[^\s<]* ?|\Z)| json)*"
)


class HarmonyReader:
    """Passes thinking and text on as they come, and each call once it is whole.

    The analysis channel is thinking, and the others are text. So is a call that cannot be made.
    """

    def __init__(self, tools: Callables, in_text: bool = False) -> None:
        """`in_text` says that the prompt ends inside the answer's text, and not before a header."""
        self._tools, self._count = tools, 0
        self._held, self._passed = "", 0  # the second counts the characters before the first
        self._header: str | None = "" if in_text else None  # of the body that is being read
        self.thinking = range(0)  # the characters that were read as thinking
        self.broken: set[Call] = set()  # it stays empty, since no call is passed on in part

    def push(self, piece: str, finished: bool) -> list[Part]:
        self._held += piece
        parts: list[Part] = []
        while (header := self._read_header(finished)) is not None:
            end, called = _BODY_END.search(self._held), _RECIPIENT.search(header)
            if end or finished:
                size = end.start() if end else len(self._held)
            else:
                size = 0 if called else before_partial(self._held, _ENDS)
            call = self._call(called[1], self._held[:size]) if called else None
            parts.append(call or self._said(header, size))
            self._take(size)
            if not end:
                break
            self._header = None
        return parts

    def _read_header(self, finished: bool) -> str | None:
        """The header of the current message, once it is whole or the answer has ended."""
        if self._header is None:
            if (at := self._held.find(MESSAGE)) >= 0:
                self._header = self._take(at + len(MESSAGE))
            elif finished and (header := _UNFINISHED_HEADER.match(self._held)):
                self._header = self._take(header.end())
        return self._header

    def _said(self, header: str, size: int) -> Part:
        kind: Literal["thinking", "text"] = "thinking" if f"{CHANNEL}analysis" in header else "text"
        if kind == "thinking" and size:
            start = self.thinking.start if self.thinking else self._passed
            self.thinking = range(start, self._passed + size)
        return Part(kind, self._held[:size])

    def _call(self, name: str, arguments: str) -> Part | None:
        if not self._tools.allow(name, arguments):
            return None
        call, self._count = Call.new(self._count, name), self._count + 1
        dropped = self._tools.most is not None and call.number >= self._tools.most
        return Part("call", "" if dropped else arguments, call)

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        self._passed += count
        return taken
