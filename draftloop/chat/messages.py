"""The one normaliser: a conversation in any common layout, as the turns that templates read.

A turn has a `role` and a `content` that is text. An assistant's may have `reasoning_content` and
`tool_calls`, whose arguments are an object unless they are not JSON. A tool's may have a
`tool_call_id`, and any may have a `name`. The content of a turn with images is a list of OpenAI's
`text` and `image_url` parts. Normalising such turns again changes nothing.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from draftloop.chat.nesting import NESTING, too_deep
from draftloop.errors import RequestError

Turn = dict[str, Any]
Tool = dict[str, Any]

ROLES = ("system", "user", "assistant", "tool")
_CALLERS = ("function_call", "tool_call")  # ShareGPT's and ms-swift's roles for a call
_ALIASES = {
    **{role: role for role in ROLES},
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bot", "model", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response", "tool_result"), "tool"),
}
_TEXTS = (None, "text", "input_text", "output_text", "refusal")
_THOUGHTS = ("thinking", "reasoning", "reasoning_text", "summary_text", "redacted_thinking")
_CALLS = ("tool_use", "tool_call", "function_call", "custom_tool_call")
_RESULTS = ("tool_result", "function_call_output", "custom_tool_call_output")
_IMAGES = ("image_url", "input_image", "image")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_NEEDS = "a turn needs a role and content that is text"


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: list[Tool] = field(default_factory=list)

    @property
    def has_images(self) -> bool:
        return not all(isinstance(turn["content"], str) for turn in self.turns)


def normalise(
    messages: Any, tools: Any = (), left_out: list[str] | None = None, images: bool = False
) -> Chat:
    """Read OpenAI's chat and Responses layouts, Anthropic's, and those of fine-tuning tools.

    What is neither text nor an image, such as audio, is refused. If the caller passes `left_out`,
    it is named there instead. So are images then, unless the caller asks for `images`.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise RequestError("messages: give a list of turns, with role and content.", "messages")
    reader = _Reader(left_out, images or left_out is None)
    try:
        reader.add_tools(tools)
    except _Fault as fault:
        raise RequestError(f"tools: {fault}.", "tools") from None
    for number, message in enumerate(messages):
        try:
            reader.add_message(message)
        except _Fault as fault:
            raise RequestError(f"messages.{number}: {fault}.", "messages") from None
    return Chat([turn.finished() for turn in reader.turns], reader.tools)


