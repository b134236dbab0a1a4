"""`--drafter auto`: train each candidate briefly, and see which would be fastest here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import ray
from ray.exceptions import RayError

from draftloop.cluster.logs import log
from draftloop.cluster.placement import Watch
from draftloop.cluster.remote import LoadTarget
from draftloop.config import TrainingConfig
from draftloop.drafters.base import Narrowed
from draftloop.engine.replay import tokens_per_step
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.pipelines.evaluation import Scorer
from draftloop.pipelines.progress import progress
from draftloop.registry.checkpoint import load_drafter
from draftloop.storage.scratch import scratch_folder
from draftloop.train.ray_train import RayWorkers
from draftloop.train.trainer import AUTO, Job, first_taps, settled, train

_ANSWERS = 16


@dataclass(frozen=True)
class KindScore:
    """How one kind did after a short training."""

    kind: str
    tokens_per_step: float
    drafting_seconds: float  # per step
    pass_seconds: float  # of the target, with the draft tokens' rows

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


def rank_kinds(
    recipe: TrainingConfig,
    target: Target,
    samples: Sequence[Any],
    held: tuple[int, ...],
    workers: RayWorkers,
) -> list[KindScore]:
    """Score each candidate kind in a Ray task, and return the fastest first.

    `samples` are those for training and those held out, and have the `held` taps.
    """
    need, kinds, running = workers.needs[0], candidates(recipe, target), []
    remote: Any = ray.remote(**need.each.options, max_retries=2)(score_kind)
    for kind, taps in kinds.items():
        brief = replace(settled(recipe, kind, target), steps=recipe.audition_steps)
        views = (Narrowed(own, taps, held) for own in samples)
        running.append(remote.remote(workers.load, brief, *views))
    scores, watch = [], Watch(workers.cluster, [replace(need, workers=1)])
    with progress("Trying each kind", len(running)) as update:
        for done, (kind, task) in enumerate(zip(kinds, running, strict=True), 1):
            while not ray.wait([task], timeout=1)[0]:
                watch.check()
            watch.progressed()
            try:
                scores.append(ray.get(task))
            except RayError as error:  # it diverged, say, or ran out of memory
                log.warning("%s is left out: %s", kind, getattr(error, "cause", error))
            update(done)
    if not scores:
        raise UserError("No candidate could be trained. The warnings above say why.")
    # It is the same pass for all, so a slow spell of the machine must not count against one.
    quickest = min(score.pass_seconds for score in scores)
    scores = [replace(score, pass_seconds=quickest) for score in scores]
    return sorted(scores, key=lambda score: -score.tokens_per_second)


def score_kind(
    load: LoadTarget, recipe: TrainingConfig, training: Narrowed, held_out: Narrowed
) -> KindScore:
    target, engine = load()
    with scratch_folder() as folder:
        checkpoint = train(target, Job(training, recipe, folder), lambda step, metrics: None)
        drafter = load_drafter(checkpoint, target)
    drafter.pack(target.kernels)
    scorer, samples = Scorer(target, engine), list(islice(held_out, _ANSWERS))
    answers = scorer.replay(drafter, samples)
    [drafting], forward = scorer.seconds([drafter], [samples])
    return KindScore(drafter.kind, tokens_per_step(answers), drafting, forward)
