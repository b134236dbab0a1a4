"""The training loop, and `train`, which runs it in this process or on Ray Train's workers.

A step depends on its number alone, so a resumed run repeats no work.
"""

import math
from collections.abc import Callable, Iterator, Sized
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from draftloop.config import TrainingConfig
from draftloop.data.activity import Courtesy
from draftloop.drafters.base import Drafter, Metrics, Narrowed, Sample
from draftloop.drafters.kinds import KINDS, kind_named
from draftloop.drafters.parts.losses import pooled
from draftloop.drafters.parts.vocabulary import FixedVocabulary, answer_counts
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.train.allocator import keep_freed_memory, return_freed_memory
from draftloop.train.prefetch import prefetched
from draftloop.train.readback import Readback
from draftloop.train.selection import Selection
from draftloop.train.stepping import Stepper, rank_and_size, under

if TYPE_CHECKING:
    from draftloop.data.samples import Samples
    from draftloop.train.ray_train import RayWorkers

_WARMUP_STEPS = 5
_DECAY_SHARE = 0.7  # of the run, at its end
AUTO = "auto"
DRAFTER = "drafter"  # the folder of a job's result

MakeStepper = Callable[[Drafter, TrainingConfig], Stepper]
OnStep = Callable[[int, Metrics], None]


def drafter_kind(config: TrainingConfig) -> tuple[type[Drafter], Drafter.Config]:
    """The recipe's kind and options. Only `distill` compares kinds: here `auto` is the first."""
    name = config.candidates[0] if config.kind == AUTO else config.kind
    if (kind := kind_named(name)) is None or not kind.trainable:
        trainable = ", ".join(name for name, kind in KINDS.items() if kind.trainable)
        raise UserError(f"'{name}' is not a kind that trains. Use {trainable}, A+B or {AUTO}.")
    return kind, kind.Config.checked(config.options, "training.options.")


def first_taps(config: TrainingConfig, target: Target) -> tuple[int, ...]:
    """The taps that a new drafter would take. Refuses a recipe that does not suit the target."""
    kind, options = drafter_kind(config)
    return kind.taps_for(target.shape, kind.settled(target, options))


def settled(config: TrainingConfig, name: str, target: Target) -> TrainingConfig:
    """The recipe for one kind, with no option that a worker elsewhere would resolve otherwise."""
    kind, options = drafter_kind(config := replace(config, kind=name))
    return replace(config, options=asdict(kind.settled(target, options)))


def _continued_options(start: Drafter, config: TrainingConfig) -> Drafter.Config:
    """The recipe's options that `start`'s kind has too. The loss defaults to that of `start`."""
    own = asdict(start.config)
    stated = {key: value for key, value in config.options.items() if key in own}
    kept = {key: own[key] for key in own.keys() & {"loss", "branch_weight"}}
    return start.Config.checked(kept | stated)


def total_steps(samples: Sized, config: TrainingConfig) -> int:
    """The most steps that a run takes."""
    return config.steps or config.epochs * _epoch_steps(samples, config)


def _epoch_steps(samples: Sized, config: TrainingConfig) -> int:
    return math.ceil((len(samples) - set_aside(samples, config)) / config.batch_size)


