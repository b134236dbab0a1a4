"""Read a model's answer into thinking, text and tool calls, whole or as it streams."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from draftloop.chat import harmony
from draftloop.chat.harmony import HarmonyReader
from draftloop.chat.messages import Turn
from draftloop.chat.parts import Call, Part, joined, text_of
from draftloop.chat.response_template import (
    THINKING_FIELDS,
    TemplateReader,
    needs_parser,
    shipped_template,
    thinking_tags,
)
from draftloop.chat.thinking import COMMON_TAGS, Place, Tags, place_after
from draftloop.chat.tool_calls import MARKERS, Callables, CallReader

if TYPE_CHECKING:
    from draftloop.models.source import Source

_PROMPT_END = 16  # tokens, in which a template may have opened or closed the thinking

Reader = CallReader | TemplateReader | HarmonyReader


class AnswerFormat:
    """How one model marks its thinking and its calls. Threads can share one."""

    def __init__(self, source: "Source") -> None:
        self._source, tokenizer = source, source.tokenizer
        self.is_harmony = tokenizer.get_added_vocab().keys() >= harmony.CONTROLS
        shipped = None if self.is_harmony else shipped_template(tokenizer)
        known = str(tokenizer.chat_template) + " ".join(tokenizer.get_added_vocab())
        self._template = shipped if shipped and needs_parser(shipped) else None
        self.tags = next((x for x in COMMON_TAGS if x.closer in known), None)  # that it thinks in
        self.thinks_without_tags = self.is_harmony  # no pair of tags marks its thinking
        if shipped and shipped["fields"].keys() & THINKING_FIELDS:
            self.tags = thinking_tags(shipped)
            self.thinks_without_tags = self.tags is None
        own = [*harmony.MARKERS] if self.is_harmony else self._template
        self._markers = self._special_in([*COMMON_TAGS, self.tags, own])
        self._call_markers = self._markers | self._special_in([*MARKERS])

    def _special_in(self, markup: object) -> frozenset[str]:
        spelled = str(markup).replace("\\", "")  # a response template's patterns escape them
        return frozenset(x for x in self._source.special_tokens.values() if x in spelled)

    def markers(self, calls: bool = False) -> frozenset[str]:
        """The special tokens that a reader must see, if it looks for `calls` or if it does not."""
        return self._call_markers if calls else self._markers

    def start(self, prompt: Sequence[int], begun: str, constrained: bool) -> Place:
        """Where an answer stands after its prompt, which may end with the `begun` answer.

        Any model may open its thinking with the common tags. An answer that is `constrained` by a
        grammar may do so only with those that the model is known to use.
        """
        if self.is_harmony:
            spelled = (self._source.tokenizer.convert_ids_to_tokens(x) for x in reversed(prompt))
            last = next((x for x in spelled if x in harmony.MARKERS), None)
            return Place("answer" if constrained or last == harmony.MESSAGE else "start")
        own: list[Tags] = [self.tags] if self.tags else []
        tags = own if constrained else [*dict.fromkeys([*own, *COMMON_TAGS])]
        if begun.strip():
            place = Place("start", tuple(tags)).after(begun)[0]
            return Place(place.phase, place.tags) if place.phase == "thinking" else Place("answer")
        ending = self._source.decode(prompt[-_PROMPT_END:], skip_special_tokens=False)
        return place_after(ending, tags) if tags else Place("answer")

    def has_text(self, begun: str) -> bool:
        """Whether an answer that is `begun` holds more than thinking."""
        place, _, text = Place("start", (self.tags,) if self.tags else ()).after(begun)
        return bool((place.held if place.phase == "start" else text).strip())

    def reader(
        self, place: Place, tools: Callables, constrained: bool, skip_special_tokens: bool
    ) -> "AnswerReader":
        calls: Reader | None = None
        if self.is_harmony and not constrained:  # a grammar has calls written in Hermes's format
            calls = HarmonyReader(tools, in_text=place.phase == "answer")
        elif self._template and not constrained:
            calls = TemplateReader(self._template, tools)
        elif tools.schemas:
            calls = CallReader(tools)
        markers = self.markers(bool(tools.schemas))
        # Under a grammar, what looks like a marker is text that the grammar may have demanded.
        return AnswerReader(place, calls, markers, skip_special_tokens and not constrained)

    def turn(self, prompt: Sequence[int], answer: Sequence[int]) -> Turn:
        """A whole answer that could call no tool, as the turn that a client would send back."""
        reader = self.reader(self.start(prompt, "", False), Callables({}), False, True)
        special, ends = self._source.special_tokens, self._source.end_tokens
        shown = (x for x in answer if x not in special or special[x] in reader.markers)
        text = self._source.decode([x for x in shown if x not in ends], skip_special_tokens=False)
        parts = reader.push(text, finished=True)
        turn = {"role": "assistant", "content": text_of(parts, "text")}
        thought = text_of(parts, "thinking")
        return turn | {"reasoning_content": thought} if thought else turn


class AnswerReader:
    """Reads one answer. A call that the model only considers in its thinking is not made."""

    def __init__(
        self,
        place: Place,
        calls: Reader | None,
        markers: Collection[str] = (),
        hides: bool = True,
    ) -> None:
        """`markers` are the special tokens to spell out for it, which it `hides` from the text."""
        self._place, self._calls = place, calls
        self.markers, self._hidden = markers, markers if hides else ()
        self._newlines: str | None = None  # held from the thinking's end. None before it has text
        self._tagged = range(0)

    @property
    def thinking(self) -> range:
        """Which of the characters pushed so far are thinking, without its tags."""
        if isinstance(self._calls, TemplateReader | HarmonyReader) and not self._tagged:
            return self._calls.thinking
        return self._tagged

    @property
    def broken(self) -> Collection[Call]:
        """The calls that were passed on in part, and then proved to be cut off or malformed."""
        return self._calls.broken if self._calls else ()

    def push(self, piece: str, finished: bool) -> list[Part]:
        """The parts that are now final."""
        before = self._place
        self._place, thought, text = before.after(piece)
        if finished and self._place.phase == "thinking":
            thought += self._place.held
        elif finished and self._place.phase == "start":
            text += self._place.held
        if before.phase == "start":
            seen = before.held + piece
            opener = next((x for x, _ in before.tags if seen.lstrip().startswith(x)), "")
            self._tagged = range(start := seen.index(opener) + len(opener), start)
        self._tagged = range(self._tagged.start, self._tagged.stop + len(thought))
        rest = self._calls.push(text, finished) if self._calls else [Part("text", text)]
        return joined(map(self._shown, joined([Part("thinking", self._trimmed(thought)), *rest])))

    def _trimmed(self, thought: str) -> str:
        """Thinking without the newlines that part it from its tags."""
        thought = thought.lstrip("\n") if self._newlines is None else self._newlines + thought
        if thought:
            self._newlines = thought[len(thought.rstrip("\n")) :]
        return thought.rstrip("\n")

    def _shown(self, part: Part) -> Part:
        for marker in () if part.call else self._hidden:
            part = part._replace(text=part.text.replace(marker, ""))
        return part
