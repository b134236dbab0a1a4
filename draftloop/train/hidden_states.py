"""Hidden-state workers: actors that make each training sample just before it is needed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import ray

from draftloop.cluster.placement import await_actors, holding
from draftloop.cluster.remote import LoadTarget
from draftloop.cluster.resources import Need
from draftloop.config import ClusterConfig
from draftloop.data.hidden_states import hidden_states
from draftloop.data.samples import Place, Texts, trace_at
from draftloop.drafters.base import Sample

_AHEAD = 4  # samples under way, per worker and reader


class HiddenStateWorker:
    def __init__(self, load: LoadTarget, extractor: str | None, taps: tuple[int, ...]) -> None:
        self._states = hidden_states(*load(), extractor, taps)

    def sample(self, place: Place) -> tuple[Any, ...]:
        """The sample of a trace, as arrays, which the object store passes on with no pickling."""
        trace = trace_at(place)
        return self._states.sample(trace.text, trace.prompt_length).as_arrays()


class Streamed:
    """Training samples that are never stored, with the interface of `Samples`."""

    def __init__(self, texts: Texts, workers: list[Any]) -> None:
        self._texts, self._workers, self._turn = texts, workers, 0
        self._coming: Iterator[int] | None = None
        self._asked: list[tuple[int, Any]] = []

    def __len__(self) -> int:
        return len(self._texts)

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def answers(self) -> Iterator[list[int]]:
        return (trace.text[trace.prompt_length :] for trace in self._texts)

    def expect(self, order: Iterable[int]) -> None:
        """Say in which order samples will be asked for, so that the workers can work ahead."""
        self._coming, self._asked = iter(order), []

    def __getitem__(self, index: int) -> Sample:
        room = _AHEAD * len(self._workers) - len(self._asked)
        self._asked += [(at, self._ask(at)) for at in islice(self._coming or (), room)]
        foreseen = self._asked and self._asked[0][0] == index
        return Sample.from_arrays(*ray.get(self._asked.pop(0)[1] if foreseen else self._ask(index)))

    def _ask(self, index: int) -> Any:
        self._turn += 1
        return self._workers[self._turn % len(self._workers)].sample.remote(
            self._texts.places[index]
        )


@contextmanager
def hidden_state_workers(
    load: LoadTarget,
    extractor: str | None,
    cluster: ClusterConfig,
    taps: tuple[int, ...],
    trainers: Need,
    need: Need,
) -> Iterator[list[Any]]:
    """Yields the actors. One that is lost comes back, and makes again what it was asked for."""
    at_once = _AHEAD * trainers.workers if extractor else 1  # our engine takes one call at a time
    options: dict[str, Any] = {"max_restarts": 8, "max_task_retries": 8, "max_concurrency": at_once}
    actor: Any = ray.remote(**need.each.options, **options)(HiddenStateWorker)
    workers = []
    try:
        with holding(cluster, [trainers]):  # or the workers could leave no node with room for one
            workers = [actor.remote(load, extractor, taps) for _ in range(need.workers)]
            await_actors(cluster, need, workers)
        yield workers
    finally:
        for worker in workers:
            ray.kill(worker)
