"""Find where a model's thinking begins and ends, in text that arrives piece by piece.

Reading an answer and constraining it both use `Place`, so they agree on where the answer begins.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from draftloop.chat.parts import before_partial


class Tags(NamedTuple):
    opener: str
    closer: str


COMMON_TAGS = Tags("<think>", "</think>"), Tags("[THINK]", "[/THINK]")


class Place(NamedTuple):
    """Where an answer stands. Thinking can only be at its start.

    The gap is the one or two newlines behind the closing tag, which belong to neither side.
    """

    phase: Literal["start", "thinking", "gap", "answer"]
    tags: tuple[Tags, ...] = ()  # those that may open the thinking, or the pair that has
    held: str = ""  # text whose meaning depends on what follows

    def after(self, piece: str) -> tuple["Place", str, str]:
        """The place behind `piece`, the thinking that is now final, and the answer's text."""
        phase, tags, text, thought = self.phase, self.tags, self.held + piece, ""
        if phase == "start":
            start = text.lstrip()
            if opened := next((x for x in tags if start.startswith(x.opener)), None):
                phase, tags, text = "thinking", (opened,), start.removeprefix(opened.opener)
            elif any(x.opener.startswith(start) for x in tags):
                return Place(phase, tags, text), "", ""
        if phase == "thinking":
            thought, closed, text = text.partition(tags[0].closer)
            if not closed:
                final = before_partial(thought, [tags[0].closer])
                return Place(phase, tags, thought[final:]), thought[:final], ""
            phase = "gap"
        if phase == "gap":
            if text in ("", "\n"):
                return Place(phase, tags, text), thought, ""
            text = text.removeprefix("\n").removeprefix("\n")
        return Place("answer"), thought, text


def place_after(prompt: str, tags: Sequence[Tags] = COMMON_TAGS) -> Place:
    """Where an answer begins. A template may end its prompt by opening or closing the thinking."""
    ending = prompt.rstrip()
    for pair in tags:
        if ending.endswith(pair.opener.rstrip()):
            return Place("thinking", (pair,))
        if ending.endswith(pair.closer.rstrip()):
            return Place("answer")
    return Place("start", tuple(tags))
