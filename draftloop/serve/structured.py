"""Turns a request's structured-output fields into compiled llguidance grammars."""

import asyncio
import json
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from sys import getsizeof
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

from llguidance import regex_to_lark
from pydantic import Field

from draftloop.engine.grammar import CompiledGrammar, Grammars
from draftloop.engine.grammar_sandbox import OutOfTime, Refusal, Sandbox, lark_rule
from draftloop.engine.grammar_sandbox import json_rule as json_rule
from draftloop.engine.json_schema import escaped
from draftloop.errors import RequestError
from draftloop.serve.body import Body, unsupported

GRAMMAR_CHARACTERS = 256 << 10
COPIED_CHARACTERS = 32 << 20  # each answer's matcher has its own copy of the grammar's text
CACHE_BYTES = 16 << 20
# The CPU time that one request's grammars get in each lane. What needs more moves to the next.
LANE_SECONDS = (0.025, 0.15, 0.8)


class Demand(NamedTuple):
    field: str  # of the request
    rule: str


class JsonSchema(Body):
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(Body, extra="allow"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def demands(self) -> list[Demand]:
        schema = self.json_schema.schema_ if self.json_schema else None
        strays = sorted((self.model_extra or {}).keys() - {"name", "description", "strict"})
        if self.type == "json_schema" and schema is not None:
            return [Demand("response_format", json_rule(schema))]
        if self.type == "json_schema" or self.json_schema or strays:
            fault = f"{strays[0][:64]} is not one of its fields. " if strays else ""
            raise RequestError(
                f"response_format: {fault}A schema belongs in json_schema.schema, with the type "
                "json_schema. For any object, give only the type json_object.",
                "response_format",
            )
        rule = json_rule({"type": "object"})
        return [] if self.type == "text" else [Demand("response_format", rule)]


class StructuredOutputs(Body, extra="forbid"):
    """vLLM's `structured_outputs` field."""

    json_: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = None  # in GBNF or Lark
    # Both always hold: JSON has one layout, and there is no other back end to fall back on.
    disable_any_whitespace: bool = False
    disable_fallback: bool = False
    # Refused, unless they ask for nothing.
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: Any = None

    def demands(self, prefix: str | None = None) -> list[Demand]:
        """The grammar rules that are asked for. `prefix` names vLLM's older `guided_` fields."""
        for name, advice in _UNSUPPORTED.items():
            if getattr(self, name) is not type(self).model_fields[name].default:
                raise unsupported(f"structured_outputs.{name}", advice)
        for name, texts in ("regex", [self.regex or ""]), ("choice", self.choice or []):
            if len(texts) + sum(map(len, texts)) > GRAMMAR_CHARACTERS:  # escaping them is slow
                field = prefix + name if prefix else "structured_outputs"
                raise _refused(field, f"it has over {GRAMMAR_CHARACTERS} characters")
        rules: dict[str, str] = {}
        if self.json_ is not None:
            rules["json"] = json_rule(self.json_)
        if self.json_object:
            rules["json_object"] = json_rule({"type": "object"})
        if self.regex is not None:
            rules["regex"] = _regex_rule(self.regex)
        if self.choice is not None:  # as one lexeme, since the parser takes only 2,000 branches
            rules["choice"] = _regex_rule("|".join(map(escaped, self.choice)))
        if self.grammar is not None:
            rules["grammar"] = lark_rule(self.grammar)
        return [
            Demand(prefix + name if prefix else "structured_outputs", rule)
            for name, rule in rules.items()
        ]


_UNSUPPORTED = {
    "disable_additional_properties": "Set additionalProperties to false in the schema.",
    "whitespace_pattern": "JSON is always written on one line.",
    "structural_tag": "Use tools, with tool_choice.",
}


def _regex_rule(regex: str) -> str:
    return f"/{regex_to_lark(regex)}/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Lane:
    """A thread and a child process, for the grammars that compile within `seconds`."""

    def __init__(self, grammars: Grammars, seconds: float) -> None:
        self._grammars, self._sandbox = grammars, Sandbox(seconds)
        self.thread = ThreadPoolExecutor(1, "grammar")
        self._turns = WeakValueDictionary[str, asyncio.Lock]()

    def close(self) -> None:
        self.thread.shutdown(wait=False, cancel_futures=True)
        self._sandbox.close()

    async def compile(
        self, rules: Sequence[str], scope: str, tried: bool
    ) -> tuple[Sequence[str], list[CompiledGrammar]]:
        """The restated rules, and their grammars."""

        def work() -> tuple[Sequence[str], list[CompiledGrammar]]:
            passed = rules if tried else self._sandbox.run(self._grammars.vocabulary(), rules)
            return passed, [self._grammars.compile(rule) for rule in passed]

        # A scope has one place in the thread's queue, so scopes take turns.
        async with self._turns.setdefault(scope, asyncio.Lock()):
            return await asyncio.wrap_future(self.thread.submit(work))


class _Passed(NamedTuple):
    lane: int
    rules: Sequence[str]  # restated
    size: int  # in bytes, with its key


class _Cache:
    """The rules that have passed their test compile, by scope. The least recently used go first."""

    def __init__(self) -> None:
        self._entries, self._size = OrderedDict[tuple[str, ...], _Passed](), 0

    def get(self, key: tuple[str, ...]) -> _Passed | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def add(self, key: tuple[str, ...], lane: int, rules: Sequence[str]) -> None:
        if key not in self._entries:
            size = sum(map(getsizeof, [key, rules, *key, *rules]))
            self._entries[key] = _Passed(lane, rules, size)
            self._size += size
        while self._size > CACHE_BYTES:
            self._size -= self._entries.popitem(last=False)[1].size


class Compiler:
    """Compiles only what has passed the sandbox. Quick grammars do not wait for slow ones.

    Each request gets new matchers. A matcher's copies share a lexer that grows with use, and that
    fails for good at its limit, so a cached one would let one request break the next.
    """

    def __init__(self, grammars: Grammars) -> None:
        self._lanes = [_Lane(grammars, seconds) for seconds in LANE_SECONDS]
        self._lanes[0].thread.submit(grammars.vocabulary)  # so that no request waits for it
        self._cache = _Cache()

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()

    def clear(self) -> None:
        """Forgets every rule, also those now on test compile. Any thread may call it."""
        self._cache = _Cache()

    async def compile(
        self, demands: Sequence[Demand], scope: str = "", copies: int = 1
    ) -> list[CompiledGrammar]:
        """One request's grammars, which share the limits. `copies` answers will follow the first.

        The cache is shared only within a `scope`, since its timing would confirm a schema.
        """
        if not demands:
            return []
        _check_sizes(demands, copies)
        key, cache = (scope, *(demand.rule for demand in demands)), self._cache
        try:
            if known := cache.get(key):
                return (await self._lanes[known.lane].compile(known.rules, scope, tried=True))[1]
            for index, lane in enumerate(self._lanes):
                with suppress(OutOfTime):
                    rules, grammars = await lane.compile(key[1:], scope, tried=False)
                    cache.add(key, index, rules)
                    return grammars
        except Refusal as refusal:
            reason, index = refusal.args
            raise _refused(demands[index].field, reason) from None
        except ValueError as error:
            raise _refused(demands[0].field, str(error)) from None
        raise _refused(demands[0].field, f"it takes over {LANE_SECONDS[-1]} s to compile")


def _check_sizes(demands: Sequence[Demand], copies: int) -> None:
    for field, rule in demands:
        if len(rule) > GRAMMAR_CHARACTERS:
            raise _refused(field, f"it has over {GRAMMAR_CHARACTERS} characters")
    if copies > (most := COPIED_CHARACTERS // max(1, len(demands[0].rule))):
        raise _refused(demands[0].field, f"it is too large for over {most} answers, so lower n")


def _refused(field: str, reason: str) -> RequestError:
    return RequestError(f"{field}: it cannot be enforced: {reason.rstrip('.')}.", field)
