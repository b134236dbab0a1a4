"""Hidden-state workers: actors that make each batch's samples just before they are needed."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray

from draftloop.cluster.placement import await_actors, holding
from draftloop.cluster.remote import LoadTarget
from draftloop.cluster.resources import Need
from draftloop.config import ClusterConfig
from draftloop.data.hidden_states import hidden_states
from draftloop.data.samples import Place, Texts, trace_at
from draftloop.drafters.base import Sample
from draftloop.train.prefetch import AHEAD, Fetch

_READ_AT_ONCE = 8  # samples, when they are read in order


class HiddenStateWorker:
    def __init__(self, load: LoadTarget, extractor: str | None, taps: tuple[int, ...]) -> None:
        self._states = hidden_states(*load(), extractor, taps)

    def samples(self, places: list[Place]) -> list[tuple[Any, ...]]:
        """The traces' samples, as arrays, which the object store passes on with no pickling."""
        texts = ((trace.text, trace.prompt_length) for trace in map(trace_at, places))
        return [sample.as_arrays() for sample in self._states.samples(texts)]


class Streamed:
    """Training samples that are never stored, with the interface of `Samples`."""

    def __init__(self, texts: Texts, workers: list[Any]) -> None:
        self._texts, self._workers, self._turn = texts, workers, 0

    def __len__(self) -> int:
        return len(self._texts)

    def __iter__(self) -> Iterator[Sample]:
        for start in range(0, len(self), _READ_AT_ONCE):
            yield from self.ask_for(range(len(self))[start : start + _READ_AT_ONCE])()

    def answers(self) -> Iterator[list[int]]:
        return (trace.text[trace.prompt_length :] for trace in self._texts)

    def __getitem__(self, index: int) -> Sample:
        return self.ask_for([index])()[0]

    def ask_for(self, indices: Sequence[int]) -> Fetch:
        """Start on a batch. It is divided only so far that each worker has two calls to answer."""
        places = [self._texts.places[index] for index in indices]
        size = max(1, len(places) // math.ceil(2 * len(self._workers) / AHEAD))
        asked = [self._ask(places[start : start + size]) for start in range(0, len(places), size)]
        return lambda: [Sample.from_arrays(*arrays) for part in ray.get(asked) for arrays in part]

    def _ask(self, places: list[Place]) -> Any:
        self._turn += 1
        return self._workers[self._turn % len(self._workers)].samples.remote(places)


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
    at_once = AHEAD * trainers.workers if extractor else 1  # our engine takes one call at a time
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
