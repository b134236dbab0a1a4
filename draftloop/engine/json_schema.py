"""Restates the JSON schemas that clients send in the keywords that llguidance enforces.

A keyword is dropped only where it constrains nothing. One that can be neither dropped nor
restated stays, so that llguidance refuses it.
"""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Node = dict[str, Any]

# One layout, so that no answer can drift into endless white space, and more tokens are forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NEWEST_DRAFT = "https://json-schema.org/draft/2020-12/schema"


def _words(text: str) -> set[str]:
    return set(text.split())


_ENFORCED = _words("""$ref additionalItems additionalProperties allOf anyOf const enum
    exclusiveMaximum exclusiveMinimum format items maxItems maxLength maxProperties maximum minItems
    minLength minProperties minimum multipleOf oneOf pattern patternProperties prefixItems
    properties required type""")
_ARRAYS_ONLY = _words("contains maxContains minContains unevaluatedItems uniqueItems")
_OBJECTS_ONLY = _words("""dependencies dependentRequired dependentSchemas propertyNames
    unevaluatedProperties""")
_UNENFORCED = _ARRAYS_ONLY | _OBJECTS_ONLY | _words("$dynamicRef $recursiveRef else if not then")
_ANNOTATIONS = _words("""contentEncoding contentMediaType default definitions description example
    examples id readOnly title writeOnly""")
_REFUSED_ANNOTATIONS = _words(
    "$dynamicAnchor $recursiveAnchor $vocabulary contentSchema deprecated"
)
_IN_PLACE = _words("$ref $dynamicRef $recursiveRef allOf anyOf dependentSchemas if oneOf")
_KINDS = _words("array boolean null number object string")
# Where schemas stand. Every other value is data, however much it looks like one.
_SCHEMAS_BY_NAME = _words("$defs definitions patternProperties properties")
_SCHEMAS = _words("""additionalItems additionalProperties allOf anyOf items oneOf prefixItems""")

_ENFORCED_FORMATS = _words("date date-time duration email hostname ipv4 ipv6 time uri uuid")
_ANY_TEXT_FORMATS = _words("""binary directory-path file-path html markdown multi-line multiline
    password path string text textarea""")
_STANDARD_FORMATS = _ENFORCED_FORMATS | _words("""idn-email idn-hostname iri iri-reference
    json-pointer regex relative-json-pointer uri-reference uri-template""")


def _uuid(version: str, variant: str) -> str:
    return f"^H{{8}}-H{{4}}-{version}H{{3}}-{variant}H{{3}}-H{{12}}$".replace("H", "[0-9a-fA-F]")


def _base64(letters: str) -> str:
    return "^(L{4})*(L{2}==|L{3}=)?$".replace("L", f"[A-Za-z0-9{letters}]")


_POINTER = "(/([^/~]|~[01])*)*"
_FORMAT_PATTERNS = {
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "guid": _uuid("H", "H"),
    "base64": _base64("+/"),
    "byte": _base64("+/"),
    "base64url": _base64("_-"),
    "json-pointer": f"^{_POINTER}$",
    "relative-json-pointer": f"^(0|[1-9][0-9]*)(#|{_POINTER})$",
}
_FORMAT_SCHEMAS: dict[str, Node] = {
    **{name: {"pattern": pattern} for name, pattern in _FORMAT_PATTERNS.items()},
    "url": {"format": "uri"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
_INTEGER_RANGES = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32)},
}
_DOMAIN = r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_WITHOUT_LOOKAHEAD = {  # pydantic's Decimal, and zod's email
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]" + _DOMAIN: (
        r"^([A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]" + _DOMAIN
    ),
}


def escaped(text: str) -> str:
    """The regex that matches just `text`."""
    return re.sub(r"[^\w \x80-\U0010ffff]", lambda found: f"\\x{ord(found[0]):02x}", text)


