"""A request's conversation. `draftloop.chat` reads its turns, in every layout that it knows."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from draftloop.chat.messages import ROLES, normalise
from draftloop.chat.prompt import encode_normalised
from draftloop.errors import RequestError
from draftloop.models.source import Source
from draftloop.serve import limits
from draftloop.serve.tools import Tool

Message = dict[str, Any]
Messages = Annotated[list[Message], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
Tools = Annotated[list[Tool], Field(max_length=limits.TOOLS, fail_fast=True)]


def encode_chat(
    messages: Sequence[Message], tools: Sequence[Tool], source: Source, context: int | None = None
) -> list[int]:
    chat = normalise(messages, tools)
    # A template may build a control token from a role, so clients cannot make up their own.
    if role := next((turn["role"] for turn in chat.turns if turn["role"] not in ROLES), None):
        known = "system, developer, user, assistant or tool"
        raise RequestError(f"messages: '{role}' is no known role. Use {known}.", "messages")
    # One message can hold many results, and each becomes a turn.
    if len(chat.turns) > limits.MESSAGES:
        raise RequestError(f"messages: give at most {limits.MESSAGES:,} turns.", "messages")
    return encode_normalised(source, chat, context)
