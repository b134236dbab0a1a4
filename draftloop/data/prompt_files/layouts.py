"""Where a record keeps its conversation: chat and batch files, logs, ShareGPT, Alpaca, MT-Bench.

`draftloop.chat.messages` reads the turns themselves.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, get_args

from draftloop.chat.messages import Tool, Turn, normalise
from draftloop.chat.rendering import Effort, Rendering
from draftloop.data.prompt_files.image_columns import column_images, with_image_column
from draftloop.data.prompt_files.json_files import parse
from draftloop.data.prompt_files.records import BadRecord
from draftloop.errors import RequestError

_LISTS = ("messages", "conversations", "conversation", "turns")
_TEXTS = ("prompt", "question", "instruction", "query", "text", "input")
_ANSWERS = ("output", "response", "answer", "completion")
_SYSTEMS = ("system", "system_prompt")
_WRAPPERS = ("body", "request", "params", "responses_create_params")


@dataclass
class Conversation:
    messages: list[Turn] = field(default_factory=list)  # up to the turn to be answered
    answer: Turn | None = None  # the record's own
    follow_ups: list[str] = field(default_factory=list)  # each asked once the last is answered
    tools: list[Tool] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template
    left_out: int = 0  # parts that are not text, and tools that are not functions
    category: str | None = None


def prompt_fields(column: str | None) -> tuple[str, ...]:
    """The names of the fields that may hold a prompt, in order of preference."""
    return (
        (column.strip().casefold(),)
        if column
        else (_LISTS[0], *_TEXTS[:3], *_LISTS[1:], *_TEXTS[3:])
    )


def understand(record: Any, column: str | None, images: bool = False) -> Conversation:
    if isinstance(record, BadRecord):
        raise record
    if isinstance(record, str):
        record = {column or "prompt": record}
    outer = fields_of(record)
    fields, name, named = _locate(outer, column)
    value, result = fields[name], Conversation()
    left_out: list[str] = []
    if isinstance(value, str) and (named or name in _LISTS):
        opening = "".join(value[:200].split())
        value = _structure(value) if opening.startswith('[{"' if named else "[") else value
    if isinstance(value, list) and name == "turns" and all(isinstance(x, str) for x in value):
        first, *result.follow_ups = [_text(turn, name) for turn in value or [""]]
        value = [{"role": "user", "content": first}]
    elif not isinstance(value, list) and (named or name not in _LISTS):
        value = _history(fields, left_out) + _instruction(_text(value, name), fields, name)
    elif not isinstance(value, list):
        raise BadRecord(f"'{name}' must be a list of turns with role and content")
    if images:
        value = with_image_column(value, fields)
    else:
        left_out += ["an image"] * len(column_images(fields))
    try:
        chat = normalise(value, fields.get("tools") or fields.get("functions"), left_out, images)
        system = _system(fields, name, left_out)
    except RequestError as error:
        raise BadRecord(str(error).replace("messages", name, 1).rstrip(".")) from None
    turns = chat.turns
    while turns and turns[-1]["role"] == "assistant":
        result.answer = turns.pop()
    if not turns:
        raise BadRecord(f"'{name}' has no turn to answer")
    result.messages = [turn for turn in system if turn != turns[0]] + turns
    result.answer = result.answer or _answer(fields, name)
    result.tools, result.left_out = chat.tools, len(left_out)
    result.variables = template_variables(fields)
    if isinstance(category := (outer | fields).get("category"), str | int):
        result.category = str(category).strip() or None
    return result


def template_variables(request: Mapping[str, Any]) -> dict[str, Any]:
    """What a request asks of the chat template, in the fields of any of the three APIs."""

    def within(name: str, key: str) -> Any:
        return value.get(key) if isinstance(value := request.get(name), Mapping) else None

    thinking = within("thinking", "type")
    efforts = [
        "none" if thinking == "disabled" else request.get("reasoning_effort"),
        *(within(name, "effort") for name in ("reasoning", "output_config")),
    ]
    effort = next((x for x in efforts if x in get_args(Effort)), None)
    try:
        asked = Rendering.of(_structure(request.get("chat_template_kwargs") or None), effort)
    except RequestError as error:
        raise BadRecord(str(error).rstrip(".")) from None
    thinks = {"enable_thinking": True} if thinking in ("enabled", "adaptive") else {}
    return {**thinks, **asked.variables}


def _locate(fields: dict[str, Any], column: str | None) -> tuple[dict[str, Any], str, bool]:
    """The object that holds the prompt, the prompt's field, and whether `column` named that.

    A column may be a dotted path, and may name an object in which the prompt is then looked for.
    """
    wanted = prompt_fields(column)
    if name := next((name for name in wanted if name in fields), None):
        if column and isinstance(fields[name], Mapping):
            return _locate(fields_of(fields[name]), None)
        return fields, name, bool(column)
    head, _, rest = wanted[0].partition(".")
    for wrapper, within in [(head, rest)] * bool(rest) + [(x, column) for x in _WRAPPERS]:
        if isinstance(inner := _structure(fields.get(wrapper)), Mapping):
            return _locate(fields_of(inner), within)
    found = ", ".join(fields)[:200] or "none"
    raise BadRecord(f"no field holds a prompt (found {found}). Pass --column")


def fields_of(record: Any) -> dict[str, Any]:
    """A record's fields by lower-case name. A key already in lower case wins a clash."""
    if not isinstance(record, Mapping):
        raise BadRecord('expected an object such as {"prompt": "..."}')
    given = {key: value for key, value in record.items() if value is not None}
    folded = {key.strip().casefold(): value for key, value in given.items()}
    return folded | {key: given[key] for key in folded if key in given}


