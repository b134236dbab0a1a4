"""What a Ray worker does first: take its settings, check its GPU, and load the target."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from draftloop.config import Config
from draftloop.engine.config import EngineConfig
from draftloop.errors import UserError

if TYPE_CHECKING:
    from draftloop.models.target import Target

LoadTarget = Callable[[], tuple["Target", EngineConfig]]


def worker_config(config: Config, stage: str) -> Config:
    """The config for a stage's Ray worker. Call this in the worker, before it loads anything."""
    import ray

    config = config.for_worker(stage)
    # Ray counts a Mac's GPU too, which `auto` never picks.
    if ray.is_initialized() and ray.get_gpu_ids() and sys.platform != "darwin":
        require_gpu(config.engine.device, stage)
    return config


def require_gpu(device: str, stage: str) -> None:
    """Refuse a GPU that cannot be used, since the worker would fall back to the CPU silently."""
    if device not in ("auto", "cuda"):
        return
    import torch

    try:
        torch.cuda.init()  # `is_available` would not say why
    except (AssertionError, RuntimeError) as error:  # the first is from a CPU build of torch
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"stages.{stage}: the worker on {os.uname().nodename} was given a GPU, and cannot use "
            f"it: {cause}. It needs a CUDA build of torch, and NVIDIA's driver on LD_LIBRARY_PATH. "
            "To run on the CPU, set engine.device=cpu."
        ) from None


def target_loader(config: Config, stage: str) -> LoadTarget:
    """A function for a stage's workers to call: it gives the target and its engine settings."""

    def load() -> tuple["Target", EngineConfig]:
        from draftloop.models.source import Source
        from draftloop.models.target import Target

        engine = worker_config(config, stage).engine
        return Target(Source(config.need_target(), config.revision), engine), engine

    return load
