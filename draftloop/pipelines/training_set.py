"""Which traces a retrain learns from and is judged on, as a pure function."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from draftloop.config import LearnConfig
from draftloop.data.traffic import Entry

_MOST_RECENT, _MOST_OLDER = 48, 32  # held-out answers: more would add time, not knowledge
_MOST_REPEATS = 3  # of new traces: more would memorise them


@dataclass(frozen=True)
class TrainingSet:
    new: list[Entry]
    replay: list[Entry]
    recent: list[Entry]  # held out
    older: list[Entry]  # held out
    until: float  # when the newest trace arrived
    repeats: int = 1  # how often an epoch from a champion has each new trace

    @property
    def training(self) -> list[Entry]:
        return self.new + self.replay

    @property
    def repeated(self) -> list[Entry]:
        return self.training + self.new * (self.repeats - 1)

    @property
    def everything(self) -> list[Entry]:
        return self.training + self.recent + self.older


def choose_traces(
    entries: Sequence[Entry], since: float, config: LearnConfig, most_tokens: float = math.inf
) -> TrainingSet:
    """`entries` are oldest first, and the champion has learned from those up to `since`."""
    chooser = random.Random(len(entries))
    training = [entry for entry in entries if entry.split_key > config.held_out]
    new = [entry for entry in training if entry.created > since][-config.most_traces :]
    old = training[: len(training) - len(new)]
    totals = accumulate(entry.length * (1 + config.replay) for entry in reversed(new))
    new = new[-max(1, sum(total <= most_tokens for total in totals)) :]
    # A few traces make too few steps. Each repeat brings other old ones, so that little is lost.
    repeats = min(_MOST_REPEATS, max(1, round(config.least_traces / max(1, len(new)))))
    if sum(entry.length for entry in new) * (1 + config.replay * repeats) > most_tokens:
        repeats = 1

    # A prompt that is asked again is no new evidence.
    latest = {entry.split_key: entry for entry in entries if entry.split_key <= config.held_out}
    held_out = sorted(latest.values(), key=lambda entry: entry.created)
    fresh = sum(entry.created > since for entry in held_out)
    cut = max(0, len(held_out) - min(fresh, _MOST_RECENT))
    return TrainingSet(
        new=new,
        replay=_by_files(old, round(config.replay * repeats * len(new)), chooser),
        recent=held_out[cut:],
        older=_by_files(held_out[:cut], _MOST_OLDER, chooser),
        until=entries[-1].created if entries else since,
        repeats=repeats,
    )


def _by_files(entries: Sequence[Entry], count: int, chooser: random.Random) -> list[Entry]:
    """A random choice from few files, since missing samples are rebuilt a file at a time."""
    files: dict[Path, list[Entry]] = {}
    for entry in entries:
        files.setdefault(entry.file, []).append(entry)
    shuffled = chooser.sample(list(files.values()), len(files))
    pool = [entry for file in shuffled for entry in file][: 3 * count]
    return chooser.sample(pool, min(count, len(pool)))
