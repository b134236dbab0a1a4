"""What a request asks to be generated, in the fields of OpenAI's chat and text completions.

The other APIs are translated into a `ChatCompletion`.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from draftloop.chat.messages import normalise
from draftloop.engine.options import MOST_LOGPROBS, Sampling
from draftloop.errors import RequestError
from draftloop.models.target import Target
from draftloop.serve import limits
from draftloop.serve.body import Body, Options
from draftloop.serve.messages import (
    Call,
    Function,
    Messages,
    Templated,
    Tools,
    call_of,
    encode_chat,
    tagged_call_of,
)
from draftloop.serve.structured import Demand, ResponseFormat, StructuredOutputs

_TEXT_TOKENS = 16  # OpenAI's default `max_tokens` for a text completion

Texts = Annotated[list[str], Field(fail_fast=True)]
Tokens = Annotated[list[int], Field(fail_fast=True)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generation(Options):
    """The request fields that chat and text completions share."""

    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)  # 0 and -1: no limit
    # `Sampling` has the limits on these.
    min_p: float = 0.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[str, float] = Field(default={}, max_length=limits.BIASES, fail_fast=True)
    min_tokens: int = 0
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stop: str | Texts = []
    stop_token_ids: Tokens = []
    n: int = 1
    parallel_tool_calls: bool = True

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = Field(default=None, min_length=1)
    guided_grammar: str | None = None

    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    speculation: bool | Literal["exact"] = True
    store: bool = True
    user: str | int | None = None
    safety_identifier: str | int | None = None
    cache_salt: str | None = Field(default=None, min_length=1)

    prompt_field: ClassVar[str]

    def demands(self) -> list[Demand]:
        guided = {
            "json": self.guided_json,
            "regex": self.guided_regex,
            "choice": self.guided_choice,
            "grammar": self.guided_grammar,
        }
        older = StructuredOutputs.model_validate(guided).demands("guided_")
        return self.response_format.demands() + self.structured_outputs.demands() + older

    def demand(self) -> Demand | None:
        """The grammar that the answer must follow."""
        demands = self.demands()
        clashes = [other.field for other in demands[1:]]
        clashes += [name for name in ("min_tokens", "ignore_eos") if getattr(self, name)]
        if demands and clashes:
            message = f"{clashes[0]}: it cannot be combined with {demands[0].field}."
            raise RequestError(message, clashes[0])
        return demands[0] if demands else None

    def strict_tools(self) -> dict[str, Demand]:
        """The argument grammar of each strict tool that the model may choose to call."""
        return {}

    @property
    def opens_text(self) -> bool:
        """Whether an answer is a text of its own, and not the continuation of its prompt's."""
        return False

    @property
    def answers(self) -> int:
        return self.n

    @property
    def token_limit(self) -> int | None:
        """The longest answer, if the request states it."""
        return self.max_completion_tokens or self.max_tokens

    def sampling(self, defaults: Mapping[str, Any]) -> Sampling:
        """The sampling options, with the model's `defaults` for those that are left out."""
        given = self.model_fields_set & set(type(self).model_fields)
        stated = self.model_dump(include=given & {option.name for option in fields(Sampling)})
        options = {"temperature": self.temperature, **defaults, **stated}
        if self.token_limit is not None:
            options["max_tokens"] = self.token_limit
        options["top_k"] = max(0, options.get("top_k", 0))
        options["stop"] = [self.stop] if isinstance(self.stop, str) and self.stop else [*self.stop]
        return Sampling.checked(options | self.own(options))

    def own(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The sampling options that this kind spells in its own way."""
        raise NotImplementedError

    def has_images(self) -> bool:
        return False

    def encode(self, target: Target, context: int) -> list[list[int]]:
        """Each prompt's tokens."""
        raise NotImplementedError


class ChatCompletion(Generation, Templated):
    messages: Messages
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | Call = "auto"
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MOST_LOGPROBS)
    thinking_token_budget: int = Field(default=-1, ge=-1)  # -1: no limit
    include_reasoning: bool = True

    prompt_field = "messages"

    def own(self, options: Mapping[str, Any]) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs: it needs logprobs to be true.", "top_logprobs")
        return {"logprobs": self.top_logprobs if self.logprobs else None}

    def callable_tools(self) -> list[Function]:
        functions, choice = [tool.function for tool in self.tools], self.tool_choice
        if isinstance(choice, Call):
            return [function for function in functions if function.name == choice.function.name]
        return [] if choice == "none" else functions

    @property
    def bare_calls(self) -> bool:
        """Whether an answer that is only JSON may be a call: not if JSON content was asked for."""
        outputs = self.structured_outputs
        in_json = outputs.json_ is not None or outputs.json_object or self.guided_json is not None
        return self.tool_choice != "auto" or (self.response_format.type == "text" and not in_json)

    @property
    def opens_text(self) -> bool:
        return not self.continue_final_message

    def begun(self) -> str:
        """The text that the answer continues."""
        last = self.messages[-1:] if self.continue_final_message else []
        return "".join(turn["content"] for turn in normalise(last).turns)

    def demands(self) -> list[Demand]:
        functions, formats = self.callable_tools(), super().demands()
        if self.tool_choice in ("none", "auto"):
            calls = f" | {tagged_call_of(functions)}" if functions and formats else ""
            return [Demand(field, rule + calls) for field, rule in formats]
        if not functions:
            raise RequestError(
                "tool_choice: it demands a tool that is not in tools.", "tool_choice"
            )
        # A call is no content, so `response_format` does not apply. Any other demand clashes.
        others = [demand for demand in formats if demand.field != "response_format"]
        return [Demand("tools", call_of(functions)), *others]

    def strict_tools(self) -> dict[str, Demand]:
        strict = [f for f in self.callable_tools() if f.strict and self.tool_choice == "auto"]
        return {f.name: Demand("tools", f.rule()) for f in strict}

    def has_images(self) -> bool:
        return normalise(self.messages).has_images

    def encode(self, target: Target, context: int) -> list[list[int]]:
        options = context, self.rendering(), target.processor
        return [encode_chat(self.messages, self.tools, target.source, *options)]


