"""Tools as a request lists them, and the grammar that demands a call of one."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from draftloop.chat.tool_calls import OPEN
from draftloop.errors import RequestError
from draftloop.serve.body import Body
from draftloop.serve.structured import json_rule, literal


class Function(Body):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False

    def rule(self) -> str:
        """The grammar rule for this function's arguments."""
        if self.parameters.get("type", "object") != "object":
            raise RequestError(f"tools: {self.name}'s parameters must be an object.", "tools")
        return json_rule(self.parameters | {"type": "object"})


class Tool(Body):
    type: Literal["function"]
    function: Function


class Named(Body):
    name: str


class Call(Body):
    """The one tool that `tool_choice` demands."""

    type: Literal["function"] = "function"
    function: Named


def call_of(functions: Sequence[Function]) -> str:
    """The rule for exactly one call, of any of `functions`."""
    openings = (literal(f'{{"name": {literal(f.name)}, "arguments": ') for f in functions)
    rules = [f'{o} {f.rule()} "}}"' for o, f in zip(openings, functions, strict=True)]
    return " | ".join(rules)


def tagged_call_of(functions: Sequence[Function]) -> str:
    """The rule for one call behind its tag, to stand beside a rule that begins with a brace.

    The lexer never goes back, so two alternatives cannot share their first character.
    """
    return f"{literal(OPEN)} ({call_of(functions)})"
