"""Ray Data's passes over a corpus: the target answers it, or its traces become samples."""

import logging
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray.data
from ray.exceptions import NodeDiedError, ObjectLostError, RayActorError, RayError
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from draftloop.cluster.logs import log
from draftloop.cluster.placement import Watch, await_room, worker_refusals
from draftloop.cluster.remote import LoadTarget
from draftloop.cluster.resources import Need
from draftloop.config import ClusterConfig
from draftloop.data.hidden_states import hidden_states
from draftloop.data.recorder import answer, reread
from draftloop.data.samples import write_samples
from draftloop.data.traces import read_traces, write_traces
from draftloop.drafters.base import Sample
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.pipelines.corpus import Corpus, Task
from draftloop.pipelines.progress import counted, progress

_MOST_FAILURES = 3  # in a row, with no shard done
_POLL_SECONDS = 0.5

Report = Callable[[int, int], None]  # takes a shard's number, and how many of its prompts are done


def _unreported(*counts: int) -> None:
    """Stands in where nobody follows the progress."""


class Answerer:
    """Holds the target. Only shard numbers pass through Ray: results go straight to storage.

    A shard's files appear whole, under fixed names, so doing one again repeats no record.
    """

    def __init__(self, load: LoadTarget, corpus: Corpus, report: Report = _unreported) -> None:
        (target, settings), self.corpus, self.report = load(), corpus, report
        # No prompt is asked twice, so little more than a shared opening is worth keeping.
        self.engine = Engine(target, replace(settings, prefix_gib=settings.prefix_gib or 0.02))
        target.check_logits()

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        corpus = self.corpus
        shard, taps = corpus.shards[row["shard"]], corpus.taps
        if shard.ready:  # by an actor that was lost before it could say so
            return {"shard": row["shard"]}
        update = partial(self.report, row["shard"])
        if shard.traces.exists():
            texts = ((trace.text, trace.prompt_length) for trace in read_traces(shard.traces))
            samples = list(counted(reread(self.engine, texts, taps), update))
        else:
            performed = perform(shard.tasks(), self.engine, shard.sampling, taps, update)
            # A sample leaves out the image positions, which its trace needs.
            texts = ((asked + x.text[x.prompt_length :], len(asked)) for asked, x in performed)
            write_traces(shard.traces, [corpus.trace(*text, shard.sampling) for text in texts])
            samples = [sample for _, sample in performed]
        if shard.samples:
            write_samples(shard.samples, samples)
        return {"shard": row["shard"]}


class SampleWriter:
    """Stores the samples of shards that have their traces, as the `taps` stage."""

    def __init__(
        self, load: LoadTarget, corpus: Corpus, extractor: str | None, report: Report = _unreported
    ) -> None:
        self.states, self.corpus = hidden_states(*load(), extractor, corpus.taps), corpus
        self.report = report

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        shard = self.corpus.shards[row["shard"]]
        if shard.samples and not shard.ready:
            texts = ((trace.text, trace.prompt_length) for trace in read_traces(shard.traces))
            samples = counted(self.states.samples(texts), partial(self.report, row["shard"]))
            write_samples(shard.samples, list(samples))
        return {"shard": row["shard"]}


def perform(
    tasks: Sequence[Task],
    engine: Engine,
    sampling: Sampling,
    taps: Sequence[int],
    update: Callable[[int], None] = _unreported,
) -> list[tuple[list[int], Sample]]:
    """A prompt and its sample for each task in order, and then for each round of follow-ups."""
    asked = [at for at, task in enumerate(tasks) if not task.kept]
    answers = answer(engine, (tasks[at].prompt for at in asked), sampling, taps)
    found = {asked[index]: sample for index, sample in counted(answers, update)}
    kept = {at: (x.prompt + x.kept, len(x.prompt)) for at, x in enumerate(tasks) if x.kept}
    found.update(zip(kept, reread(engine, kept.values(), taps), strict=True))
    samples = [(task.prompt, found[at]) for at, task in enumerate(tasks)]
    target, room = engine.target, engine.context - (sampling.max_tokens or 1)
    asking = [(task, found[at]) for at, task in enumerate(tasks) if task.follow_ups]
    later = [task.followed(sample, target.source, target.processor) for task, sample in asking]
    # An answer can take a few more tokens when it is read back as text.
    later = [task for task in later if len(task.prompt) <= room]
    return samples + (perform(later, engine, sampling, taps) if later else [])