def restate(schema: Any, places: dict[str, str]) -> Node:
    """Rewrites `schema` in place, or raises a ValueError if it is no schema.

    `places` is given the path of all that llguidance may refuse, by the words of that refusal.
    """
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except ValueError as error:
            raise ValueError(f"the schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError("the schema must be a JSON object")
    _check_not_misplaced(schema)
    for node, root, path in _walk(schema):
        _drop_what_asks_nothing(node)
        _restate_applicators(node, root)
        _restate_property_names(node, root)
        _restate_string(node)
        if not node.keys().isdisjoint(_UNENFORCED | {"const", "prefixItems"}):
            # Under a draft that is older than one of these, llguidance would ignore it.
            node["$schema"] = _NEWEST_DRAFT
        for words in _doubts(node):
            places.setdefault(words, path)
    return schema | {"x-guidance": _LAYOUT}


def _check_not_misplaced(schema: Node) -> None:
    """Unknown keywords mean nothing, so a wrapped or misspelt schema would allow any answer."""
    constraints = schema.keys() & (_ENFORCED | _UNENFORCED)
    if constraints - {"type"} or schema.get("type", "object") != "object":
        return
    for key, value in schema.items():
        known = key in _ANNOTATIONS | _REFUSED_ANNOTATIONS or key.startswith(("$", "x-"))
        if not known and (isinstance(value, dict | list) or not constraints):
            raise ValueError(
                f"the schema constrains nothing, and {key[:64]!r} is no keyword of JSON Schema. "
                "Give the schema itself, with its fields under 'properties'"
            )


def _walk(schema: Node) -> Iterator[tuple[Node, Node, str]]:
    """Each subschema once, with the root of its references and its path, before its children."""
    waiting, seen = [(schema, schema, "#")], set()
    while waiting:
        node, root, path = waiting.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node.get("$id"), str) and not node["$id"].startswith("#"):
            root = node
        yield node, root, path
        for key, value in reversed(node.items()):
            if key == "$ref":  # it may lead anywhere, as into OpenAPI's `components`
                waiting.append((_target(value, root), root, value))
            elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                waiting += [(x, root, f"{path}/{key}/{n}") for n, x in reversed(value.items())]
            elif key in _SCHEMAS and isinstance(value, list):
                waiting += [(x, root, f"{path}/{key}/{n}") for n, x in enumerate(value)][::-1]
            elif key in _SCHEMAS:
                waiting.append((value, root, f"{path}/{key}"))


def _target(reference: Any, root: Node) -> Any:
    """What a JSON pointer within the schema leads to, or None."""
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    node: Any = root
    try:
        for part in unquote(reference).split("/")[1:]:
            name = part.replace("~1", "/").replace("~0", "~")
            node = node[int(name) if isinstance(node, list) else name]
    except (LookupError, TypeError, ValueError):
        return None
    return node


def _constraints(schema: Any, root: Node | None = None) -> Node:
    """The keywords of `schema` that constrain. With `root`, a bare reference is followed."""
    if not isinstance(schema, dict):
        return {} if schema is True else {"not": {}}
    kept = {key: value for key, value in schema.items() if key in _ENFORCED or key in _UNENFORCED}
    if root and kept.keys() == {"$ref"} and (target := _target(kept["$ref"], root)) is not None:
        return _constraints(target)
    return kept


def _may_be(node: Node, kind: str) -> bool:
    kinds = node.get("type", kind)
    kinds = kinds if isinstance(kinds, list) else [kinds]
    return kind in kinds or (kind == "number" and "integer" in kinds)


def _also(node: Node, schema: Any) -> None:
    """Adds a constraint, and moves nothing that a reference may point to."""
    others = node.get("allOf", [])
    node["allOf"] = [*others, schema] if isinstance(others, list) else others


def _drop_what_asks_nothing(node: Node) -> None:
    def free(key: str) -> bool:
        return not _constraints(node.get(key, True))

    idle = set(_REFUSED_ANNOTATIONS)
    idle |= {key for key in ("unevaluatedItems", "unevaluatedProperties") if free(key)}
    if not _may_be(node, "array"):
        idle |= _ARRAYS_ONLY
    if not _may_be(node, "object"):
        idle |= _OBJECTS_ONLY
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        idle.add("uniqueItems")
    if "contains" not in node or (node.get("minContains") == 0 and "maxContains" not in node):
        idle |= {"contains", "minContains", "maxContains"}
    if "if" not in node or (free("then") and free("else")):
        idle |= {"if", "then", "else"}
    if not isinstance(node.get("items"), list):
        idle.add("additionalItems")  # beside which llguidance would ignore prefixItems
    if node.get("not") is False:
        idle.add("not")
    for key in "dependencies", "dependentRequired", "dependentSchemas":
        needs = node.get(key)
        if isinstance(needs, dict) and all(x == [] or not _constraints(x) for x in needs.values()):
            idle.add(key)
    for key in idle:
        node.pop(key, None)


