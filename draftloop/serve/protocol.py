"""OpenAI's request and response shapes."""

import time
import uuid
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from draftloop.engine.request import Request, Sampling
from draftloop.errors import RequestError
from draftloop.models.source import Source

# Options that would change the answer and that we cannot honour, with the values that ask for
# nothing. Any other value is refused. Options not known at all are ignored.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "stop": ([], ""),
    "stop_token_ids": ([],),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
}


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return {key: value for key, value in values.items() if value is not None}
        return values


class StreamOptions(_Body):
    include_usage: bool = False


class TextPart(_Body):
    type: Literal["text"]
    text: str


class Message(_Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def turn(self) -> dict[str, str]:
        text = self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": text if isinstance(text, str) else "\n".join(part.text for part in text),
        }


class Generation(_Body):
    """What both kinds of completion share."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1)  # 0 and -1: no limit
    seed: int | None = None
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    speculation: bool = True

    prompt_field: ClassVar[str]
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            parsed = cls.model_validate_json(body)
        except ValidationError as error:
            fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
            path = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))
            field = str(fault["loc"][0]) if fault["loc"] else None
            raise RequestError(f"{path or 'The body'}: {fault['msg']}.", field) from None
        for name, value in (parsed.model_extra or {}).items():
            zero_logprobs = name == "logprobs" and value is not False  # 0 still asks for one
            if name in _UNSUPPORTED and (value not in _UNSUPPORTED[name] or zero_logprobs):
                raise RequestError(f"{name}: this server does not support it.", name)
        return parsed

    def sampling(self) -> Sampling:
        shared = self.model_dump(include={"temperature", "top_p", "seed", "ignore_eos"})
        return Sampling(max_tokens=self.limit(), top_k=max(0, self.top_k), **shared)

    def limit(self) -> int | None:
        return self.max_tokens

    def encode(self, source: Source) -> list[int]:
        raise NotImplementedError

    def whole(self, text: str) -> dict[str, Any]:
        """The text's place in a response's choice."""
        raise NotImplementedError

    def piece(self, text: str, first: bool) -> dict[str, Any]:
        """The text's place in a chunk's choice."""
        return self.whole(text)


class ChatCompletion(Generation):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)

    prompt_field = "messages"
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def encode(self, source: Source) -> list[int]:
        return source.encode_chat([message.turn() for message in self.messages])

    def whole(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def piece(self, text: str, first: bool) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}


class Completion(Generation):
    prompt: str
    max_tokens: int | None = Field(default=16, ge=1)

    prompt_field = "prompt"
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def encode(self, source: Source) -> list[int]:
        return source.encode(self.prompt)

    def whole(self, text: str) -> dict[str, Any]:
        return {"text": text}


class Reply:
    """Builds the response, or the chunks, of one request."""

    def __init__(self, body: Generation, request: Request, model: str) -> None:
        self._body, self._request = body, request
        self._head = {
            "id": f"{body.id_prefix}-{uuid.uuid4().hex}",
            "object": body.chunk_object if body.stream else body.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._first = True

    def whole(self, text: str) -> dict[str, Any]:
        return self._with(self._body.whole(text), self._request.finish_reason) | self._totals()

    def chunk(self, text: str, finish_reason: str | None) -> dict[str, Any]:
        first, self._first = self._first, False
        return self._with(self._body.piece(text, first), finish_reason)

    def usage_chunk(self) -> dict[str, Any]:
        return self._head | {"choices": []} | self._totals()

    def _with(self, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        return self._head | {"choices": [choice]}

    def _totals(self) -> dict[str, Any]:
        request = self._request
        usage = {
            "prompt_tokens": request.prompt_length,
            "completion_tokens": len(request.answer),
            "total_tokens": len(request.text),
        }
        return {"usage": usage, "speculation": request.speculation()}


def error_body(message: str, status: int, field: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "model_not_found" if field == "model" and status == 404 else None
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}
