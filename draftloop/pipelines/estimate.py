"""What a distillation would take, from its prompts and a short trial of each stage."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial

from draftloop.cluster.remote import delegate
from draftloop.config import Config
from draftloop.data.prompts import read_as
from draftloop.data.recorder import answer, reread
from draftloop.data.tasks import Task
from draftloop.engine.capacity import context_length
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.registry.resolve import open_target
from draftloop.train.trainer import Trainer, first_taps, total_steps

_TRIAL_TOKENS, _TRIAL_STEPS = 8, 3


@dataclass(frozen=True)
class Estimate:
    """If every answer is as long as it may be, and none is stored yet."""

    prompts: int
    tokens: int
    disk_gib: float
    answering_minutes: float
    training_minutes: float


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    prompt_token: float
    answer_token: float
    training_token: float


def estimate(config: Config) -> Estimate:
    target, settings, stages = open_target(config)[0], config.distill, config.stages
    taps, context = first_taps(config.training, target), context_length(target, config.engine)
    task_of = partial(Task.of, source=target.source, settings=settings, context=context)
    reading = settings.prompts, settings.limit, config.reading
    sample: list[list[int]] = []
    prompts = read = written = 0
    for task in read_as(task_of, *reading, endpoint=config.storage.endpoint):
        turns = 1 + len(task.follow_ups)
        prompts, read = prompts + turns, read + turns * len(task.prompt) + len(task.kept)
        written += 0 if task.kept else turns * settings.max_tokens
        if len(sample) < config.engine.max_requests:
            sample.append(task.prompt)
    pace = delegate(config, "evaluate", _trial, sample, taps)
    tokens, samples = read + written, range(math.ceil(prompts * (1 - settings.held_out)))
    epochs = total_steps(samples, config.training) * config.training.batch_size / prompts
    teaching = pace.prompt_token / stages.taps.workers if config.streams_taps else 0.0
    answering = read * pace.prompt_token + written * pace.answer_token
    training = epochs * tokens * max(teaching, pace.training_token / stages.train.workers)
    size = 4 if config.streams_taps else 2 * (len(taps) + 1) * target.shape.hidden
    minutes = answering / stages.generate.workers / 60, training / 60
    return Estimate(prompts, tokens, tokens * size / 2**30, *minutes)


def _trial(config: Config, prompts: list[list[int]], taps: tuple[int, ...]) -> Pace:
    target, longest = open_target(config)[0], config.distill.max_tokens
    engine, seconds = Engine(target, replace(config.engine, prefix_gib=0)), []
    engine.warm_up(None)
    for tokens in 1, min(longest, 1 + _TRIAL_TOKENS):
        start = time.perf_counter()
        list(answer(engine, prompts, Sampling(max_tokens=tokens, ignore_eos=True), taps))
        seconds.append(time.perf_counter() - start)
    prompt_token = seconds[0] / sum(map(len, prompts))
    answer_token = max(prompt_token, (seconds[1] - seconds[0]) / (tokens - 1) / len(prompts))

    filler = [token % target.shape.vocab for token in range(longest)]
    batch = prompts[: config.training.batch_size]
    samples = [reread(engine, prompt + filler, len(prompt), taps) for prompt in batch]
    ends = [
        time.perf_counter()
        for _ in Trainer(target, samples, replace(config.training, steps=_TRIAL_STEPS)).run()
    ]
    step = (ends[-1] - ends[0]) / (_TRIAL_STEPS - 1)
    return Pace(prompt_token, answer_token, step / sum(len(x.text) for x in samples))
