"""`--drafter auto`: train each candidate briefly, and see which would be fastest here."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import ray
from ray.exceptions import RayError

from draftloop.cluster.gpus import worker_config
from draftloop.cluster.logs import log
from draftloop.cluster.placement import Watch
from draftloop.cluster.resources import Need
from draftloop.config import Config, TrainingConfig
from draftloop.drafters.base import Narrowed
from draftloop.engine.replay import replay, tokens_per_step
from draftloop.engine.timing import pass_seconds
from draftloop.errors import UserError
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.pipelines.evaluation import scoring_budget
from draftloop.pipelines.progress import progress
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.storage.scratch import scratch_folder
from draftloop.train.trainer import AUTO, Trainer, first_taps, settled

_ANSWERS = 16


@dataclass(frozen=True)
class Trial:
    kind: str
    tokens_per_step: float
    drafting_seconds: float  # per step
    pass_seconds: float  # of the target, with the drafts' rows

    @property
    def tokens_per_second(self) -> float:
        return self.tokens_per_step / (self.pass_seconds + self.drafting_seconds)


def candidates(recipe: TrainingConfig, target: Target) -> dict[str, tuple[int, ...]]:
    """The kinds in question, with their taps. Under `auto`, those that do not suit are left out."""
    if recipe.kind != AUTO:
        return {recipe.kind: first_taps(recipe, target)}
    suited, refusals = {}, []
    for kind in recipe.candidates:
        try:
            suited[kind] = first_taps(replace(recipe, kind=kind), target)
        except UserError as refusal:
            refusals.append(f"{kind} is left out: {refusal}")
    if not suited:
        raise UserError(" ".join(refusals))
    for reason in refusals:
        log.warning("%s", reason)
    return suited


def audition(
    config: Config,
    target: Target,
    kinds: dict[str, tuple[int, ...]],
    samples: Sequence[Any],
    held: tuple[int, ...],
    need: Need,
) -> list[Trial]:
    """The fastest first. `samples` are for training and held out, and have the `held` taps."""
    as_task = ray.remote(**need.each.options, max_retries=2)
    remote: Any = as_task(try_out)
    running = []
    for kind, taps in kinds.items():
        recipe = replace(
            settled(config.training, kind, target), steps=config.training.audition_steps
        )
        views = (Narrowed(own, taps, held) for own in samples)
        running.append(remote.remote(replace(config, training=recipe), *views))
    trials, watch = [], Watch(config.cluster, [replace(need, workers=1)])
    with progress("Trying each kind", len(running)) as update:
        for done, (kind, task) in enumerate(zip(kinds, running, strict=True), 1):
            while not ray.wait([task], timeout=1)[0]:
                watch.check()
            watch.progressed()
            try:
                trials.append(ray.get(task))
            except RayError as error:  # it diverged, say, or ran out of memory
                log.warning("%s is left out: %s", kind, getattr(error, "cause", error))
            update(done)
    if not trials:
        raise UserError("No candidate could be trained. The warnings above say why.")
    # It is the same pass for all, so a slow spell of the machine must not count against one.
    quickest = min(trial.pass_seconds for trial in trials)
    trials = [replace(trial, pass_seconds=quickest) for trial in trials]
    return sorted(trials, key=lambda trial: -trial.tokens_per_second)


def try_out(config: Config, training: Narrowed, held_out: Narrowed) -> Trial:
    engine = worker_config(config, "train").engine
    target = Target(Source(config.need_target(), config.revision), engine)
    trainer = Trainer(target, training, config.training)
    list(trainer.run())
    with scratch_folder() as folder:
        save_drafter(trainer.drafter, folder)
        drafter = load_drafter(folder, target)
    drafter.pack(target.kernels)
    budget, samples = scoring_budget(target, config.engine), list(islice(held_out, _ANSWERS))
    replay(drafter, samples[0], budget)  # to warm up
    start = time.perf_counter()
    answers = [replay(drafter, sample, budget) for sample in samples]
    drafting = (time.perf_counter() - start) / sum(len(answer.accepted) for answer in answers)
    [seconds] = pass_seconds(target, [budget.nodes + 1], samples[0].prompt_length).values()
    return Trial(drafter.kind, tokens_per_step(answers), drafting, seconds)
