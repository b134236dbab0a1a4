"""A record as a conversation: OpenAI's chat and batch files, ShareGPT, Alpaca and MT-Bench."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from draftloop.data.reading.json_files import parse
from draftloop.data.reading.records import BadRecord

Turn = dict[str, Any]

_LISTS = ("messages", "conversations", "conversation", "turns")
_TEXTS = ("prompt", "question", "instruction", "query", "text", "input")
_ANSWERS = ("output", "response", "answer", "completion")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bard", "bot", "model", "function_call"), "assistant"
    ),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


@dataclass
class Conversation:
    messages: list[Turn] = field(default_factory=list)  # up to the turn to be answered
    answer: Turn | None = None  # the record's own
    follow_ups: list[str] = field(default_factory=list)  # each asked once the last is answered
    tools: list[dict[str, Any]] = field(default_factory=list)
    left_out: int = 0  # parts that are not text, and tools that are not functions
    category: str | None = None


def prompt_fields(column: str | None) -> tuple[str, ...]:
    """In the order of preference."""
    return (
        (column.strip().casefold(),)
        if column
        else (_LISTS[0], *_TEXTS[:3], *_LISTS[1:], *_TEXTS[3:])
    )


def understand(record: Any, column: str | None) -> Conversation:
    if isinstance(record, BadRecord):
        raise record
    wanted = prompt_fields(column)
    fields = _fields(
        {wanted[0] if column else "prompt": record} if isinstance(record, str) else record
    )
    if isinstance(fields.get("body"), Mapping) and not fields.keys() & set(wanted):
        fields = _fields(fields["body"])
    name = next((name for name in wanted if name in fields), None)
    if name is None:
        found = ", ".join(fields)[:200] or "none"
        raise BadRecord(f"no field holds a prompt (found {found}). Pass --column")
    value, result = fields[name], Conversation()
    if isinstance(value, str) and (column or name in _LISTS):
        opening = "".join(value[:200].split())
        value = _structure(value) if opening.startswith('[{"' if column else "[") else value
    if isinstance(value, list) and name == "turns" and all(isinstance(x, str) for x in value):
        first, *result.follow_ups = [_text(turn, name) for turn in value or [""]]
        result.messages = [{"role": "user", "content": first}]
    elif isinstance(value, list) or (name in _LISTS and not column):
        _read_turns(value, name, result)
        _read_tools(fields.get("tools"), result)
    else:
        _read_instruction(_text(value, name), fields, name, result)
    system = fields.get("system", fields.get("instructions") if name == "input" else None)
    if isinstance(system, str) and system.strip() and result.messages[0]["role"] != "system":
        result.messages.insert(0, {"role": "system", "content": system})
    if isinstance(category := fields.get("category"), str | int):
        result.category = str(category).strip() or None
    return result


def _fields(record: Any) -> dict[str, Any]:
    """By lower-case name. A key that is written that way wins over one that is not."""
    if not isinstance(record, Mapping):
        raise BadRecord('expected an object such as {"prompt": "..."}')
    given = {key: value for key, value in record.items() if value is not None}
    folded = {key.strip().casefold(): value for key, value in given.items()}
    return folded | {key: given[key] for key in folded if key in given}


def _structure(value: Any) -> Any:
    """A table holds a list as JSON text."""
    return parse(value) if isinstance(value, str) else value


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise BadRecord(f"'{name}' must be text, and not empty")
    return value


def _read_instruction(text: str, fields: dict[str, Any], name: str, result: Conversation) -> None:
    history = _structure(fields.get("history"))
    for pair in history if isinstance(history, list) else ():
        if isinstance(pair, list) and [type(x) for x in pair] == [str, str]:
            result.messages += [{"role": "user", "content": pair[0]}]
            result.messages += [{"role": "assistant", "content": pair[1]}]
        else:
            result.left_out += 1
    extras = (fields.get(key) for key in ("input", "context") if key != name)
    parts = [text, *(x for x in extras if isinstance(x, str) and x)]
    result.messages.append({"role": "user", "content": "\n\n".join(parts)})
    answers = (fields.get(key) for key in _ANSWERS if key != name)
    if answer := next((x for x in answers if isinstance(x, str) and x.strip()), None):
        result.answer = {"role": "assistant", "content": answer}


def _read_tools(value: Any, result: Conversation) -> None:
    tools = _structure(value) if value else []
    for tool in tools if isinstance(tools, list) else [None]:
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if isinstance(function, Mapping) and "name" in function:
            known = {"parameters": function.get("input_schema")} | dict(function)
            shown = {key: known.get(key) for key in ("name", "description", "parameters")}
            result.tools.append({"type": "function", "function": _fields(shown)})
        else:
            result.left_out += 1


def _read_turns(value: Any, name: str, result: Conversation) -> None:
    if not isinstance(value, list) or not all(isinstance(turn, Mapping) for turn in value):
        raise BadRecord(f"'{name}' must be a list of turns with role and content")
    turns = [_turn(_fields(turn), name, result) for turn in value]
    while turns and turns[-1]["role"] == "assistant":
        result.answer = turns.pop()
    if not turns:
        raise BadRecord(f"'{name}' has no turn to answer")
    result.messages = turns


def _turn(fields: dict[str, Any], name: str, result: Conversation) -> Turn:
    role, calls = fields.get("role", fields.get("from")), fields.get("tool_calls")
    content = fields.get("content", fields.get("value", "" if calls else None))
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part["text"] for part in content if isinstance(part.get("text"), str)]
        result.left_out += len(content) - len(texts)
        content = "\n".join(texts) if texts else None
    if not (isinstance(role, str) and isinstance(content, str)):
        raise BadRecord(f"each turn of '{name}' needs a role and content that is text")
    if (known := _ROLES.get(role.strip().casefold())) is None and "role" not in fields:
        raise BadRecord(f"a turn is from '{role[:64]}', which is no known role")
    turn: Turn = {"role": known or role, "content": content}
    if calls:
        turn["tool_calls"] = _calls(calls)
    return turn | {key: fields[key] for key in ("tool_call_id", "name") if key in fields}


def _calls(calls: Any) -> list[dict[str, Any]]:
    """As chat templates read them: with their arguments parsed."""
    try:
        return [
            {"id": call.get("id"), "type": "function", "function": _called(call["function"])}
            for call in calls
        ]
    except (AttributeError, KeyError, TypeError):
        raise BadRecord("each of 'tool_calls' needs a function with a name") from None


def _called(function: Mapping[str, Any]) -> dict[str, Any]:
    given = function.get("arguments") or {}
    parsed = _structure(given)
    return {
        "name": function["name"],
        "arguments": given if isinstance(parsed, BadRecord) else parsed,
    }
