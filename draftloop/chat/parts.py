"""The parts that an answer is read into: thinking, text and tool calls."""

import uuid
from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple


class Call(NamedTuple):
    """Identifies one tool call of an answer."""

    number: int  # its place among the answer's calls
    id: str
    name: str

    @classmethod
    def new(cls, number: int, name: str) -> "Call":
        return cls(number, uuid.uuid4().hex[:9], name)  # Mistral's template insists on nine


class Part(NamedTuple):
    """A stretch of an answer. Neighbours of the same kind and call continue each other."""

    kind: Literal["thinking", "text", "call"]
    text: str  # for a call, this is its arguments as JSON
    call: Call | None = None

    def continues(self, other: "Part") -> bool:
        return (self.kind, self.call) == (other.kind, other.call)


def joined(parts: Iterable[Part]) -> list[Part]:
    """The parts without the empty ones, and with those that continue each other made one."""
    runs = groupby((x for x in parts if x.text), lambda part: (part.kind, part.call))
    return [Part(kind, "".join(x.text for x in run), call) for (kind, call), run in runs]


def text_of(parts: Iterable[Part], kind: str) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def before_partial(text: str, tags: Iterable[str]) -> int:
    """The length of `text` without an end that may be the beginning of one of the tags."""
    sizes = (n for tag in tags for n in range(1, len(tag)) if text.endswith(tag[:n]))
    return len(text) - max(sizes, default=0)