def generate(load: LoadTarget, cluster: ClusterConfig, corpus: Corpus, need: Need) -> None:
    """Have our engine answer the shards that are missing, and keep its hidden states."""
    _each_shard("Answering prompts", Answerer, (load, corpus), cluster, corpus, need)


def store_samples(
    load: LoadTarget, extractor: str | None, cluster: ClusterConfig, corpus: Corpus, need: Need
) -> None:
    """Compute the samples that are missing, from traces that are all there."""
    arguments = load, corpus, extractor
    _each_shard("Computing hidden states", SampleWriter, arguments, cluster, corpus, need)


def _each_shard(
    title: str,
    actor: type,
    arguments: tuple[Any, ...],
    cluster: ClusterConfig,
    corpus: Corpus,
    need: Need,
) -> None:
    """Give each unready shard to an `actor`, and start again after a lost actor or node."""
    failures, pending = 0, corpus.pending()
    if pending:
        await_room(cluster, [need])
    with progress(title, corpus.size) as update:
        tally = Tally(corpus, pending, update)
        while pending:
            try:
                with (
                    _relayed(tally.note) as report,
                    worker_refusals(),
                    closing(_finished(actor, (*arguments, report), cluster, pending, need)) as done,
                ):
                    for index in done:
                        tally.finish(index)
                return
            except (RayActorError, ObjectLostError, NodeDiedError):
                before, pending = pending, corpus.pending()
                if (failures := failures + 1 if pending == before else 0) == _MOST_FAILURES:
                    raise
                log.warning("An actor was lost. %d shards are left.", len(pending))
        update(corpus.size)


class Tally:
    """Counts a corpus's prompts as they are done. The count never falls, even if work is lost."""

    def __init__(self, corpus: Corpus, pending: list[int], update: Callable[[int], None]) -> None:
        self._corpus, self._update, self._lock = corpus, update, threading.Lock()
        self._left = {index: corpus.shards[index].size for index in pending}
        self._done = corpus.size - sum(self._left.values())
        update(self._done)

    def note(self, shard: int, done: int) -> None:
        """A shard's last prompt counts only with `finish`, once its files are written."""
        self._lower(shard, max(1, self._corpus.shards[shard].size - done))

    def finish(self, shard: int) -> None:
        self._lower(shard, 0)

    def _lower(self, shard: int, left: int) -> None:
        with self._lock:
            if left < self._left[shard]:
                self._done += self._left[shard] - left
                self._left[shard] = left
                self._update(self._done)


@contextmanager
def _relayed(report: Report) -> Iterator[Report]:
    """Yields a function that workers can call, and whose calls reach `report` in this process."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
    ended = threading.Event()

    def relay() -> None:
        with suppress(RayError):  # the work matters more than its count
            while not ended.wait(_POLL_SECONDS):
                for counts in queue.get_nowait_batch(queue.size()):
                    report(*counts)

    (thread := threading.Thread(target=relay, daemon=True)).start()
    try:
        yield partial(_send, queue.actor)
    finally:
        ended.set()
        queue.shutdown(force=True)
        thread.join()


def _send(queue: Any, shard: int, done: int) -> None:
    queue.put_nowait.remote((shard, done))  # with no wait for the reply


def _finished(
    actor: type, arguments: tuple[Any, ...], cluster: ClusterConfig, shards: list[int], need: Need
) -> Generator[int, None, None]:
    """Do those shards, yielding the number of each as it is done."""
    _quieten()
    rows = [{"shard": index} for index in shards]
    answered = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
        actor,
        fn_constructor_args=arguments,
        max_restarts=0,  # Ray warns that it may lose a restarted actor's arguments
        compute=ray.data.ActorPoolStrategy(size=min(need.workers, len(rows))),
        **need.each.options,
    )
    batches = answered.iter_batches(batch_size=None, prefetch_batches=0)
    try:
        for batch in Watch(cluster, [need]).through(batches):
            yield from batch["shard"].tolist()
    finally:
        if executor := answered._current_executor:  # it would go on, on its own thread
            executor.shutdown(force=True)


def _quieten() -> None:
    warnings.filterwarnings("ignore", "`ray_remote_args`")  # the only way to set max_restarts
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.setLevel(logging.CRITICAL)  # what it would log, it also raises