def _structure(value: Any) -> Any:
    """Parse a cell that holds a list as JSON text."""
    return parse(value) if isinstance(value, str) else value


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise BadRecord(f"'{name}' must be text, and not empty")
    return value


def _instruction(text: str, fields: dict[str, Any], name: str) -> list[Any]:
    extras = (fields.get(key) for key in ("input", "context") if key != name)
    parts = [text, *(x for x in extras if isinstance(x, str) and x)]
    return [{"role": "user", "content": "\n\n".join(parts)}]


def _history(fields: dict[str, Any], left_out: list[str]) -> list[Any]:
    """The earlier turns of an Alpaca record: pairs of texts, or turns."""
    history = _structure(fields.get("history"))
    turns: list[Any] = []
    for item in history if isinstance(history, list) else ():
        if isinstance(item, list) and [type(x) for x in item] == [str, str]:
            turns += [{"role": "user", "content": item[0]}]
            turns += [{"role": "assistant", "content": item[1]}]
        elif isinstance(item, Mapping) and item.keys() & {"role", "from"}:
            turns.append(item)
        else:
            left_out.append("an entry of history")
    return turns


def _system(fields: dict[str, Any], name: str, left_out: list[str]) -> list[Turn]:
    """The system turns that a record keeps beside its other turns."""
    keys = (*_SYSTEMS, "instructions") if name == "input" else _SYSTEMS
    given = [fields[key] for key in keys if key != name and isinstance(fields.get(key), str | list)]
    turns = normalise([{"role": "system", "content": x} for x in given], (), left_out).turns
    return [turn for turn in turns if turn["content"].strip()]


def _answer(fields: dict[str, Any], name: str) -> Turn | None:
    """An answer in a field of its own: a text, or turns as TRL and the Responses API store it."""
    for value in (fields.get(key) for key in _ANSWERS if key != name):
        if isinstance(value, str) and value.strip():
            return {"role": "assistant", "content": value}
        with suppress(RequestError):  # such a field can hold anything, such as a list of labels
            turns = normalise(value, (), []).turns
            if turns and turns[0]["role"] == "assistant":
                return turns[0]
    return None
