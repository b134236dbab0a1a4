"""`train`: the one way to a trained drafter, in this process or on Ray Train's workers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from draftloop.config import TrainingConfig
from draftloop.data.activity import Courtesy
from draftloop.data.samples import Samples
from draftloop.drafters.base import Metrics, Narrowed
from draftloop.models.target import Target
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.train.stepping import Stepper
from draftloop.train.trainer import MakeStepper, Trainer

if TYPE_CHECKING:
    from draftloop.train.ray_train import RayWorkers

OnStep = Callable[[int, Metrics], None]
DRAFTER = "drafter"  # the folder of the result


@dataclass(frozen=True)
class Job:
    """What to train. It holds no weights and no text, so it is cheap to send to a worker."""

    samples: Samples | Narrowed
    recipe: TrainingConfig
    folder: Path  # for everything that training writes
    start: Path | None = None  # the checkpoint to continue, or None for a new drafter
    focus: float = 0.0
    courtesy: Courtesy | None = None  # given way to after each step

    def trainer(self, target: Target, stepper: MakeStepper = Stepper) -> Trainer:
        start = load_drafter(self.start, target) if self.start else None
        return Trainer(target, self.samples, self.recipe, start, self.focus, stepper)


def train(target: Target, job: Job, on_step: OnStep, workers: "RayWorkers | None" = None) -> Path:
    """Train on `workers`, or else in this process. Returns the drafter's checkpoint."""
    if workers:
        return workers.fit(job, on_step)
    trainer = job.trainer(target)
    for metrics in trainer.run():
        on_step(trainer.step, metrics)
        if job.courtesy:
            job.courtesy.give_way()
    save_drafter(trainer.drafter, job.folder / DRAFTER)
    return job.folder / DRAFTER
