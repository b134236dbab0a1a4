"""OpenAI's Responses API, without stored state."""

import time
import uuid
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field

from draftloop.chat.parts import Part
from draftloop.chat.rendering import Effort
from draftloop.errors import RequestError
from draftloop.serve import limits
from draftloop.serve.body import Body, unsupported
from draftloop.serve.generation import ChatCompletion, Generation
from draftloop.serve.messages import FunctionName, Messages
from draftloop.serve.protocols.openai import error_body
from draftloop.serve.reply import Answers, Json, Writer
from draftloop.serve.translation import BlockReply, Translated, turns_of

# A chat's fields, as this API names them.
NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_STATELESS = "It stores no responses, so send the whole conversation in input."
_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_STREAMED = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def read(raw: bytes) -> tuple[Generation, Writer]:
    body = CreateResponse.parse(raw)
    return (chat := body.chat()), partial(_ResponseReply, body, chat)


class FunctionTool(Body):
    type: Literal["function"]
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: Literal[False] = Field(default=False, exclude=True)


class NamedChoice(Body):
    type: Literal["function"]
    name: str


class Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")

    def for_chat(self) -> Json:
        if (self.type == "json_schema") != (self.schema_ is not None):
            message = "text.format: the type json_schema needs a schema, and no other takes one."
            raise RequestError(message, "text")
        described = None if self.schema_ is None else {"schema": self.schema_}
        return {"type": self.type, "json_schema": described}

    def echoed(self) -> Json:
        described = {} if self.schema_ is None else {"name": self.name, "schema": self.schema_}
        return {"type": self.type} | described


class Text(Body):
    format: Format = Format(type="text")
    verbosity: Literal["medium"] = "medium"


class Reasoning(Body):
    """A `summary` is ignored: the reply holds the thinking itself."""

    effort: Effort | None = None
    mode: Literal["standard"] = "standard"
    context: Literal["auto"] = "auto"


class CreateResponse(Translated):
    input: str | Messages
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: Annotated[list[FunctionTool], Field(max_length=limits.TOOLS, fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[str], Field(fail_fast=True)] = []
    metadata: dict[str, str] = Field(default={}, max_length=16)
    stream_options: dict[str, Any] = {}  # none of them changes an answer

    names = NAMES
    refused = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
    }
    advice = dict.fromkeys(("previous_response_id", "conversation"), _STATELESS)

    def translated(self) -> Json:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "For logprobs, use /v1/chat/completions.")
        items, choice = self.input, self.tool_choice
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        asked = [{"role": "user", "content": items}] if isinstance(items, str) else items
        return {
            "messages": system + turns_of(asked, "input"),
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": x.model_dump()} for x in self.tools],
            "tool_choice": choice
            if isinstance(choice, str)
            else {"function": {"name": choice.name}},
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format.for_chat(),
            "reasoning_effort": self.reasoning.effort,
        }


class _ResponseReply(BlockReply):
    def __init__(self, body: CreateResponse, chat: ChatCompletion, answers: Answers) -> None:
        super().__init__(chat, answers)
        self._id, self._numbers = uuid.uuid4().hex, count()
        sampling = self._choice.request.sampling
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": answers.model,
            "error": None,
            "incomplete_details": None,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "text": {"format": body.text.format.echoed()},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            **body.model_dump(include={"instructions", "max_output_tokens", "metadata"}),
            **body.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"}),
        }

    def failure(self, message: str, status: int) -> str:
        # The specification has the fields in the event, and OpenAI's client looks for `error`.
        body = error_body(message, status)
        return self._event(body["error"] | body | {"type": "error"})

    def _event(self, value: Json) -> str:
        return super()._event(value | {"sequence_number": next(self._numbers)})

    def _finished(self) -> Json:
        used, cut = self._answers.usage(), self._finish_reason == "length"
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(index) for index in range(len(self._blocks))],
            "usage": {
                "input_tokens": used.prompt,
                "input_tokens_details": {"cached_tokens": used.cached, "cache_write_tokens": 0},
                "output_tokens": used.answer,
                "output_tokens_details": {"reasoning_tokens": used.thinking},
                "total_tokens": used.prompt + used.answer,
            },
            "speculation": self._answers.speculation(),
        }

    def _began(self) -> Iterator[Json]:
        for kind in "response.created", "response.in_progress":
            yield {"type": kind, "response": self._head | {"status": "in_progress", "output": []}}

    def _opened(self, index: int) -> Iterator[Json]:
        block, item = self._blocks[index], self._item(index) | {"status": "in_progress"}
        item |= {} if block.call else {"content": []}
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        if not block.call:
            yield self._about(index, "content_part.added", part=_content(block))

    def _grew(self, index: int, text: str) -> Iterator[Json]:
        yield self._about(index, f"{_STREAMED[self._blocks[index].kind]}.delta", delta=text)

    def _closed(self, index: int) -> Iterator[Json]:
        block = self._blocks[index]
        done = f"{_STREAMED[block.kind]}.done"
        if block.call:
            yield self._about(index, done, name=block.call.name, arguments=block.text)
        else:
            yield self._about(index, done, text=block.text)
            yield self._about(index, "content_part.done", part=_content(block))
        yield {
            "type": "response.output_item.done",
            "output_index": index,
            "item": self._item(index),
        }

    def _ended(self) -> Iterator[Json]:
        response = self._finished()
        yield {"type": f"response.{response['status']}", "response": response}

    def _about(self, index: int, kind: str, **fields: Any) -> Json:
        """An event about the content of one item."""
        fields |= {} if self._blocks[index].call else {"content_index": 0}
        fields |= {"logprobs": []} if kind.startswith("output_text") else {}
        place = {"item_id": self._item_id(index), "output_index": index}
        return {"type": f"response.{kind}", **place, **fields}

    def _item_id(self, index: int) -> str:
        return f"{_ID_PREFIXES[self._blocks[index].kind]}_{self._id}{index}"

    def _item(self, index: int) -> Json:
        block, last = self._blocks[index], index == len(self._blocks) - 1
        cut = self._choice.is_broken(block.call) or (last and self._finish_reason == "length")
        item = {"id": self._item_id(index), "status": "incomplete" if cut else "completed"}
        if call := block.call:
            called = {"call_id": call.id, "name": call.name, "arguments": block.text}
            return {"type": "function_call", **item, **called}
        if block.kind == "thinking":
            return {"type": "reasoning", **item, "summary": [], "content": [_content(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [_content(block)]}


def _content(block: Part) -> Json:
    content = {"type": _STREAMED[block.kind], "text": block.text}
    return content | {"annotations": [], "logprobs": []} if block.kind == "text" else content
