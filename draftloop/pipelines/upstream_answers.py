"""The user's own servers answer a corpus, leaving its traces."""

import threading
from contextlib import closing
from itertools import chain, islice

from draftloop.backends.pool import Pool, concurrently
from draftloop.data.traces import Trace, write_traces
from draftloop.engine.options import Sampling
from draftloop.models.source import Source
from draftloop.pipelines.corpus import Corpus, Task
from draftloop.pipelines.progress import progress

AT_ONCE = 64  # requests per server, for each of `stages.generate.workers`
_AHEAD = 3  # times as many may finish while the oldest is still being answered


def answer_on_servers(
    servers: Pool, source: Source, corpus: Corpus, context: int, workers: int
) -> None:
    """Answer the shards that have no traces. Each is written whole, so a stopped run resumes."""
    corpus, at_once = corpus.without_samples(), AT_ONCE * workers * len(servers.clients)
    shards = [corpus.shards[index] for index in corpus.pending()]
    tasks = ((task, shard.sampling) for shard in shards for task in shard.tasks())
    done, lock = corpus.size - sum(shard.size for shard in shards), threading.Lock()

    def ask(work: tuple[Task, Sampling]) -> list[Trace]:
        nonlocal done
        traces = _converse(servers, source, corpus, context, *work)
        with lock:
            update(done := done + 1)
        return traces

    with (
        progress("Answering prompts", corpus.size) as update,
        closing(concurrently(ask, tasks, at_once, _AHEAD * at_once)) as answered,
    ):
        update(done)
        for shard in shards:
            write_traces(shard.traces, [*chain.from_iterable(islice(answered, shard.size))])


def _converse(
    servers: Pool, source: Source, corpus: Corpus, context: int, task: Task, sampling: Sampling
) -> list[Trace]:
    """The task's trace, and then one for each follow-up."""
    prompt = task.prompt
    answer = task.kept or servers.call(lambda server: server.complete(prompt, sampling))
    trace = corpus.trace(prompt + answer, len(prompt), sampling)
    later = task.followed(trace, source) if task.follow_ups else None
    # An answer can take a few more tokens when it is read back as text.
    if later and len(later.prompt) + (sampling.max_tokens or 1) <= context:
        return [trace, *_converse(servers, source, corpus, context, later, sampling)]
    return [trace]