class Completion(Generation):
    prompt: str | Tokens | Texts | Annotated[list[Tokens], Field(fail_fast=True)]
    add_special_tokens: bool = True
    max_tokens: int | None = Field(default=None, ge=0)  # 0 only scores or echoes the prompt
    logprobs: int | Literal[False] = False  # 0 still asks for the chosen token's
    echo: bool = False

    prompt_field = "prompt"

    def own(self, options: Mapping[str, Any]) -> dict[str, Any]:
        count = None if self.logprobs is False else self.logprobs
        own = {"logprobs": count, "prompt_logprobs": count if self.echo else None}
        if self.token_limit is None:
            own["max_tokens"] = min(_TEXT_TOKENS, options.get("max_tokens", _TEXT_TOKENS))
        return own

    @property
    def answers(self) -> int:
        return self.n * len(self.prompts)

    @property
    def prompts(self) -> list[Any]:
        """The request's prompts as a list, each a text or a list of token ids."""
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if single else list(self.prompt)

    def encode(self, target: Target, context: int) -> list[list[int]]:
        source, prompts = target.source, self.prompts
        if len(prompts) > limits.PROMPTS or self.answers > limits.SEQUENCES:
            raise RequestError(
                f"prompt: give at most {limits.PROMPTS} prompts, for {limits.SEQUENCES} answers.",
                "prompt",
            )
        special = self.add_special_tokens
        texts = (x if isinstance(x, str) else "" for x in prompts)
        if self.echo and self.n * sum(map(len, texts)) > limits.ECHOED_CHARACTERS:
            message = f"echo: n times the prompts exceeds {limits.ECHOED_CHARACTERS} characters."
            raise RequestError(message, "echo")
        return [source.encode(x, special, context) if isinstance(x, str) else x for x in prompts]
