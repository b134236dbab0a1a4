"""Anthropic's Messages API."""

import json
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from draftloop.errors import RequestError
from draftloop.serve import limits
from draftloop.serve.body import Body
from draftloop.serve.generation import ChatCompletion, Generation, Texts
from draftloop.serve.messages import FunctionName, Message, Messages
from draftloop.serve.reply import Answers, Json, Writer, event
from draftloop.serve.translation import BlockReply, Translated, turns_of

PATH = "/v1/messages"
# A chat's fields, as this API names them.
NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "thinking or output_config.effort",
    "thinking_token_budget": "thinking.budget_tokens",
    "continue_final_message": "messages",
}
_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {  # the type of a delta, and the field of its text
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_KEEP_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}


def read(raw: bytes) -> tuple[Generation, Writer]:
    return (chat := CreateMessage.parse(raw).chat()), partial(_MessageReply, chat)


def error_body(message: str, status: int, field: str | None = None) -> Json:
    """This shape has no place for the field, so the message begins with it."""
    kind = _ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")
    named = f"{field}: {message}" if field and not message.startswith(field) else message
    return {"type": "error", "error": {"type": kind, "message": named[: limits.ERROR_CHARACTERS]}}


def error_event(message: str, status: int) -> str:
    return event(error_body(message, status), named=True)


class Tool(Body):
    type: Literal["custom"] = "custom"
    name: FunctionName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False
    defer_loading: Literal[False] = False
    input_examples: list[Any] = Field(default=[], max_length=0)

    def for_chat(self) -> Json:
        function = self.model_dump(include={"name", "description", "strict"})
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> Json | str:
        if (self.type == "tool") != (self.name is not None):
            message = "tool_choice: the type tool needs a name, and no other type takes one."
            raise RequestError(message, "tool_choice")
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: Literal["summarized", "omitted"] = "summarized"  # the first shows all of it


class Format(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")

    def for_chat(self) -> Json:
        return {"type": "json_schema", "json_schema": {"schema": self.schema_}}


class OutputConfig(Body, extra="forbid"):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None


class Metadata(Body):
    user_id: str | None = None


class CountTokens(Translated):
    """A message's request, in which `max_tokens` may be left out."""

    messages: Messages
    max_tokens: int | None = None
    stop_sequences: Texts | None = None
    metadata: Metadata = Metadata()
    system: str | Annotated[list[Message], Field(fail_fast=True)] = ""
    tools: Annotated[list[Tool], Field(max_length=limits.TOOLS, fail_fast=True)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # where `output_config.format` was at first
    chat_template_kwargs: dict[str, Any] = {}

    names = NAMES
    refused = {
        "container": (),
        "mcp_servers": ([],),
        "context_management": ({}, {"edits": []}, {"edits": [_KEEP_THINKING]}),
    }

    def translated(self) -> Json:
        system = [{"role": "system", "content": self.system}] if self.system else []
        turns, wanted = turns_of(self.messages, "messages"), self.output_config.format
        wanted = wanted or self.output_format
        return {
            "messages": turns_of(system, "system") + turns,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "user": self._user(),
            "continue_final_message": bool(turns) and turns[-1]["role"] == "assistant",
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": wanted and wanted.for_chat(),
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        } | self._thinking()

    def _user(self) -> str | None:
        """A request is stored under one user, so `forget` would miss it under a second."""
        own, shared = self.metadata.user_id, (self.model_extra or {}).get("user")
        if own is not None and shared is not None and str(shared) != own:
            raise RequestError("user: it differs from metadata.user_id. Give one of them.", "user")
        return own

    def _thinking(self) -> Json:
        """Where a request says nothing of thinking, the template decides, as it does in a chat."""
        if self.thinking is None:
            return {}
        if self.thinking.type == "disabled":
            return {"reasoning_effort": "none"}
        return {
            "chat_template_kwargs": {"enable_thinking": True} | self.chat_template_kwargs,
            "thinking_token_budget": self.thinking.budget_tokens,
            "include_reasoning": self.thinking.display != "omitted",
        }


class CreateMessage(CountTokens):
    max_tokens: int = Field(ge=1)


class _MessageReply(BlockReply):
    def __init__(self, chat: ChatCompletion, answers: Answers) -> None:
        super().__init__(chat, answers)
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        self._head["model"] = answers.model

    def failure(self, message: str, status: int) -> str:
        return error_event(message, status)

    def _finished(self) -> Json:
        content = [self._block(index) for index in range(len(self._blocks))]
        return self._head | {"content": content} | self._stop() | self._totals()

    def _began(self) -> Iterator[Json]:
        # Some clients add this count of output tokens to the last one, so it is 0.
        usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": {**self._head, **empty}}

    def _opened(self, index: int) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": index, "content_block": self._block(index)}

    def _grew(self, index: int, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[self._blocks[index].kind]
        if field != "thinking" or self._chat.include_reasoning:
            delta = {"type": kind, field: text}
            yield {"type": "content_block_delta", "index": index, "delta": delta}

    def _closed(self, index: int) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": index}

    def _ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop()} | self._totals()
        yield {"type": "message_stop"}

    def _block(self, index: int) -> Json:
        kind, text, call = self._blocks[index]
        if call:
            given = json.loads(text or "{}")
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": given}
        if kind == "thinking":  # a client sends its text back, so there is nothing to sign
            shown = text if self._chat.include_reasoning else ""
            return {"type": "thinking", "thinking": shown, "signature": ""}
        return {"type": "text", "text": text}

    def _stop(self) -> Json:
        reason = _STOP_REASONS[str(self._finish_reason)]
        sequence = self._choice.stop_string(self._answers.source) if reason == "end_turn" else None
        return {"stop_reason": "stop_sequence" if sequence else reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        used = self._answers.usage()
        return {
            "input_tokens": used.prompt - used.cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": used.cached,
            "output_tokens": used.answer,
            "output_tokens_details": {"thinking_tokens": used.thinking},
        }

    def _totals(self) -> Json:
        return {"usage": self._usage(), "speculation": self._answers.speculation()}
