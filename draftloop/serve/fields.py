"""The request fields of OpenAI's, vLLM's and their peers' that this server cannot honour.

Each would change the answer, so it is refused unless its value asks for nothing. Fields that cannot
change an answer (`metadata`, `prediction`, `priority`...) and unknown ones are ignored.
"""

from typing import Any

from draftloop.errors import RequestError
from draftloop.serve.body import Body


def _each(names: str, *idle: Any) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), idle)


# With the values that ask for nothing. A field of one route is refused only on the others.
_UNSUPPORTED = {
    **_each("prompt messages prompt_logprobs prompt_embeds chat_template truncate_prompt_tokens"),
    **_each("audio moderation web_search_options max_new_tokens lora_path custom_logit_processor"),
    **_each("guided_grammar guided_whitespace_pattern structural_tag"),
    **_each("regex json_schema ebnf grammar"),
    **_each("echo add_special_tokens continue_final_message use_beam_search watermarking", False),
    **_each("include_stop_str_in_output no_stop_trim return_weight_versions", False),
    **_each("return_token_ids return_tokens_as_token_ids return_token_strs", False),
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
    model: str | None = None

    def check(self, chat_template: object) -> None:
        extras = self.model_extra or {}
        for name, value in extras.items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                raise RequestError(f"{name}: this server does not support it.", name)
        thinks = any(word in str(chat_template).lower() for word in ("think", "reasoning"))
        if thinks and "reasoning_effort" in extras:
            message = "reasoning_effort: this server cannot turn this model's thinking off."
            raise RequestError(message, "reasoning_effort")