def as_openai(turns: Sequence[Turn]) -> list[Turn]:
    """Normalised turns with each call's arguments as JSON text, which is how they are sent."""

    def sent(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        return call | {"function": function | {"arguments": _json_text(function["arguments"])}}

    return [
        turn | {"tool_calls": [*map(sent, turn["tool_calls"])]} if "tool_calls" in turn else turn
        for turn in turns
    ]


class _Fault(ValueError):
    """A turn that cannot be read. Its message says what is wrong, but not where."""


@dataclass
class _OpenTurn:
    """A turn whose parts are still being collected."""

    role: str
    labels: dict[str, str] = field(default_factory=dict)  # its tool_call_id and name
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    parts: list[dict[str, Any]] = field(default_factory=list)  # up to its last image

    def add_image(self, url: str) -> None:
        self.parts += [*self._last_text(), {"type": "image_url", "image_url": {"url": url}}]
        self.texts = []

    def _last_text(self) -> list[dict[str, Any]]:
        return [{"type": "text", "text": text}] if (text := "\n".join(self.texts)) else []

    def finished(self) -> Turn:
        content = self.parts + self._last_text() if self.parts else "\n".join(self.texts)
        turn: Turn = {"role": self.role, "content": content}
        if reasoning := "\n".join(filter(None, self.thoughts)):
            turn["reasoning_content"] = reasoning
        return turn | ({"tool_calls": self.calls} if self.calls else {}) | self.labels


class _Reader:
    def __init__(self, left_out: list[str] | None, images: bool) -> None:
        self.tools: list[Tool] = []
        self.turns: list[_OpenTurn] = []
        self._left_out, self._images = left_out, images
        self._thinking = False  # the last turn is a reasoning item, which the next one continues

    def add_tools(self, tools: Any) -> None:
        for tool in map(_fields_if_any, _listed(_parsed(tools) or ())):
            function = _fields_if_any(tool.get("function", tool))
            if not isinstance(name := function.get("name"), str):
                self._leave_out("a tool that is not a function with a name")
                continue
            shown: dict[str, Any] = {"name": name}
            if "description" in function:
                shown["description"] = function["description"]
            schema = _parsed(_first(function, "parameters", "input_schema"))
            shown["parameters"] = _NO_PARAMETERS if schema is None else schema
            self.tools.append({"type": "function", "function": _json_data(shown)})

    def add_message(self, message: Any) -> None:
        fields = _fields(message)
        kind = fields.get("type")
        if "role" in fields or "from" in fields:
            self._add_turn(fields)
        elif kind in (*_CALLS, *_THOUGHTS):  # the Responses API gives each its own item
            self._add_part(self._assistant(kind in _CALLS), fields)
            self._thinking = kind in _THOUGHTS
        elif kind in _RESULTS:
            self.turns.append(self._result(fields))
        elif isinstance(kind, str) and "content" not in fields:
            self._leave_out(f"an item of type '{kind[:64]}'")
        else:
            raise _Fault(_NEEDS)

    def _assistant(self, calling: bool) -> _OpenTurn:
        """The turn that an assistant's next piece belongs to. A call joins the text before it."""
        continues = self.turns and self.turns[-1].role == "assistant"
        if not (continues and (calling or self._thinking)):
            self.turns.append(_OpenTurn("assistant"))
        self._thinking = False
        return self.turns[-1]

    def _add_turn(self, fields: dict[str, Any]) -> None:
        given, role = _role(fields)
        content = _first(fields, "content", "value", "parts")
        self.add_tools(fields.get("tools"))  # Phi-4 keeps them on the system turn
        if role == "tool":
            self.turns.append(self._result(fields | {"content": content}))
        elif role == "assistant":
            turn = self._assistant(given in _CALLERS)
            turn.labels |= _labels(fields, "name")
            if given in _CALLERS and (calls := _written_calls(content)):
                turn.calls += calls
            else:
                self._add_content(turn, content)
            self._add_assistant_fields(turn, fields)
        else:
            turn, before = _OpenTurn(role, _labels(fields, "name")), len(self.turns)
            self._add_content(turn, content)  # Anthropic's results are parts of a user's turn
            if turn.calls or turn.thoughts or _first(fields, "tool_calls", "function_call"):
                raise _Fault("only an assistant's turn can hold tool calls or reasoning")
            if turn.texts or turn.parts or content == []:
                self.turns.append(turn)
            elif len(self.turns) == before:
                raise _Fault(_NEEDS)

    def _add_assistant_fields(self, turn: _OpenTurn, fields: dict[str, Any]) -> None:
        def texts(*keys: str) -> list[str]:
            return [
                *dict.fromkeys(text for key in keys for text in _texts(fields.get(key)) if text)
            ]

        plain = texts("reasoning_content", "reasoning", "thinking")
        turn.thoughts += plain or texts("reasoning_details", "thinking_blocks")
        turn.texts += texts("refusal", "tool_plan")
        calls = _parsed(fields.get("tool_calls") or fields.get("function_call")) or []
        turn.calls += map(_call, _listed(calls))
        if "audio" in fields:
            self._leave_out("audio")

    def _add_content(self, turn: _OpenTurn, content: Any) -> None:
        for part in () if content is None else _listed(content):
            if isinstance(part, str):
                turn.texts.append(part)
            else:
                self._add_part(turn, _fields(part))

    def _add_part(self, turn: _OpenTurn, part: dict[str, Any]) -> None:
        kind = part.get("type")
        if kind in _TEXTS and isinstance(text := _first(part, "text", "refusal", "value"), str):
            turn.texts.append(text)
        elif kind in _THOUGHTS:
            thought = _first(part, "thinking", "reasoning", "text", "value", "content")
            turn.thoughts += _texts(thought or part.get("summary"))
        elif kind in _CALLS:
            turn.calls.append(_call(part.get("value", part)))
        elif kind in _RESULTS:
            self.turns.append(self._result(part))
        elif kind in _IMAGES and self._images:
            if turn.role not in ("user", "tool"):
                raise _Fault("only a user's turn or a tool's result can hold an image")
            turn.add_image(_image_url(part))
        elif kind in _TEXTS[1:]:
            raise _Fault(f"a part of type '{kind}' needs its text")
        else:
            self._leave_out(f"a part of type '{str(kind or next(iter(part), ''))[:64]}'")

    def _result(self, fields: dict[str, Any]) -> _OpenTurn:
        called = {"tool_call_id": _first(fields, "tool_call_id", "tool_use_id", "call_id")}
        turn = _OpenTurn("tool", _labels(called, "tool_call_id") | _labels(fields, "name"))
        content = _first(fields, "content", "output")
        if isinstance(content, list | tuple) and content and all(map(_is_part, content)):
            self._add_content(turn, content)
        elif content is not None:
            turn.texts.append(_json_text(_json_data(content)))
        return turn

    def _leave_out(self, what: str) -> None:
        if self._left_out is None:
            raise _Fault(f"only text, images and functions are supported, not {what}. Leave it out")
        self._left_out.append(what)


def _role(fields: dict[str, Any]) -> tuple[str, str]:
    """The role as it was given, and as templates name it."""
    if not isinstance(given := _first(fields, "role", "from"), str):
        raise _Fault(_NEEDS)
    if role := _ALIASES.get(folded := given.strip().casefold()):
        return folded, role
    if "role" in fields and re.fullmatch(r"[\w -]{1,64}", given):
        return given, given  # some templates have roles of their own
    raise _Fault(f"a turn is from '{given[:64]}', which is no known role")


def _image_url(part: dict[str, Any]) -> str:
    """The URL of an image part, as OpenAI, Anthropic, MCP or transformers spells it."""
    held = _first(part, "image_url", "source", "image") or part
    if isinstance(held, Mapping):
        data = held.get("data")
        held = f"data:;base64,{data}" if isinstance(data, str) else held.get("url")
    if not isinstance(held, str):
        raise _Fault(f"a part of type '{part['type']}' needs a data: URL, or data in base64")
    return held


def _call(given: Any) -> dict[str, Any]:
    outer = _fields_if_any(given)
    function = _fields_if_any(_first(outer, "function", "custom") or outer)
    if not isinstance(name := function.get("name"), str):
        raise _Fault("each of 'tool_calls' needs a function with a name")
    written = _first(function, "arguments", "input", "parameters", "args")
    if (arguments := _parsed(written)) in (None, ""):
        arguments = {}
    arguments = _json_data(arguments) if isinstance(arguments, Mapping) else _json_text(written)
    called = _labels({"id": _first(outer, "call_id", "id")}, "id")
    return called | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _written_calls(content: Any) -> list[dict[str, Any]]:
    """The calls that a turn holds as JSON, or none if it holds anything else."""
    calls = _parsed(content)
    try:
        return [*map(_call, calls if isinstance(calls, list) else [calls])]
    except _Fault:
        return []


def _is_part(value: Any) -> bool:
    """Whether an item of a tool's result is a content part, and not the tool's own data."""
    kind = value.get("type") if isinstance(value, Mapping) else None
    if kind in _TEXTS[1:]:
        return isinstance(_first(value, "text", "value"), str)
    media = {"image_url", "input_audio", "source", "file", "file_id", "file_data", "mimeType"}
    return isinstance(kind, str) and bool(media & value.keys())


def _texts(value: Any) -> Iterator[str]:
    """The texts of a string, or of a list of strings or parts."""
    for item in _listed(value):
        text = _first(item, "text", "thinking", "content") if isinstance(item, Mapping) else item
        if isinstance(text, str):
            yield text


def _fields(value: Any) -> dict[str, Any]:
    """The fields that are not null, by lower-case name. An SDK's object is read as its JSON."""
    value = value.model_dump() if hasattr(value, "model_dump") else _parsed(value)
    if not isinstance(value, Mapping):
        raise _Fault(_NEEDS)
    return {str(key).strip().casefold(): x for key, x in value.items() if x is not None}


def _fields_if_any(value: Any) -> dict[str, Any]:
    return _fields(parsed) if isinstance(parsed := _parsed(value), Mapping) else {}


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _first(fields: Mapping[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _labels(fields: Mapping[str, Any], name: str) -> dict[str, str]:
    value = fields.get(name)
    return {name: str(value)} if isinstance(value, str | int) and value != "" else {}


def _parsed(value: Any) -> Any:
    """What a text spells in JSON. Any other text or value is returned as it is."""
    if not isinstance(value, str):
        return value.model_dump() if hasattr(value, "model_dump") else value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        return value if value.strip() else ""
    return value if too_deep(parsed) else parsed


def _json_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _json_data(value: Any) -> Any:
    """A copy in JSON's own types, so that later steps meet no others."""
    if too_deep(value):
        raise _Fault(f"it is nested over {NESTING} deep")
    try:
        return json.loads(json.dumps(value, default=str))
    except (TypeError, ValueError, RecursionError) as error:
        raise _Fault(f"it cannot be written as JSON ({error})") from None
