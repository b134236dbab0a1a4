"""The training loop. A step depends on its number alone, so a resumed run repeats no work."""

import math
from collections.abc import Callable, Iterator, Sized
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from draftloop.config import TrainingConfig
from draftloop.data.samples import Samples
from draftloop.drafters.base import Drafter, Metrics, Narrowed, Sample
from draftloop.drafters.kinds import KINDS, kind_named
from draftloop.drafters.parts.losses import pooled
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.train.stepping import Stepper, crew, under

_WARMUP_STEPS = 5
_DECAY_SHARE = 0.7  # of the run, at its end


AUTO = "auto"


def drafter_kind(config: TrainingConfig) -> tuple[type[Drafter], Drafter.Config]:
    """Only `distill` holds an audition. Elsewhere `auto` stands for its first candidate."""
    name = config.candidates[0] if config.kind == AUTO else config.kind
    if (kind := kind_named(name)) is None or not kind.trainable:
        trainable = ", ".join(name for name, kind in KINDS.items() if kind.trainable)
        raise UserError(f"'{name}' is not a kind that trains. Use {trainable}, A+B or {AUTO}.")
    return kind, kind.Config.checked(config.options, "training.options.")


def first_taps(config: TrainingConfig, target: Target) -> tuple[int, ...]:
    """Those that a new drafter would read. Refuses a recipe that does not suit the target."""
    kind, options = drafter_kind(config)
    return kind.taps_for(target.shape, kind.settled(target, options))


def settled(config: TrainingConfig, name: str, target: Target) -> TrainingConfig:
    """For one kind, with nothing that a worker in another folder would read differently."""
    kind, options = drafter_kind(config := replace(config, kind=name))
    return replace(config, options=asdict(kind.settled(target, options)))


def _for_going_on(start: Drafter, config: TrainingConfig) -> Drafter.Config:
    """What the recipe states for a drafter that may be of another kind, and else its own loss."""
    own = asdict(start.config)
    stated = {key: value for key, value in config.options.items() if key in own}
    return start.Config.checked({key: own[key] for key in own.keys() & {"loss"}} | stated)


def total_steps(samples: Sized, config: TrainingConfig) -> int:
    return config.steps or config.epochs * math.ceil(len(samples) / config.batch_size)


class Diverged(UserError):
    pass


class Trainer:
    def __init__(
        self,
        target: Target,
        samples: Samples | Narrowed | list[Sample],
        config: TrainingConfig,
        start: Drafter | None = None,
        focus: float = 0.0,
        stepper: Callable[[Drafter, TrainingConfig], Stepper] = Stepper,
    ) -> None:
        """It trains a copy of `start`, or else a new drafter."""
        self.samples, self.config, self._focus = samples, config, focus
        self.step, self.steps = 0, total_steps(samples, config)
        kind, options = drafter_kind(config)
        torch.manual_seed(config.seed)
        if start is None:
            drafter = kind.untrained(target, options, samples)
        else:
            drafter = start.continued(_for_going_on(start, config), samples)
        self.drafter = drafter.to(target.device)
        self._stepper = stepper

    @cached_property
    def stepper(self) -> Stepper:
        """Made late, since ZeRO takes the weights apart, and `restore` needs them whole."""
        return self._stepper(self.drafter, self.config)

    def batches(self) -> Iterator[list[int]]:
        """This worker's part of each batch that is left. One too small to divide goes to all."""
        step, size, (rank, workers) = self.step, self.config.batch_size, crew()
        per_epoch = math.ceil(len(self.samples) / size)
        while step < self.steps:
            epoch, done = divmod(step, per_epoch)
            order = np.random.default_rng([self.config.seed, epoch]).permutation(len(self.samples))
            for start in range(done * size, len(order), size)[: self.steps - step]:
                batch, step = order[start : start + size].tolist(), step + 1
                yield batch if len(batch) < workers else batch[rank::workers]

    def run(self) -> Iterator[Metrics]:
        """Train, yielding after each step."""
        return map(self._train, self.batches())

    def _train(self, batch: list[int]) -> Metrics:
        torch.manual_seed(self.config.seed + self.step)  # for a kind that trains with noise
        loss, metrics = self.stepper.model([self.samples[index] for index in batch], self._focus)
        if not (mean := pooled(loss)).isfinite():
            raise Diverged(
                "Training diverged: the loss is not finite. Lower training.learning_rate."
            )
        left = (self.steps - self.step) / (self.steps * _DECAY_SHARE)
        rate = self.config.rate_for(self.drafter.target.shape.hidden) * self.drafter.pace
        rate *= min((self.step + 1) / _WARMUP_STEPS, 1, left)
        self.stepper.update(loss, rate)
        self.step += 1
        return {"loss": mean.item(), "learning_rate": rate, **metrics}

    def save(self, path: Path) -> None:
        """Every worker calls it, and writes only what is its to write."""
        sharded, state = self.stepper.sharded, self.stepper.state()
        if sharded:
            _write(state, _shard(path))
        with self.stepper.whole():
            if crew()[0] == 0:
                weights = {f"drafter/{name}": x for name, x in self.drafter.state_dict().items()}
                _write(
                    weights | {"step": torch.tensor(self.step)} | ({} if sharded else state), path
                )

    def restore(self, path: Path) -> None:
        tensors = _read(path)
        self.step = int(tensors["step"])
        self.drafter.load_state_dict(under("drafter/", tensors))
        self.stepper.restore(_read(_shard(path)) if self.stepper.sharded else tensors)


def _shard(path: Path) -> Path:
    return path.with_stem(f"{path.stem}-{crew()[0]}")


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: x.to("cpu", copy=True).contiguous() for name, x in tensors.items()}, path)


def _read(path: Path) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in load_file(path).items()}
