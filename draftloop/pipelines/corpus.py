"""A distillation's prompts, checked and cut into shards.

A shard's files are named by a hash of all that decides their content. That is how a run resumes,
and how a run with a higher `--limit` reuses the answers of an earlier one.
"""

import hashlib
import json
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from draftloop import storage
from draftloop.config import Config
from draftloop.data.prompts import read_as
from draftloop.data.samples import holds_samples
from draftloop.data.tasks import Task
from draftloop.data.traces import read_traces, split_key
from draftloop.engine.capacity import context_length
from draftloop.engine.options import Sampling
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.storage.home import replacing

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


def prepare(
    config: Config, target: Target, model: str, taps: tuple[int, ...], scratch: Path
) -> Corpus:
    """Read every prompt once, so that a bad record stops the run before the long work."""
    settings, source = config.distill, target.source
    sampling = Sampling(max_tokens=settings.max_tokens, temperature=settings.temperature)
    context = context_length(target, config.engine)
    task_of = partial(Task.of, source=source, settings=settings, context=context)
    all_tasks = read_as(
        task_of, settings.prompts, settings.limit, config.reading, endpoint=config.storage.endpoint
    )
    shards, lowest, highest, missing_tokens = [], 1.0, 0.0, 0
    while tasks := list(islice(all_tasks, SHARD_PROMPTS)):
        keys, prompts = [split_key(task.prompt) for task in tasks], [task.stored for task in tasks]
        lowest, highest = min(lowest, *keys), max(highest, *keys)
        name = digest(source.fingerprint, settings.max_tokens, settings.temperature, prompts)
        samples = config.home / "lessons" / model / f"{digest(name, taps)}.safetensors"
        shard = Shard(
            size=len(prompts),
            prompts=scratch / f"{name}.json",
            traces=storage.root(config.locations) / "traces" / model / f"{name}.parquet",
            samples=None if config.streams_taps else samples,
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
    token_bytes = 4 if config.streams_taps else 2 * (len(taps) + 1) * target.shape.hidden
    return Corpus(shards, sampling, taps, held_out_key, missing_tokens * token_bytes)
