"""A request's messages and tools, and the grammar that demands a call of one."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from draftloop.chat.call_formats import OPEN
from draftloop.chat.messages import ROLES, normalise
from draftloop.chat.prompt import encode_normalised
from draftloop.chat.rendering import USUAL, Effort, Rendering
from draftloop.errors import RequestError
from draftloop.models.source import Source
from draftloop.models.vision.processor import Processor
from draftloop.serve import limits
from draftloop.serve.body import Body
from draftloop.serve.structured import json_rule, literal

FunctionName = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]


class Function(Body):
    name: FunctionName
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


Message = dict[str, Any]
Messages = Annotated[list[Message], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
Tools = Annotated[list[Tool], Field(max_length=limits.TOOLS, fail_fast=True)]


class Templated(Body):
    """The fields that say how the chat template is to render a conversation."""

    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def rendering(self) -> Rendering:
        opens, continues = self.add_generation_prompt, self.continue_final_message
        if continues and opens and "add_generation_prompt" in self.model_fields_set:
            message = "continue_final_message: it cannot be combined with add_generation_prompt."
            raise RequestError(message, "continue_final_message")
        return Rendering.of(self.chat_template_kwargs, self.reasoning_effort, opens, continues)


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


def encode_chat(
    messages: Sequence[Message],
    tools: Sequence[Tool],
    source: Source,
    context: int | None = None,
    rendering: Rendering = USUAL,
    processor: Processor | None = None,
) -> list[int]:
    """The prompt's tokens. `draftloop.chat` reads the turns, in every layout that it knows."""
    chat = normalise(messages, tools)
    # A template may build a control token from a role, so clients cannot make up their own.
    if role := next((turn["role"] for turn in chat.turns if turn["role"] not in ROLES), None):
        known = "system, developer, user, assistant or tool"
        raise RequestError(f"messages: '{role}' is no known role. Use {known}.", "messages")
    # One message can hold many results, and each becomes a turn.
    if len(chat.turns) > limits.MESSAGES:
        raise RequestError(f"messages: give at most {limits.MESSAGES:,} turns.", "messages")
    return encode_normalised(source, chat, context, rendering, processor)
