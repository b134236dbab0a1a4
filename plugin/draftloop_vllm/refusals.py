"""What the method `draftloop` cannot honour, and refuses at start-up. Nothing here imports vLLM."""

import re
from typing import Any

METHOD = "draftloop"
LONGEST_MATCH = "draftloop_longest_match"  # a key in the config.json of an export that copies
_TESTED = "0.36"


class CannotCopy(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The speculative method '{METHOD}' cannot run: {reason}. To draft without copying, "
            "run `draftloop export champion DIR --format vllm`, and start vLLM with the command "
            "that it prints."
        )


def version_refusal(version: str) -> CannotCopy | None:
    """vLLM calls its interface for speculators experimental, so each release must be tested."""
    if re.fullmatch(rf"{re.escape(_TESTED)}\.\d+(\.post\d+)?(\+.*)?", version):
        return None
    return CannotCopy(f"it is written for vLLM {_TESTED}, and this is {version}")


def check_settings(settings: Any) -> None:
    """`settings` is vLLM's `SpeculativeConfig`."""
    if settings.use_local_argmax_reduction:
        raise CannotCopy("use_local_argmax_reduction skips the logits to which copying adds")
    if not getattr(settings.draft_model_config.hf_config, LONGEST_MATCH, None):
        raise CannotCopy(
            f"{settings.model} has no copy head, since it was not exported with --format "
            "vllm-plugin"
        )


def check_head(head: Any, hidden: int) -> None:
    """`head` is the target's LM head, whose rows score the tokens that are copied."""
    weight = getattr(head, "weight", None)
    if weight is None or not weight.is_floating_point() or weight.element_size() < 2:
        raise CannotCopy("the target's lm_head is quantized or absent, and copying reads its rows")
    if not hasattr(head, "shard_indices") or weight.shape[1:] != (hidden,):
        raise CannotCopy(f"the target's lm_head is not a table of rows that are {hidden} wide")
