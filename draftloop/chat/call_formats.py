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

OPEN, CLOSE = "<tool_call>", "</tool_call>"
OPENERS = OPEN, "[TOOL_CALLS]", "<|tool_call|>"
CLOSERS = CLOSE, "<|/tool_call|>"
FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
# A malformed call ends at the first of these. A sound one may have them in its strings.
_BOUNDS = *OPENERS, *CLOSERS, FUNCTION, _FUNCTION_END
_BOUND = re.compile("|".join(map(re.escape, _BOUNDS)))
_NAME = r"([\w.:-]{1,128})"
_JSON_HEAD = re.compile(
    rf'\{{\s*"name"\s*:\s*"{_NAME}"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)'
)
_MISTRAL_HEAD = re.compile(rf"{_NAME}\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{{)")
_XML_HEAD = re.compile(rf"{FUNCTION}{_NAME}>")
_XML_NEXT = re.compile(r"\s*(?:<parameter=([^<>\n]+)>|</function>)")
_XML_UNFINISHED = re.compile(rf"{_PARAMETER}[^<>\n]*")
_STRING = r'"(?:[^"\\\n]++|\\.)*+'  # without its closing quote
_WORD = r"(?:true|false|null|NaN|-?Infinity|-?\d[\d.eE+-]*+)(?=[^\w.+-])"
_UP_TO_BRACKET = re.compile(rf'(?:[\s,:]++|{_STRING}"|{_WORD})*+')
_OPEN_STRING = re.compile(rf"{_STRING}(?:\\\Z)?")
_OPEN_WORD = re.compile(r"[\w.+-]*+\Z")
_LAST_BRACE = re.compile(r"\s*+(?:\}|(\Z))")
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
    end: int | None  # in the text, once the call is whole or has proved to be malformed
    named_first: bool = True  # so that its arguments can be passed on before it is whole


def read_call(text: str, at: int, schemas: Mapping[str, Any], finished: bool) -> Written | None:
    """The call that begins at `at`, or None if none can be made out, at least so far.

    `schemas` has each tool's parameters by its name, since XML does not say a value's type.
    """
    if head := _XML_HEAD.match(text, at):
        return _xml_call(text, head, schemas.get(head[1], {}), finished)
    if head := _JSON_HEAD.match(text, at) or _MISTRAL_HEAD.match(text, at):
        if (arguments := _json_at(text, head.end())) is None:
            return _unparsed_call(text, head, finished)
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


def _unparsed_call(text: str, head: re.Match[str], finished: bool) -> Written:
    """A call whose arguments are no JSON, or not yet."""
    stop, may_go_on = _json_extent(text, head.end())
    if may_go_on and not finished:
        return Written(head[1], _before_bound(text[head.end() :])[: stop - head.end()], None)
    stop = len(text) if may_go_on else stop
    end: int | None = stop
    if bound := _BOUND.search(text, head.end(), stop + max(map(len, _BOUNDS))):
        end = stop = min(stop, bound.start())
    if head.re is _JSON_HEAD and (brace := _LAST_BRACE.match(text, stop)):
        end = brace.end() if finished or brace[1] is None else None
    return Written(head[1], text[head.end() : stop], end)


def _json_extent(text: str, at: int) -> tuple[int, bool]:
    """Where an object's brackets close or its text stops being JSON's, and if it may yet go on."""
    depth = 0
    while (plain := _UP_TO_BRACKET.match(text, at)) and text.startswith((*"{[]}",), plain.end()):
        at = plain.end() + 1
        depth += 1 if text[plain.end()] in "{[" else -1
        if not depth:
            return at, False
    at = plain.end() if plain else at
    if string := _OPEN_STRING.match(text, at):
        return string.end(), string.end() == len(text)
    return at, bool(_OPEN_WORD.match(text, at))


def _before_bound(text: str, *tags: str) -> str:
    """As much of `text` as is a call's own, even if the call proves to be malformed."""
    bound = _BOUND.search(text)
    return text[: bound.start() if bound else before_partial(text, [*_BOUNDS, *tags])]


def _xml_call(text: str, head: re.Match[str], schema: Mapping[str, Any], finished: bool) -> Written:
    properties = schema.get("properties")
    properties = properties if isinstance(properties, dict) else {}
    members: list[str] = []
    at = head.end()
    while tag := _XML_NEXT.match(text, at):
        if (key := tag[1]) is None:
            return Written(head[1], "{" + ", ".join(members) + "}", tag.end())
        types = _types(properties[key]) if key in properties else {"string"}
        value, closed, _ = text[tag.end() :].partition(_PARAMETER_END)
        bound = _BOUND.search(value)
        overran = bound and _PARAMETER in value[bound.end() :]  # into the next call
        if overran or not closed:
            end = tag.end()
            if types == {"string"}:  # any other value has to be whole before it can be converted
                if bound or not finished:
                    value = _before_bound(value, _PARAMETER_END, f"\n{_PARAMETER_END}")
                members.append(_json(key) + ": " + _json(value.removeprefix("\n"))[:-1])
                end += len(value) + (len(bound[0]) if bound and bound[0] == _FUNCTION_END else 0)
            return Written(head[1], "{" + ", ".join(members), end if overran or finished else None)
        at = tag.end() + len(value) + len(closed)
        value = value.removeprefix("\n").removesuffix("\n")
        members.append(f"{_json(key)}: {_json(_typed(value, types))}")
    rest = text[at:].lstrip()
    waits = not finished and (
        _PARAMETER.startswith(rest)
        or _FUNCTION_END.startswith(rest)
        or _XML_UNFINISHED.fullmatch(rest)
    )
    # With no parameter behind it, the function's tag may only be mentioned in a sentence.
    return Written(head[1], "{" + ", ".join(members), None if waits else at, bool(members))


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
