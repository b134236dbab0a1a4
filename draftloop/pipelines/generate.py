"""Ray Data's passes over a corpus: the target answers it, or its traces become samples."""

import logging
import warnings
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import ray.data
from ray.exceptions import NodeDiedError, ObjectLostError, RayActorError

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
from draftloop.pipelines.progress import progress

_MOST_FAILURES = 3  # in a row, with no shard done


class Answerer:
    """Holds the target. Only shard numbers pass through Ray: results go straight to storage.

    A shard's files appear whole, under fixed names, so doing one again repeats no record.
    """

    def __init__(self, load: LoadTarget, corpus: Corpus) -> None:
        (target, settings), self.corpus = load(), corpus
        # No prompt is asked twice, so little more than a shared opening is worth keeping.
        self.engine = Engine(target, replace(settings, prefix_gib=settings.prefix_gib or 0.02))
        target.check_logits()

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        corpus = self.corpus
        shard, sampling, taps = corpus.shards[row["shard"]], corpus.sampling, corpus.taps
        if shard.ready:  # by an actor that was lost before it could say so
            return {"prompts": shard.size}
        if shard.traces.exists():
            texts = ((trace.text, trace.prompt_length) for trace in read_traces(shard.traces))
            samples = list(reread(self.engine, texts, taps))
        else:
            samples = perform(shard.tasks(), self.engine, sampling, taps)
            write_traces(shard.traces, [corpus.trace(x.text, x.prompt_length) for x in samples])
        if shard.samples:
            write_samples(shard.samples, samples)
        return {"prompts": shard.size}


class SampleWriter:
    """Stores the samples of shards that have their traces, as the `taps` stage."""

    def __init__(self, load: LoadTarget, corpus: Corpus, extractor: str | None) -> None:
        self.states, self.corpus = hidden_states(*load(), extractor, corpus.taps), corpus

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        shard = self.corpus.shards[row["shard"]]
        if shard.samples and not shard.ready:
            texts = ((trace.text, trace.prompt_length) for trace in read_traces(shard.traces))
            write_samples(shard.samples, list(self.states.samples(texts)))
        return {"prompts": shard.size}


def perform(
    tasks: Sequence[Task], engine: Engine, sampling: Sampling, taps: Sequence[int]
) -> list[Sample]:
    """Return a sample for each task in order, and then for each round of follow-ups."""
    asked = [at for at, task in enumerate(tasks) if not task.kept]
    answers = answer(engine, (tasks[at].prompt for at in asked), sampling, taps)
    found = {asked[index]: sample for index, sample in answers}
    kept = {at: (x.prompt + x.kept, len(x.prompt)) for at, x in enumerate(tasks) if x.kept}
    found.update(zip(kept, reread(engine, kept.values(), taps), strict=True))
    samples = [found[at] for at in range(len(tasks))]
    source, room = engine.target.source, engine.context - (sampling.max_tokens or 1)
    later = [t.followed(x, source) for t, x in zip(tasks, samples, strict=True) if t.follow_ups]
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
        while True:
            update(done := corpus.size - sum(corpus.shards[index].size for index in pending))
            counts = _finished(actor, arguments, cluster, pending, need)
            try:
                with worker_refusals(), closing(counts):
                    for count in counts:
                        update(done := done + count)
                return
            except (RayActorError, ObjectLostError, NodeDiedError):
                before, pending = pending, corpus.pending()
                if (failures := failures + 1 if pending == before else 0) == _MOST_FAILURES:
                    raise
                log.warning("An actor was lost. %d shards are left.", len(pending))


def _finished(
    actor: type, arguments: tuple[Any, ...], cluster: ClusterConfig, shards: list[int], need: Need
) -> Generator[int, None, None]:
    """Do those shards, yielding how many prompts each held."""
    if not shards:
        return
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
            yield int(batch["prompts"].sum())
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
