"""Samples that are never stored: actors with the target make each one just before it is read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import ray

from draftloop.cluster.gpus import worker_config
from draftloop.cluster.placement import await_actors, holding
from draftloop.cluster.resources import Need
from draftloop.config import Config
from draftloop.data.recorder import reread
from draftloop.data.samples import Place, Texts, trace_at
from draftloop.drafters.base import Sample
from draftloop.engine.engine import Engine
from draftloop.models.source import Source
from draftloop.models.target import Target

_AHEAD = 4  # samples under way, per tutor and reader


class HiddenStateWorker:
    def __init__(self, config: Config, taps: tuple[int, ...]) -> None:
        settings = replace(worker_config(config, "taps").engine, max_requests=1, prefix_gib=0)
        self._engine = Engine(
            Target(Source(config.need_target(), config.revision), settings), settings
        )
        self._taps = taps

    def sample(self, place: Place) -> tuple[Any, ...]:
        """With arrays for tensors, which the object store passes on with no pickling."""
        trace = trace_at(place)
        return reread(self._engine, trace.text, trace.prompt_length, self._taps).as_arrays()


class Streamed:
    """Reads as `Samples` do."""

    def __init__(self, texts: Texts, tutors: list[Any]) -> None:
        self._texts, self._tutors, self._turn = texts, tutors, 0
        self._coming: Iterator[int] | None = None
        self._asked: list[tuple[int, Any]] = []

    def __len__(self) -> int:
        return len(self._texts)

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def answers(self) -> Iterator[list[int]]:
        return (trace.text[trace.prompt_length :] for trace in self._texts)

    def expect(self, order: Iterable[int]) -> None:
        """They will be read in this order, so the tutors can work ahead."""
        self._coming, self._asked = iter(order), []

    def __getitem__(self, index: int) -> Sample:
        room = _AHEAD * len(self._tutors) - len(self._asked)
        self._asked += [(at, self._ask(at)) for at in islice(self._coming or (), room)]
        foreseen = self._asked and self._asked[0][0] == index
        return Sample.from_arrays(*ray.get(self._asked.pop(0)[1] if foreseen else self._ask(index)))

    def _ask(self, index: int) -> Any:
        self._turn += 1
        return self._tutors[self._turn % len(self._tutors)].sample.remote(self._texts.places[index])


@contextmanager
def hidden_state_workers(
    config: Config, taps: tuple[int, ...], trainers: Need, need: Need
) -> Iterator[list[Any]]:
    """A tutor that is lost comes back, and makes again what it was asked for."""
    actor: Any = ray.remote(**need.each.options, max_restarts=8, max_task_retries=8)(
        HiddenStateWorker
    )
    tutors = []
    try:
        with holding(
            config.cluster, [trainers]
        ):  # or the tutors could leave no node with room for one
            tutors = [actor.remote(config, taps) for _ in range(need.workers)]
            await_actors(config.cluster, need, tutors)
        yield tutors
    finally:
        for tutor in tutors:
            ray.kill(tutor)
