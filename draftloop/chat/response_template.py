"""Read an answer with transformers' parser, for a model that ships a response template."""

import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from draftloop.chat.call_formats import CLOSE, OPEN
from draftloop.chat.parts import Call, Part
from draftloop.chat.thinking import COMMON_TAGS, Tags
from draftloop.chat.tool_calls import Callables

log = logging.getLogger(__name__)

THINKING_FIELDS = "reasoning_content", "reasoning", "thinking"
_EXAMPLES = (
    f'{OPEN}\n{{"name": "f", "arguments": {{"a": "b"}}}}\n{CLOSE}',
    f"{OPEN}\n<function=f>\n<parameter=a>\nb\n</parameter>\n</function>\n{CLOSE}",
)
_FAULTS = ValueError, LookupError, TypeError, RecursionError


def shipped_template(tokenizer: Any) -> Mapping[str, Any] | None:
    """The tokenizer's response template, if it has one that transformers can read."""
    if template := getattr(tokenizer, "response_template", None):
        try:
            TemplateReader(template, Callables({}))
            return template
        except _FAULTS as fault:
            log.warning("The model's response template is not used: %s", fault)
    return None


def thinking_tags(template: Mapping[str, Any]) -> Tags | None:
    """The tags around the thinking, if the template gives them as texts, or has the common ones."""
    for field in (template["fields"].get(name, {}) for name in THINKING_FIELDS):
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            return Tags(field["open"], field["close"])
        closer = str(field.get("close") or field.get("close_pattern")).replace("\\", "")
        if common := next((x for x in COMMON_TAGS if x.closer in closer), None):
            return common
    return None


def needs_parser(template: Mapping[str, Any]) -> bool:
    """Whether it has markup that our own readers do not know. Only they stream arguments."""
    fields = template["fields"].keys()
    if fields & THINKING_FIELDS and not thinking_tags(template):
        return True
    if "tool_calls" not in fields:
        return not fields <= {*THINKING_FIELDS, "content"}
    tools = Callables({"f": {}})
    read = (TemplateReader(template, tools).push(text, finished=True) for text in _EXAMPLES)
    return not any(part.call and part.text == '{"a": "b"}' for parts in read for part in parts)


class TemplateReader:
    """Passes text on as it comes, and each call once it is whole.

    From a call that the parser cannot read, or that is of no listed tool, the rest is text.
    """

    def __init__(self, template: Mapping[str, Any], tools: Callables) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        listed = [{"name": name, "parameters": x} for name, x in tools.schemas.items()]
        self._parser: Any = ResponseParser(dict(template), prefix="", tools=[*listed])
        self._tools, self._count = tools, 0
        self._text = ""  # since the last part that was passed on
        self._seen = 0  # characters of it that belong to the open call
        self._passed = 0  # characters before it
        self.thinking = range(0)  # the characters that were read as thinking
        self.broken: set[Call] = set()  # it stays empty, since no call is passed on in part

    def push(self, piece: str, finished: bool) -> list[Part]:
        self._text += piece
        parts: list[Part] = []
        try:
            for event in self._events(piece, finished) if self._parser else ():
                parts += self._parts(event)
        except _FAULTS:
            self._parser = None
        if self._parser is None:
            parts, self._text = [*parts, Part("text", self._text)], ""
        return parts

    def _events(self, piece: str, finished: bool) -> Iterator[dict[str, Any]]:
        for line in piece.splitlines(keepends=True):  # a fault loses the events of its own feed
            yield from self._parser.feed(line)
        if finished:
            yield from self._parser.finalize()[1]

    def _parts(self, event: dict[str, Any]) -> list[Part]:
        kind, field, parts = event["type"], event["field"], []
        if kind == "region_chunk":
            self._seen = self._text.index(event["text"], self._seen) + len(event["text"])
        if field != "tool_calls" and kind == "region_chunk":
            parts = [Part("thinking" if field in THINKING_FIELDS else "text", event["text"])]
        elif field == "tool_calls" and kind == "region_close":
            value = event["value"]
            parts = [*map(self._call, value if isinstance(value, list) else [value])]
        if parts and parts[0].kind == "thinking":
            end = self._passed + self._seen
            self.thinking = range(self.thinking.start or end - len(event["text"]), end)
        if parts:
            self._passed += self._seen
            self._text, self._seen = self._text[self._seen :], 0
        return parts

    def _call(self, value: Any) -> Part:
        name, given = value["function"]["name"], value["function"]["arguments"]
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        if not self._tools.allow(name, arguments):
            raise ValueError("no call of a listed tool")
        call, self._count = Call.new(self._count, name), self._count + 1
        dropped = self._tools.most is not None and call.number >= self._tools.most
        return Part("call", "" if dropped else arguments, call)
