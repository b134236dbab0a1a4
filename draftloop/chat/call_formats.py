"""Read one tool call, whole or in part, in any of the formats that models write.

| Models | Write |
| --- | --- |
| Hermes, Qwen3, Granite, Llama 3 | `{"name": ..., "arguments": {...}}`, or with `parameters` |
| Mistral | `name[ARGS]{...}` |
| Qwen3-Coder, Qwen3.5 | `<function=name><parameter=key>value</parameter></function>` |
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from draftloop.chat.nesting import too_deep
from draftloop.chat.parts import before_partial

FUNCTION = "<function="
_NAME = r"([\w.:-]{1,128})"
_JSON_HEAD = re.compile(
    rf'\{{\s*"name"\s*:\s*"{_NAME}"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)'
)
_MISTRAL_HEAD = re.compile(rf"{_NAME}\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{{)")
_XML_HEAD = re.compile(rf"{FUNCTION}{_NAME}>")
_XML_NEXT = re.compile(r"\s*(?:<parameter=([^<>\n]+)>|</function>)")
_XML_END = "</parameter>"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


class Written(NamedTuple):
    """A call as far as it has been written. As it grows, `arguments` only gains at its end."""

    name: str
    arguments: str  # JSON, or its beginning
    end: int | None  # in the text, once the call is whole
    named_first: bool = True  # so that its arguments can be passed on before it is whole


def read_call(text: str, at: int, schemas: Mapping[str, Any], finished: bool) -> Written | None:
    """The call that begins at `at`, or None if none can be made out, at least so far.

    `schemas` has each tool's parameters by its name, since XML does not say a value's type.
    """
    if head := _XML_HEAD.match(text, at):
        return _xml_call(text, head, schemas.get(head[1], {}))
    if head := _JSON_HEAD.match(text, at) or _MISTRAL_HEAD.match(text, at):
        if (arguments := _json_at(text, head.end())) is None:
            return Written(head[1], text[head.end() :], None)
        end: int | None = arguments[1]
        if head.re is _JSON_HEAD:  # a model may leave out the last brace
            whole = _json_at(text, at)
            end = whole[1] if whole else end if finished else None
        return Written(head[1], text[head.end() : arguments[1]], end)
    if (whole := _json_at(text, at)) and isinstance(call := whole[0], dict):
        given = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        name = call.get("name")
        spelled = given if isinstance(given, str) else _json(given)
        return Written(name if isinstance(name, str) else "", spelled, whole[1], False)
    return None


def checked_arguments(arguments: str) -> str | None:
    """Arguments in JSON's usual layout, or None if they are no object that can be sent on."""
    try:
        given = json.loads(arguments)
        usual = json.dumps(given, ensure_ascii=False, allow_nan=False)
        usual.encode()  # an escape may have spelled half a surrogate pair
    except (ValueError, RecursionError):
        return None
    return usual if isinstance(given, dict) and not too_deep(given) else None


def _xml_call(text: str, head: re.Match[str], schema: Mapping[str, Any]) -> Written:
    properties = schema.get("properties")
    properties = properties if isinstance(properties, dict) else {}
    members: list[str] = []
    at = head.end()
    while tag := _XML_NEXT.match(text, at):
        if (key := tag[1]) is None:
            return Written(head[1], "{" + ", ".join(members) + "}", tag.end())
        types = _types(properties[key]) if key in properties else {"string"}
        if (end := text.find(_XML_END, tag.end())) < 0:
            if types == {"string"}:  # any other value has to be whole before it can be converted
                value = text[tag.end() :].removeprefix("\n")
                final = before_partial(value, [_XML_END, f"\n{_XML_END}"])
                members.append(f"{_json(key)}: {_json(value[:final])[:-1]}")
            break
        value = text[tag.end() : end].removeprefix("\n").removesuffix("\n")
        members.append(f"{_json(key)}: {_json(_typed(value, types))}")
        at = end + len(_XML_END)
    return Written(head[1], "{" + ", ".join(members), None)


def _types(schema: Any) -> set[str]:
    """The JSON types that a schema names. It is empty if any part of the schema names none."""
    if not isinstance(schema, dict):
        return set()
    if named := schema.get("type"):
        return set(map(str, named if isinstance(named, list) else [named]))
    branches = schema.get("anyOf") or schema.get("oneOf")
    each = [*map(_types, branches)] if isinstance(branches, list) else []
    return set().union(*each) if all(each) else set()


def _typed(value: str, types: set[str]) -> Any:
    """The value that an XML parameter spells, or its text if that is of none of the `types`."""
    spelled = _PYTHON_WORDS.get(value.strip(), value.strip())
    if (found := _json_at(spelled, 0)) is None or found[1] < len(spelled):
        return value
    fits = not types or types & _JSON_TYPES.get(type(found[0]), set())
    return found[0] if fits else value


def _json_at(text: str, at: int) -> tuple[Any, int] | None:
    try:
        return json.JSONDecoder().raw_decode(text, at)
    except (ValueError, RecursionError):
        return None


def _json(value: Any) -> str:
    return "null" if too_deep(value) else json.dumps(value, ensure_ascii=False)
