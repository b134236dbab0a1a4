"""A last epoch of distillation, in which a drafter also learns from its own rejected drafts.

DistillSpec (Zhou et al., 2024) trains on whole answers that the drafter wrote. Ours keeps the
target's answers, and adds the trees that the drafter would have proposed along them.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from draftloop.config import Config
from draftloop.data.branches import why_unverifiable, with_own_drafts
from draftloop.data.samples import Samples, holds_samples, write_samples
from draftloop.drafters.base import Narrowed
from draftloop.drafters.tree import Budget
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.pipelines.progress import progress
from draftloop.registry.checkpoint import load_drafter
from draftloop.train.trainer import AUTO, Job, drafter_kind, set_aside

_BUDGET = Budget(5)
_PER_FILE = 64


def check(config: Config, target: Target) -> None:
    """Refuse `distill.own_drafts` where it cannot be honoured."""
    if not config.distill.own_drafts:
        return
    recipe, options = config.training, drafter_kind(config.training)[1]
    obstacles = {
        "only an eagle3 with a branch_weight trains on them": (
            recipe.kind == AUTO or not getattr(options, "branch_weight", 0)
        ),
        "they are stored with the samples, and these are streamed": config.streams_taps,
        "this process verifies them, and the work is meant for a cluster": config.delegates,
        "DeepSpeed needs the same operations on every worker": recipe.deepspeed,
    }
    if reason := next(filter(obstacles.get, obstacles), None) or why_unverifiable(target):
        raise UserError(f"distill.own_drafts: {reason}. Leave it at 0.")


def last_epoch(target: Target, job: Job, trained: Path, count: int) -> Job:
    """The job that goes on from `trained`, with its drafts along `count` training samples."""
    assert isinstance(job.samples, Narrowed)
    folder, stored = job.folder.with_name(f"own-drafts-{count}"), job.samples.samples
    rest = stored.part(slice(aside := set_aside(stored, job.recipe), None))
    with progress("Verifying its own drafts", min(count, len(rest))) as update:
        rest = drafted(target, trained, rest, count, folder.with_suffix(".samples"), update)
    samples = Samples(stored.places[:aside] + rest.places)
    recipe = replace(job.recipe, epochs=1, steps=None, seed=job.recipe.seed + 1)
    return replace(job, samples=samples, recipe=recipe, folder=folder, start=trained)


def drafted(
    target: Target,
    checkpoint: Path,
    samples: Samples,
    count: int,
    folder: Path,
    update: Callable[[int], None] = lambda done: None,
) -> Samples:
    """The samples, of which the first `count` are copies in `folder` that have branches."""
    drafter, places = load_drafter(checkpoint, target), list(samples.places)
    drafter.pack(target.kernels)
    for start in range(0, count := min(count, len(samples)), _PER_FILE):
        part = samples.part(rows := slice(start, min(count, start + _PER_FILE)))
        if not holds_samples(file := folder / f"{start}.safetensors"):  # a stopped run's
            write_samples(file, list(with_own_drafts(drafter, part, _BUDGET)))
        places[rows] = [(file, row) for row in range(len(part))]
        update(rows.stop)
    return Samples(places)
