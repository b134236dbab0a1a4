"""What a distillation would take, from its prompts and a short timed run of each stage."""

import math
import time
from dataclasses import dataclass, replace

from draftloop.cluster.remote import delegate
from draftloop.config import Config
from draftloop.data.recorder import answer, reread
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.pipelines.corpus import read_tasks, token_bytes
from draftloop.registry.resolve import open_target
from draftloop.train.trainer import Trainer, first_taps, total_steps

_TIMED_TOKENS, _TIMED_STEPS = 8, 3


@dataclass(frozen=True)
class Estimate:
    """What a distillation takes if every answer is as long as it may be, and none is stored yet."""

    prompts: int
    tokens: int
    disk_gib: float
    answering_minutes: float
    training_minutes: float


@dataclass(frozen=True)
class Pace:
    """Seconds per token of prefill, of decoding and of training."""

    prompt_token: float
    answer_token: float
    training_token: float


def estimate(config: Config) -> Estimate:
    target, settings, stages = open_target(config)[0], config.distill, config.stages
    taps = first_taps(config.training, target)
    timed: list[list[int]] = []
    prompts = prefilled = written = 0
    for task in read_tasks(
        settings, config.reading, target, config.engine, config.storage.endpoint
    ):
        turns = 1 + len(task.follow_ups)
        prompts, prefilled = prompts + turns, prefilled + turns * len(task.prompt) + len(task.kept)
        written += 0 if task.kept else turns * settings.max_tokens
        if len(timed) < config.engine.max_requests:
            timed.append(task.prompt)
    pace = delegate(config, "evaluate", _time_stages, timed, taps)
    tokens, samples = prefilled + written, range(math.ceil(prompts * (1 - settings.held_out)))
    epochs = total_steps(samples, config.training) * config.training.batch_size / prompts
    streaming = pace.prompt_token / stages.taps.workers if config.streams_taps else 0.0
    answering = prefilled * pace.prompt_token + written * pace.answer_token
    training = epochs * tokens * max(streaming, pace.training_token / stages.train.workers)
    size = token_bytes(target, taps, config.streams_taps)
    minutes = answering / stages.generate.workers / 60, training / 60
    return Estimate(prompts, tokens, tokens * size / 2**30, *minutes)


def _time_stages(config: Config, prompts: list[list[int]], taps: tuple[int, ...]) -> Pace:
    target, longest = open_target(config)[0], config.distill.max_tokens
    engine, seconds = Engine(target, replace(config.engine, prefix_gib=0)), []
    engine.warm_up(None)
    for tokens in 1, min(longest, 1 + _TIMED_TOKENS):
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
        for _ in Trainer(target, samples, replace(config.training, steps=_TIMED_STEPS)).run()
    ]
    step = (ends[-1] - ends[0]) / (_TIMED_STEPS - 1)
    return Pace(prompt_token, answer_token, step / sum(len(x.text) for x in samples))
