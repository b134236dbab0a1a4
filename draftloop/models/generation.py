"""What a model's files say about generating: its end tokens and its sampling defaults."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

_OPTIONS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "max_new_tokens",
    "skip_special_tokens",
)


def read_generation_config(folder: Path, config: Any) -> GenerationConfig:
    if (folder / GENERATION_CONFIG_NAME).exists():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_model_config(config)


def sampling_defaults(generation: GenerationConfig) -> dict[str, Any]:
    """The options that the model states, under the names that a request gives them.

    As in vLLM, `do_sample` is not among them: greedy text is a temperature of 0.
    """
    options = {
        key: value for key in _OPTIONS if (value := getattr(generation, key, None)) is not None
    }
    if "max_new_tokens" in options:
        options["max_tokens"] = options.pop("max_new_tokens")
    if options.get("top_k") == -1:  # vLLM's other spelling of "no limit"
        options["top_k"] = 0
    return options


def end_tokens(generation: GenerationConfig, config: Any, tokenizer: Any) -> frozenset[int]:
    """The tokenizer's end token and the generation config's, as in vLLM, and config.json's."""
    text = config.get_text_config()
    stated, inherited = _ids(generation.eos_token_id), _ids(getattr(text, "eos_token_id", None))
    if stated:  # config.json may then hold a stale default, which is ordinary text here
        inherited &= tokenizer.added_tokens_decoder.keys()
    ends = stated | inherited | _ids(tokenizer.eos_token_id)
    return frozenset(token for token in ends if 0 <= token < text.vocab_size)


def _ids(setting: int | list[int] | None) -> set[int]:
    return {setting} if isinstance(setting, int) else set(setting or ())
