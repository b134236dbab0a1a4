"""The base of every JSON body and of its parts, and the request fields that are refused."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from draftloop.chat.nesting import NESTING, too_deep
from draftloop.errors import RequestError


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return {key: value for key, value in values.items() if value is not None}
        return values

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            values = from_json(raw)
        except ValueError as error:
            raise RequestError(f"The body: Invalid JSON: {error}.") from None
        for name, value in values.items() if isinstance(values, dict) else ():
            if too_deep(value):
                raise RequestError(f"{name[:64]}: it is nested over {NESTING} deep.", name[:64])
        return cls.of(values)

    @classmethod
    def of(cls, values: Any) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
            path = ".".join(str(part)[:64] for part in fault["loc"] if "[" not in str(part))
            field = str(fault["loc"][0]) if fault["loc"] else None
            raise RequestError(f"{path or 'The body'}: {fault['msg']}.", field) from None


def _each(names: str, *idle: Any) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), idle)


# With the values that ask for nothing. A field of one route is refused only on the others.
_UNSUPPORTED = {
    **_each("prompt messages prompt_logprobs prompt_embeds chat_template truncate_prompt_tokens"),
    **_each("audio moderation web_search_options max_new_tokens lora_path custom_logit_processor"),
    **_each("guided_whitespace_pattern structural_tag"),
    **_each("regex json_schema ebnf grammar"),
    **_each("echo add_special_tokens continue_final_message use_beam_search watermarking", False),
    **_each("include_stop_str_in_output no_stop_trim return_weight_versions", False),
    **_each("return_tokens_as_token_ids return_token_strs", False),
    **_each("return_prompt_text", False),
    **_each("add_generation_prompt include_reasoning", True),
    **_each("top_logprobs min_new_tokens", 0),
    **_each("best_of length_penalty typical_p repeat_penalty", 1),
    **_each("thinking_token_budget", -1),
    **_each("suffix stop_regex", ""),
    **_each("tools functions documents bad_words allowed_token_ids logprob_token_ids", []),
    **_each("logits_processors", []),
    **_each("chat_template_kwargs reasoning repetition_detection", {}),
    **_each("vllm_xargs kv_transfer_params ec_transfer_params", {}),
    **_each("tool_choice function_call", "none", "auto"),
    **_each("modalities", ["text"]),
    **_each("verbosity", "medium"),
    **_each("reasoning_effort", "none"),
}


class Options(Body, extra="allow"):
    """A request that may hold fields of OpenAI's, vLLM's or their peers' that we cannot honour.

    Each would change the answer, so it is refused unless its value asks for nothing. Fields that
    cannot change one (`metadata`, `prediction`, `priority`...) and unknown ones are ignored.
    """

    model: str | None = None

    def check(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                raise unsupported(name)


def unsupported(path: str, advice: str = "") -> RequestError:
    """The refusal of a field, which a dotted path may name."""
    message = f"{path}: this server does not support it. {advice}"
    return RequestError(message.rstrip(), path.partition(".")[0])
