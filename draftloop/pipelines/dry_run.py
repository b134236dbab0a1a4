"""`--dry-run`: what a distillation would take, from a short timed run of each stage."""

import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from draftloop.backends.pool import Pool, concurrently
from draftloop.backends.upstream import NoDrafter, NoPlugin
from draftloop.cluster.remote import delegate
from draftloop.config import Config, TrainingConfig
from draftloop.data.hidden_states import hidden_states
from draftloop.data.recorder import answer
from draftloop.data.traces import split_key
from draftloop.engine.capacity import batch_limits, device_bytes
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.models.target import Target
from draftloop.pipelines.corpus import read_tasks, token_bytes
from draftloop.pipelines.progress import counted, progress
from draftloop.pipelines.runtime import ServerRuntime
from draftloop.pipelines.suppliers import Suppliers
from draftloop.pipelines.upstream_answers import AT_ONCE
from draftloop.registry.resolve import open_target
from draftloop.registry.versions import Route
from draftloop.train.trainer import Trainer, first_taps, total_steps

_TIMED_TOKENS, _TIMED_STEPS = 8, 3


@dataclass(frozen=True)
class Cost:
    """What a distillation takes if every answer is as long as it may be, and none is stored yet."""

    prompts: int
    tokens: int
    disk_gib: float
    answering_minutes: float
    training_minutes: float


@dataclass(frozen=True)
class Pace:
    """Seconds per token of prefill, of decoding, of hidden states alone, and of training."""

    prompt_token: float
    answer_token: float
    states_token: float
    training_token: float


def distillation_cost(config: Config) -> Cost:
    (target, route), settings, stages = open_target(config), config.distill, config.stages
    with closing(Suppliers(config, target)) as suppliers:
        config = replace(config, training=_recipe(config, target, route, suppliers))
        taps = first_taps(config.training, target)
        suppliers.check_extractor(taps)
        suppliers.check_answers()
        suppliers.check_prefill(taps)
    ours = batch_limits(config.engine, device_bytes(target.device)).max_requests
    at_once = AT_ONCE * len(config.backend.upstreams) or ours
    timed: list[list[int]] = []
    prompts = extras = prefilled = written = 0
    tasks = read_tasks(
        settings,
        config.reading,
        target.source,
        suppliers.context,
        config.storage.endpoint,
        suppliers.processor,
    )
    with progress("Reading prompts") as update:
        for task in counted(tasks, update):
            turns = 1 + len(task.follow_ups)
            prompts += turns
            prefilled += turns * len(task.prompt) + len(task.kept)
            written += 0 if task.kept else turns * settings.max_tokens
            if split_key(task.prompt) > settings.held_out:
                extras += settings.extra_answers
                prefilled += settings.extra_answers * len(task.prompt)
                written += settings.extra_answers * settings.max_tokens
            if len(timed) < at_once:
                timed.append(task.prompt)
    pace = delegate(config, "evaluate", _time_stages, timed, taps)
    tokens = prefilled + written
    samples = range(math.ceil(prompts * (1 - settings.held_out)) + extras)
    epochs = total_steps(samples, config.training) * config.training.batch_size / (prompts + extras)
    states = pace.states_token / stages.taps.workers
    streaming = states if config.streams_taps else 0.0
    answering = prefilled * pace.prompt_token + written * pace.answer_token
    training = epochs * tokens * max(streaming, pace.training_token / stages.train.workers)
    if suppliers.apart and not config.streams_taps:
        training += tokens * states
    size = token_bytes(target, taps, config.streams_taps)
    minutes = answering / stages.generate.workers / 60, training / 60
    return Cost(prompts, tokens, tokens * size / 2**30, *minutes)


def _recipe(config: Config, target: Target, route: Route, suppliers: Suppliers) -> TrainingConfig:
    """The recipe for the first server's drafter, if it has one. A dry run records nothing."""
    if suppliers.servers:
        with suppress(NoPlugin, NoDrafter):
            slot = suppliers.servers.clients[0].drafter()
            return ServerRuntime(route, target, slot).recipe(config.training)
    return config.training


def _time_stages(config: Config, prompts: list[list[int]], taps: tuple[int, ...]) -> Pace:
    target, longest = open_target(config)[0], config.distill.max_tokens
    time_answers = _time_servers if config.backend.upstreams else _time_engine
    with progress("Timing the answers"):
        answering = time_answers(config, target, prompts)

    filler = [token % target.shape.vocab for token in range(longest)]
    batch = prompts[: config.training.batch_size]
    with (
        progress("Timing the hidden states"),
        closing(hidden_states(target, config.engine, config.backend.extractor, taps)) as states,
    ):
        start = time.perf_counter()
        samples = list(states.samples((prompt + filler, len(prompt)) for prompt in batch))
        seconds = time.perf_counter() - start
    with progress("Timing the training"):
        trainer = Trainer(target, samples, replace(config.training, steps=_TIMED_STEPS))
        # Reading a step's metrics waits for the device.
        ends = [time.perf_counter() for _ in map(dict, trainer.run())]
    step = (ends[-1] - ends[0]) / (_TIMED_STEPS - 1)
    tokens = sum(len(x.text) for x in samples)
    return Pace(*answering, seconds / tokens, step / tokens)


def _time_engine(config: Config, target: Target, prompts: list[list[int]]) -> tuple[float, float]:
    engine = Engine(target, replace(config.engine, prefix_gib=0))
    engine.warm_up(None)
    return _time_answers(lambda how: list(answer(engine, prompts, how, ())), prompts, config)


def _time_servers(config: Config, target: Target, prompts: list[list[int]]) -> tuple[float, float]:
    with Pool(config.backend.upstreams, target.source.name) as servers:

        def answer_all(sampling: Sampling) -> None:
            def complete(prompt: list[int]) -> list[int]:
                return servers.call(lambda server: server.complete(prompt, sampling))

            list(concurrently(complete, prompts, len(prompts)))

        return _time_answers(answer_all, prompts, config)


def _time_answers(
    answer_all: Callable[[Sampling], object], prompts: list[list[int]], config: Config
) -> tuple[float, float]:
    """Seconds per token of the prompts, and per token of their answers."""
    seconds = []
    for tokens in 1, min(config.distill.max_tokens, 1 + _TIMED_TOKENS):
        start = time.perf_counter()
        answer_all(Sampling(max_tokens=tokens, ignore_eos=True))
        seconds.append(time.perf_counter() - start)
    prompt_token = seconds[0] / sum(map(len, prompts))
    # A server's prefix cache holds the prompts the second time, so that is all decoding.
    decoding = seconds[1] - (0 if config.backend.upstreams else seconds[0])
    return prompt_token, max(prompt_token, decoding / (tokens - 1) / len(prompts))
