"""A distillation's prompts, checked and cut into shards.

A shard's files are named by a hash of all that decides their content. That is how a run resumes,
and how a run with a higher `--limit` reuses the answers of an earlier one.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from draftloop.config import DistillConfig, ReadingConfig
from draftloop.data.prompts import read_as
from draftloop.data.samples import holds_samples
from draftloop.data.tasks import Task
from draftloop.data.traces import read_traces, split_key
from draftloop.engine.capacity import context_length
from draftloop.engine.config import EngineConfig
from draftloop.engine.options import Sampling
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.registry.versions import Route
from draftloop.storage.atomic import replacing

SHARD_PROMPTS = 64


@dataclass(frozen=True)
class Shard:
    size: int
    prompts: Path  # its tasks, as JSON
    traces: Path
    samples: Path | None  # None if they are streamed

    @property
    def ready(self) -> bool:
        return self.traces.exists() and (self.samples is None or holds_samples(self.samples))


@dataclass(frozen=True)
class Corpus:
    route: str
    shards: list[Shard]
    sampling: Sampling
    taps: tuple[int, ...]
    held_out_key: float  # prompts with a split key up to this are never trained on
    missing_bytes: int  # at most, for the samples that have yet to be written

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def digest(self) -> str:
        return digest([shard.traces.stem for shard in self.shards])


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def read_tasks(
    settings: DistillConfig,
    reading: ReadingConfig,
    target: Target,
    engine: EngineConfig,
    endpoint: str | None,
) -> Iterator[Task]:
    """The prompts to distill on, tokenised and checked."""
    context = context_length(target, engine)
    task_of = partial(Task.of, source=target.source, settings=settings, context=context)
    return read_as(task_of, settings.prompts, settings.limit, reading, endpoint=endpoint)


def token_bytes(target: Target, taps: tuple[int, ...], streamed: bool) -> int:
    """The disk space that one token of a training sample takes."""
    return 4 if streamed else 2 * (len(taps) + 1) * target.shape.hidden


def prepare(
    all_tasks: Iterator[Task],
    settings: DistillConfig,
    target: Target,
    route: Route,
    taps: tuple[int, ...],
    cache: Path | None,
    scratch: Path,
) -> Corpus:
    """Go through every prompt once, so that a bad record stops the run before the long work.

    Training samples go to the folder `cache`. Without one they are streamed.
    """
    source = target.source
    sampling = Sampling(max_tokens=settings.max_tokens, temperature=settings.temperature)
    shards, lowest, highest, missing_tokens = [], 1.0, 0.0, 0
    while tasks := list(islice(all_tasks, SHARD_PROMPTS)):
        keys, prompts = [split_key(task.prompt) for task in tasks], [task.stored for task in tasks]
        lowest, highest = min(lowest, *keys), max(highest, *keys)
        name = digest(source.fingerprint, settings.max_tokens, settings.temperature, prompts)
        shard = Shard(
            size=len(prompts),
            prompts=scratch / f"{name}.json",
            traces=route.store.root / "traces" / route.name / f"{name}.parquet",
            samples=cache / f"{digest(name, taps)}.safetensors" if cache else None,
        )
        if shard.traces.exists():
            read_traces(shard.traces)  # a damaged file is named now, not from inside Ray
        if not shard.ready:
            with replacing(shard.prompts) as file:
                file.write_text(json.dumps(prompts))
            missing_tokens += sum(
                (len(task.prompt) + settings.max_tokens) * (1 + len(task.follow_ups)) ** 2
                for task in tasks
            )
        shards.append(shard)

    held_out_key = max(settings.held_out, lowest)  # a small file still gives one to score on
    if highest <= held_out_key or (settings.keep_answers and lowest > settings.held_out):
        raise UserError(
            f"{settings.prompts}: too few different prompts to train on some and score on others. "
            "Give more, or change distill.held_out."
        )
    missing_bytes = missing_tokens * token_bytes(target, taps, streamed=cache is None)
    return Corpus(route.route, shards, sampling, taps, held_out_key, missing_bytes)
