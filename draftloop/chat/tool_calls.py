"""Read tool calls from a model's answer, as it streams.

| Models | Write |
| --- | --- |
| Hermes, Qwen | `<tool_call>{"name": ..., "arguments": ...}</tool_call>` |
| Mistral | `[TOOL_CALLS]name[ARGS]{...}`, or `[TOOL_CALLS]` and a JSON list |
| Llama 3 | JSON objects, as the whole answer |
"""

import json
import re
import uuid
from collections.abc import Callable, Collection
from typing import Any

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_MISTRAL = "[TOOL_CALLS]"
_THINKING = {"<think>": "</think>", "[THINK]": "[/THINK]"}
# The reader must see these, also where they are special tokens.
MARKERS = frozenset(
    {OPEN, CLOSE, _MISTRAL, "[CALL_ID]", "[ARGS]", *_THINKING.keys(), *_THINKING.values()}
)

_TAG = re.compile(rf"(?:(?<!\s)\s+)?(?:{OPEN}|{re.escape(_MISTRAL)})\s*")
_NAMED = re.compile(r"([\w.:-]+)\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*")
_AFTER = re.compile(rf"(?:[\s;,]*{CLOSE}|[\s;,]+(?=[{{\[]|\Z))?\s*")

Function = dict[str, str]  # a name, and arguments as JSON


def open_thinking(prompt: str) -> str | None:
    """The tag that closes the thinking which a prompt's last words have opened, if they have."""
    return next((end for tag, end in _THINKING.items() if prompt.rstrip().endswith(tag)), None)


class CallReader:
    """Holds text back from where a call may begin. What proves to be none is text after all.

    Thinking is always text: a call that the model only considers there is not made.
    """

    def __init__(
        self,
        valid: Callable[[str, str], bool],
        most: int | None,
        hidden: Collection[str] = (),
        thinking_until: str | None = None,
        bare: bool = True,
    ) -> None:
        """`valid` judges a call by its name and arguments. `hidden` markers never become text.

        With `bare`, an answer that is only JSON may be a call.
        """
        self._valid, self._most, self._hidden = valid, most, hidden
        self._thinking_until = thinking_until
        self._held, self._at_start, self._may_think = "", bare, not thinking_until

    def push(self, piece: str, finished: bool) -> tuple[str, list[dict[str, Any]]]:
        """The text that is now final and, at the end, the calls in OpenAI's shape."""
        self._held += piece
        text = self._take(self._thinking())
        functions: list[Function] = []
        if finished:
            rest = self._take(len(self._held))
            rest, functions = (rest, []) if self._thinking_until else self._split(rest)
            text += rest
        elif not self._thinking_until and (plain := self._take(self._plain())):
            text, self._at_start = text + plain, False
        for marker in self._hidden:
            text = text.replace(marker, "")
        # Mistral's template insists on ids of nine characters.
        return text, [
            {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}
            for function in functions[: self._most]
        ]

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _thinking(self) -> int:
        """How many of the held characters are thinking."""
        if self._may_think:
            start = self._held.lstrip()
            opened = (end for tag, end in _THINKING.items() if start.startswith(tag))
            self._thinking_until = next(opened, None)
            self._may_think = any(tag.startswith(start) for tag in _THINKING.keys() - {start})
        if not (end := self._thinking_until):
            return 0
        if end not in self._held:
            return _before_partial(self._held, [end])
        self._thinking_until = None
        return self._held.index(end) + len(end)

    def _plain(self) -> int:
        """How many of the held characters can be no part of a call."""
        if self._may_think or self._is_bare(self._held):
            return 0
        if tag := _TAG.search(self._held):
            return tag.start()
        return len(self._held[: _before_partial(self._held, [OPEN, _MISTRAL])].rstrip())

    def _is_bare(self, text: str) -> bool:
        return self._at_start and text.lstrip().startswith(("{", "["))

    def _split(self, text: str) -> tuple[str, list[Function]]:
        """The text that is no call, and the calls."""
        if self._is_bare(text):  # with no tag, JSON is a call only if nothing else follows
            functions, end = self._calls(text, len(text) - len(text.lstrip()))
            if functions and end == len(text):
                return "", functions
        rest, functions, kept, at = [], [], 0, 0
        while tag := _TAG.search(text, at):
            found, at = self._calls(text, tag.end())
            if found:
                rest.append(text[kept : tag.start()].rstrip())
                functions += found
                kept = len(text[:at].rstrip())
        return "".join([*rest, text[kept:].rstrip() if functions else text]), functions

    def _calls(self, text: str, at: int) -> tuple[list[Function], int]:
        """The run of valid calls that begins at `at`, and where it ends."""
        functions: list[Function] = []
        try:
            while not functions or text.startswith(("{", "["), at):
                named = _NAMED.match(text, at)
                value, end = json.JSONDecoder().raw_decode(text, named.end() if named else at)
                value = {"name": named[1], "arguments": value} if named else value
                listed = value if isinstance(value, list) and value else [value]
                functions += [self._function(call) for call in listed]
                at = after.end() if (after := _AFTER.match(text, end)) else end
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        return functions, at

    def _function(self, call: Any) -> Function:
        name = call["name"]
        given = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        given = json.loads(given) if isinstance(given, str) else given
        arguments = json.dumps(given, ensure_ascii=False, allow_nan=False)
        arguments.encode()  # an escape may have spelled half a surrogate pair
        if not (isinstance(given, dict) and self._valid(name, arguments)):
            raise ValueError(name)
        return {"name": name, "arguments": arguments}


def _before_partial(text: str, tags: list[str]) -> int:
    """The length of `text` without an end that may be the beginning of a tag."""
    sizes = (n for tag in tags for n in range(1, len(tag)) if text.endswith(tag[:n]))
    return len(text) - max(sizes, default=0)
