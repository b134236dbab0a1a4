"""When a retrain is due, as a pure function."""

from collections.abc import Mapping, Sequence

from draftloop.config import LearnConfig
from draftloop.data.traffic import Entry


def due(
    fresh: Sequence[Entry], waited: float, fallen: bool, config: LearnConfig, rising: bool = False
) -> str | None:
    """Why to retrain now. `fresh` has come since the last try, which was `waited` seconds ago.

    A fall or a rise calls for a retrain as soon as the gate would have its evidence.
    """
    if sum(entry.tokens for entry in fresh) >= config.new_tokens:
        return "volume"
    held_out = {entry.split_key for entry in fresh if entry.split_key <= config.held_out}
    if (fallen or rising) and len(held_out) >= config.least_answers:
        return "acceptance" if fallen else "gain"
    return "period" if fresh and waited >= config.period_seconds else None


def has_risen(facts: Mapping[str, str], config: LearnConfig) -> bool:
    """Whether a retrained version gained so much at the gate that more is likely to be had."""
    rival = float(facts.get("rival_tokens_per_step", "inf"))
    return float(facts.get("tokens_per_step", 0)) >= (1 + config.rise) * rival