def set_aside(samples: Sized, config: TrainingConfig) -> int:
    """How many of the first samples are for validation, and not trained on."""
    return min(config.validation, len(samples) // 2)


class Diverged(UserError):
    pass


class Trainer:
    def __init__(
        self,
        target: Target,
        samples: "Samples | Narrowed | list[Sample]",
        config: TrainingConfig,
        start: Drafter | None = None,
        focus: float = 0.0,
        stepper: MakeStepper = Stepper,
        vocabulary: FixedVocabulary | None = None,
    ) -> None:
        """Prepare to train a copy of `start`, or else a new drafter."""
        self.samples, self.config, self._focus = samples, config, focus
        self.step, self.steps = 0, total_steps(samples, config)
        kind, options = drafter_kind(config)
        torch.manual_seed(config.seed)
        if start is None:
            drafter = kind.untrained(target, options, samples)
        else:
            drafter = start.continued(_continued_options(start, config), samples)
        if vocabulary and isinstance(drafter, TrainedDrafter) and drafter.head.extensible:
            counts = answer_counts(samples, target.shape.vocab)
            held = (start if isinstance(start, TrainedDrafter) else drafter).vocabulary
            drafter = drafter.with_vocabulary(vocabulary.choose(counts, held))
        self.drafter = drafter.to(target.device)
        self._stepper = stepper
        self._unreported: Callable[[], None] | None = None
        self._selection: Selection | None = None
        if config.average or config.validation:
            validation = [samples[at] for at in range(set_aside(samples, config))]
            self._selection = Selection(self.drafter, config.average * self.steps, validation)

    @cached_property
    def stepper(self) -> Stepper:
        """The stepper, made late: ZeRO takes the weights apart, and `restore` needs them whole."""
        return self._stepper(self.drafter, self.config)

    def batches(self) -> Iterator[list[int]]:
        """This worker's part of each batch that is left. One too small to divide goes to all."""
        step, size, (rank, workers) = self.step, self.config.batch_size, rank_and_size()
        first = set_aside(self.samples, self.config)
        while step < self.steps:
            epoch, done = divmod(step, _epoch_steps(self.samples, self.config))
            shuffler = np.random.default_rng([self.config.seed, epoch])
            order = first + shuffler.permutation(len(self.samples) - first)
            for start in range(done * size, len(order), size)[: self.steps - step]:
                batch, step = order[start : start + size].tolist(), step + 1
                yield batch if len(batch) < workers else batch[rank::workers]

    def run(self, on_step: OnStep = lambda step, metrics: None) -> Iterator[Metrics]:
        """Train, yielding each step's metrics once it is launched. Reading them waits for it.

        `on_step` is given them after the next step is launched, so the device never waits for it.
        """
        keep_freed_memory()
        if self._selection and self.config.validation and not self.step:
            self._selection.improved()  # the run will not end below its start
        with closing(prefetched(self.drafter, self.samples, self.batches())) as batches:
            for batch in batches:
                metrics = Readback(*self.train_on(batch))
                self._catch_up()
                self._unreported = partial(_report, on_step, self.step, metrics)
                if self._selection:
                    self._select(self._selection)
                yield metrics
                if self.step >= self.steps:
                    break
        return_freed_memory()
        self._catch_up()

    def _select(self, selection: Selection) -> None:
        """Average. End the run after an epoch with no gain, and end it with the best weights."""
        selection.update(self.step)
        due = self.config.validation and self.step % _epoch_steps(self.samples, self.config) == 0
        if due or self.step >= self.steps:
            self._catch_up()  # weights that diverged are reported, and not scored
            if not selection.improved():
                self.steps = self.step
        if self.step >= self.steps:
            selection.finish()

    def _catch_up(self) -> None:
        """Wait for the step that is not yet reported, check it, and report it."""
        report, self._unreported = self._unreported, None
        if report:
            report()

    def train_on(self, batch: Any) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Launch one step, with no host read. Returns its metrics: on the device, and known."""
        torch.manual_seed(self.config.seed + self.step)  # for a kind that trains with noise
        loss, metrics = self.stepper.model(batch, self._focus)
        left = (self.steps - self.step) / (self.steps * _DECAY_SHARE)
        rate = self.config.rate_for(self.drafter.target.shape.hidden) * self.drafter.pace
        rate *= min((self.step + 1) / _WARMUP_STEPS, 1, left)
        self.stepper.update(loss, rate)
        self.step += 1
        return {"loss": pooled(loss)} | metrics, {"learning_rate": rate}

    def save(self, path: Path) -> None:
        """Save the state. Every worker calls this, and writes only its own part."""
        self._catch_up()  # a run that diverged is not saved, and a resumed one misses no report
        sharded, state = self.stepper.sharded, self.stepper.state()
        if sharded:
            _write(state, _shard(path))
        with self.stepper.whole():
            if rank_and_size()[0] == 0:
                weights = {f"drafter/{name}": x for name, x in self.drafter.state_dict().items()}
                counts = {"step": torch.tensor(self.step), "steps": torch.tensor(self.steps)}
                _write(weights | counts | self._selected() | ({} if sharded else state), path)

    def restore(self, path: Path) -> None:
        tensors = _read(path)
        self.step, self.steps = int(tensors["step"]), int(tensors["steps"])
        for name, kept in self._selected().items():
            kept.copy_(tensors[name])
        self.drafter.load_state_dict(under("drafter/", tensors))
        self.stepper.restore(_read(_shard(path)) if self.stepper.sharded else tensors)

    def _selected(self) -> dict[str, Tensor]:
        state = self._selection.state() if self._selection else {}
        return {f"selection/{name}": x for name, x in state.items()}


def _report(on_step: OnStep, step: int, metrics: Metrics) -> None:
    if not math.isfinite(metrics["loss"]):
        raise Diverged("Training diverged: the loss is not finite. Lower training.learning_rate.")
    on_step(step, dict(metrics))


def _shard(path: Path) -> Path:
    return path.with_stem(f"{path.stem}-{rank_and_size()[0]}")


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: x.to("cpu", copy=True).contiguous() for name, x in tensors.items()}, path)


def _read(path: Path) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in load_file(path).items()}


@dataclass(frozen=True)
class Job:
    """What to train. It holds no weights and no text, so it is cheap to send to a worker."""

    samples: "Samples | Narrowed"
    recipe: TrainingConfig
    folder: Path  # for everything that training writes
    start: Path | None = None  # the checkpoint to continue, or None for a new drafter
    focus: float = 0.0
    courtesy: Courtesy | None = None  # given way to after each step
    vocabulary: FixedVocabulary | None = None  # None: as large as the samples need

    def trainer(self, target: Target, stepper: MakeStepper = Stepper) -> Trainer:
        start = load_drafter(self.start, target) if self.start else None
        return Trainer(
            target, self.samples, self.recipe, start, self.focus, stepper, self.vocabulary
        )


def train(target: Target, job: Job, on_step: OnStep, workers: "RayWorkers | None" = None) -> Path:
    """Train on `workers`, or else in this process. Returns the drafter's checkpoint."""
    if workers:
        return workers.fit(job, on_step)
    trainer = job.trainer(target)
    for _ in trainer.run(on_step):
        if job.courtesy:
            job.courtesy.give_way()
    save_drafter(trainer.drafter, job.folder / DRAFTER)
    return job.folder / DRAFTER
