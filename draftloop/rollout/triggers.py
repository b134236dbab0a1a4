"""When a retrain is due, as a pure function."""

from collections.abc import Sequence

from draftloop.config import LearnConfig
from draftloop.data.traffic import Entry


def due(fresh: Sequence[Entry], waited: float, fallen: bool, config: LearnConfig) -> str | None:
    """Why to retrain now. `fresh` has come since the last try, which was `waited` seconds ago."""
    if sum(entry.tokens for entry in fresh) >= config.new_tokens:
        return "volume"
    if fresh and fallen:
        return "acceptance"
    return "period" if fresh and waited >= config.period_seconds else None