def _restate_applicators(node: Node, root: Node) -> None:
    if "not" in node and not _constraints(node["not"]):  # zod's `undefined`
        del node["not"]
        _also(node, False)
    if node.keys().isdisjoint(_IN_PLACE | {"contains"}):
        if "unevaluatedProperties" in node:
            node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
        if "unevaluatedItems" in node and not isinstance(node.get("items"), list):
            node.setdefault("items", node.pop("unevaluatedItems"))
    if "anyOf" not in node and (branches := _exclusive(node, root)):
        del node["oneOf"]
        node["anyOf"] = branches


def _exclusive(node: Node, root: Node) -> list[Node] | None:
    """The branches of a `oneOf`, if their types or one property's values tell them apart.

    llguidance sees that for itself, but not through the references that pydantic writes.
    """
    branches, hint = node.get("oneOf"), node.get("discriminator")
    if not (isinstance(branches, list) and all(isinstance(x, dict) for x in branches)):
        return None
    if not any("$ref" in x for x in branches):
        return None
    targets = [_constraints(branch, root) for branch in branches]
    if _disjoint([{kind for kind in _KINDS if _may_be(x, kind)} for x in targets]):
        return branches
    if not all(map(_is_plain_object, targets)):
        return None
    named = hint.get("propertyName") if isinstance(hint, dict) else None
    for name in targets[0]["properties"]:
        tags = [_values(_constraints(x["properties"].get(name, True), root)) for x in targets]
        required = [name in x.get("required", []) for x in targets]
        if _disjoint(tags) and (all(required) or name == named):
            # A discriminator must be there, even if it has a default.
            pairs = zip(branches, required, strict=True)
            return [x if has else {"allOf": [x, {"required": [name]}]} for x, has in pairs]
    return None


def _disjoint(sets: list[set[Any]]) -> bool:
    return all(sets) and len(set().union(*sets)) == sum(map(len, sets))


def _is_plain_object(node: Node) -> bool:
    shaped = isinstance(node.get("properties"), dict) and isinstance(node.get("required", []), list)
    return shaped and node.get("type") == "object"


def _values(node: Node) -> set[Any]:
    """The scalars that a `const` or `enum` lists. It is empty if anything else is allowed."""
    values = [node["const"]] if "const" in node else node.get("enum")
    scalars = isinstance(values, list) and not any(isinstance(x, dict | list) for x in values)
    return set(values or ()) if scalars else set()


def _texts(node: Node) -> list[str]:
    return sorted(value for value in _values(node) if isinstance(value, str))


def _restate_property_names(node: Node, root: Node) -> None:
    if "propertyNames" not in node:
        return
    names = _constraints(node["propertyNames"], root)
    if not _may_be(names, "string"):
        return
    names.pop("type", None)
    if names.get("minLength") == 0:
        del names["minLength"]
    if names.get("format") == "uuid":
        names["format"] = "guid"  # the same, as a pattern
    _restate_string(names)
    match names:
        case {"allOf": [{"pattern": str(pattern), **rest}]} if len(names) == 1 and not rest:
            pass
        case {"pattern": str(pattern)} if len(names) == 1:
            pass
        case _ if names.keys() in ({"enum"}, {"const"}) and (texts := _texts(names)):
            pattern = f"^({'|'.join(map(escaped, texts))})$"
        case _ if names.keys() <= {"minLength", "maxLength"}:
            pattern = f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
        case _:
            return
    del node["propertyNames"]
    if names:
        _also(node, {"patternProperties": {pattern: True}, "additionalProperties": False})


def _restate_string(node: Node) -> None:
    name, pattern = node.get("format"), node.get("pattern")
    if isinstance(pattern, str):
        node["pattern"] = _WITHOUT_LOOKAHEAD.get(pattern, pattern)
    if not isinstance(name, str):
        return
    if name in _INTEGER_RANGES and node.get("type") in ("integer", ["integer", "null"]):
        _also(node, dict(zip(("minimum", "maximum"), _INTEGER_RANGES[name], strict=True)))
    if name in _FORMAT_SCHEMAS:
        _also(node, _FORMAT_SCHEMAS[node.pop("format")])
    # zod names its own checks, such as `cuid` or `starts_with`, beside a pattern that makes them.
    elif name in _ANY_TEXT_FORMATS or (pattern and name not in _STANDARD_FORMATS):
        del node["format"]


def _doubts(node: Node) -> Iterator[str]:
    """The words in which llguidance would refuse a part of `node`."""
    yield from (f'"{key}"' for key in sorted(node.keys() & _UNENFORCED))
    if "oneOf" in node:
        yield "oneOf constraints"
    if node.keys() & {"minProperties", "maxProperties"}:
        yield "min/maxProperties"
    if "format" in node:
        yield f"Unknown format: {node['format']}"
