"""Work on Ray workers: what each does as it starts, and calls that run on a suitable node."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from draftloop import storage
from draftloop.cluster.logs import log
from draftloop.config import Config, default_home, target_name
from draftloop.engine.config import EngineConfig
from draftloop.errors import UserError

if TYPE_CHECKING:
    from draftloop.models.target import Target

LoadTarget = Callable[[], tuple["Target", EngineConfig]]
T = TypeVar("T")
_TRIES = 3


def worker_config(config: Config, stage: str) -> Config:
    """The config for a stage's Ray worker. Call this in the worker, before it loads anything."""
    import ray

    if getattr(config.stages, stage).gpus == 0:  # Ray does not hide them from such a worker
        config = replace(config, engine=replace(config.engine, device="cpu"))
    if config.storage.uri:  # with a bucket, each node has its own home
        config = replace(config, home=default_home())
    # Ray counts a Mac's GPU too, which `auto` never picks.
    if ray.is_initialized() and ray.get_gpu_ids() and sys.platform != "darwin":
        _require_gpu(config.engine.device, stage)
    return config


def _require_gpu(device: str, stage: str) -> None:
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
    return partial(_load, config, stage)


def _load(config: Config, stage: str) -> tuple["Target", EngineConfig]:
    from draftloop.models.source import Source
    from draftloop.models.target import Target

    engine = worker_config(config, stage).engine
    return Target(Source(config.need_target(), config.revision), engine), engine


def delegate(config: Config, stage: str, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function(config, *arguments)`, on the cluster if any, and again if its node is lost."""
    if not config.delegates:
        if getattr(config.stages, stage).gpus:  # as in a pod of its own
            _require_gpu(config.engine.device, stage)
        return function(config, *arguments)
    import ray

    from draftloop.cluster import connection, placement
    from draftloop.cluster.resources import needs_of

    storage.check(config.storage)
    config = _with_absolute_folders(config)
    with connection.connect(config.cluster, config.home, stage, config.streams_taps):
        [need] = needs = needs_of(config.stages, config.engine, [stage], private=False)
        placement.check_nodes(config.cluster, config.locations, config.model_folders)
        placement.check_room(config.cluster, needs)
        actors: Any = ray.remote(**need.each.options)(Delegate)
        for _ in range(_TRIES):
            actor = actors.remote()
            try:
                placement.await_actors(config.cluster, need, [actor])
                return ray.get(actor.call.remote(function, config, stage, *arguments))
            except ray.exceptions.RayActorError:
                log.warning("The worker of stages.%s was lost.", stage)
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, UserError):
                    raise error.cause from None
                raise
            finally:
                ray.kill(actor)
    raise UserError(f"The worker of {need} was lost {_TRIES} times. It may lack memory.")


class Delegate:
    """Runs one call. It is an actor and not a task, since Ray tells when an actor is placed."""

    def call(self, function: Callable[..., T], config: Config, stage: str, *arguments: Any) -> T:
        return function(worker_config(config, stage), *arguments)


def _with_absolute_folders(config: Config) -> Config:
    """Make folder names absolute, since Ray workers run in other folders."""
    bench = replace(config.bench, drafters=list(map(target_name, config.bench.drafters)))
    target = config.target and target_name(config.target)
    return replace(config, target=target, drafter=target_name(config.drafter), bench=bench)
