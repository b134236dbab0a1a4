"""Training samples on disk. They are a cache: a deleted file is rebuilt from its traces."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from draftloop.data.traces import Trace, read_traces, split_key
from draftloop.drafters.base import Branches, Sample
from draftloop.storage import replacing

_FORMAT = {"draftloop.lessons": "1"}

Place = tuple[Path, int]  # a file and a row


def write_samples(path: Path, samples: Sequence[Sample]) -> None:
    tensors = {}
    for row, sample in enumerate(samples):
        tensors[f"{row}.text"] = torch.tensor(sample.text, dtype=torch.int32)
        tensors[f"{row}.taps"], tensors[f"{row}.hidden"] = sample.taps, sample.hidden
        if sample.branches:  # a reader that knows nothing of them finds the same format
            tensors |= dict(zip(_branch_names(row), sample.branches, strict=True))
    with replacing(path) as scratch:
        save_file(tensors, scratch, _FORMAT)


def _branch_names(row: int) -> list[str]:
    return [f"{row}.branches.{name}" for name in Branches._fields]


def holds_samples(path: Path) -> bool:
    """Whether a file of samples exists, is whole, and has the current format."""
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() == _FORMAT
    except (OSError, SafetensorError):
        return False


class Samples:
    """Random access to samples, with one in memory at a time."""

    def __init__(self, places: list[Place], branching: Container[Place] | None = None) -> None:
        """If `branching` is given, only those samples are read with their branches."""
        self.places, self._branching = places, branching

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def part(self, rows: slice) -> "Samples":
        return Samples(self.places[rows], self._branching)

    def __getitem__(self, index: int) -> Sample:
        path, row = self.places[index]
        with safe_open(path, "pt") as file:
            text, taps, hidden = (file.get_tensor(f"{row}.{k}") for k in ("text", "taps", "hidden"))
            names, branches = _branch_names(row), None
            wanted = self._branching is None or (path, row) in self._branching
            if wanted and names[0] in file.keys():  # noqa: SIM118
                branches = Branches._make(file.get_tensor(name).clone() for name in names)
            states = taps.clone(), hidden.clone()
            return Sample(text.tolist(), len(text) - len(hidden), *states, branches)


class Texts:
    """The traces behind samples that are not stored."""

    def __init__(self, places: list[Place]) -> None:
        self.places = places

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[Trace]:
        return map(trace_at, self.places)

    def stored(self, samples_of: Mapping[Path, Path]) -> Samples:
        return Samples([(samples_of[file], row) for file, row in self.places])


_recent_traces = lru_cache(maxsize=16)(read_traces)


def trace_at(place: Place) -> Trace:
    return _recent_traces(place[0])[place[1]]


def split(files: Iterable[Path], held_out_key: float, validation: int = 0) -> tuple[Texts, Texts]:
    """Split traces into those for training, the first of which may validate, and those held out.

    The latter are in the order of their keys, so that the first few stand for them all.
    """
    training: list[Place] = []
    keys: list[float] = []
    held_out: list[tuple[float, Place]] = []
    _recent_traces.cache_clear()
    for file in files:
        for row, trace in enumerate(read_traces(file)):
            if len(trace.text) - trace.prompt_length > 1:  # one token leaves nothing to draft
                if (key := split_key(trace.prompt)) <= held_out_key:
                    held_out.append((key, (file, row)))
                else:
                    training.append((file, row))
                    keys.append(key)
    rows = apart_from_validation(keys, min(validation, len(keys) // 2))
    held_out.sort(key=lambda pair: pair[0])
    return Texts([training[row] for row in rows]), Texts([place for _, place in held_out])


def apart_from_validation(keys: Sequence[float], count: int) -> list[int]:
    """The first `count` rows, which validate, and each later row whose prompt is none of theirs."""
    aside = set(keys[:count])
    return [row for row, key in enumerate(keys) if row < count or key not in aside]


def trim_cache(folder: Path, budget_bytes: float) -> None:
    """Delete the least recently written samples until the rest fit."""
    files = sorted(folder.glob("*.safetensors"), key=lambda path: path.stat().st_mtime)
    total = sum(path.stat().st_size for path in files)
    for path in files:
        if total <= budget_bytes:
            return
        total -= path.stat().st_size
        path.unlink()
