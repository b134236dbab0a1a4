"""A conversation with a tag in each of its texts, which shows what a template leaves out."""

import re
import secrets
from typing import Any

from draftloop.chat.messages import Chat, Turn

# Digits come through any filter unchanged. The one 9 keeps a tag from overlapping another.
_TAG = "9" + "".join(secrets.choice("012345678") for _ in range(14))
_TAGS = re.compile(rf"{_TAG}\d{{7}}")


class Probe:
    """Holds the tagged conversation as `chat`. Reasoning before the turn `since` gets no tag."""

    def __init__(self, chat: Chat, since: int = 0) -> None:
        self._tags: set[str] = set()
        turns = [self._turn(turn, at >= since) for at, turn in enumerate(chat.turns)]
        tools = [tool | {"function": self._function(tool["function"])} for tool in chat.tools]
        self.chat = Chat(turns, tools)

    def is_whole_in(self, text: str) -> bool:
        return self._tags <= set(_TAGS.findall(text))

    def _tag(self) -> str:
        self._tags.add(tag := f"{_TAG}{len(self._tags):07}")
        return tag

    def _turn(self, turn: Turn, with_reasoning: bool) -> Turn:
        tagged = dict(turn)
        if turn["content"].strip() and turn["role"] == "assistant":
            tagged["content"] = self._tag()  # a template may cut the reasoning out of the real one
        elif turn["content"].strip():
            tagged["content"] = self._tag() + turn["content"] + self._tag()
        if with_reasoning and turn.get("reasoning_content", "").strip():
            tagged["reasoning_content"] = self._tag()
        if calls := turn.get("tool_calls"):
            tagged["tool_calls"] = [x | {"function": self._called(x["function"])} for x in calls]
        return tagged

    def _called(self, function: dict[str, Any]) -> dict[str, Any]:
        given = function["arguments"]
        arguments = self._keys(given) if isinstance(given, dict) else self._text(given)
        return {"name": self._text(function["name"]), "arguments": arguments}

    def _function(self, function: dict[str, Any]) -> dict[str, Any]:
        tagged = {key: self._text(value) for key, value in function.items()}
        schema = function["parameters"]
        if isinstance(schema, dict) and isinstance(properties := schema.get("properties"), dict):
            tagged["parameters"] = schema | {"properties": self._keys(properties)}
        return tagged

    def _keys(self, values: dict[str, Any]) -> dict[str, Any]:
        return {key + self._tag(): self._text(value) for key, value in values.items()}

    def _text(self, value: Any) -> Any:
        return value + self._tag() if isinstance(value, str) and value else value


def untagged(text: str) -> str:
    return _TAGS.sub("", text)
