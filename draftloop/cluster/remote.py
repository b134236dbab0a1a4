"""Run work that needs one process, such as a retrain, on a node of the cluster that suits it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from draftloop import storage
from draftloop.cluster.logs import log
from draftloop.cluster.worker import require_gpu, worker_config
from draftloop.config import Config, target_name
from draftloop.errors import UserError

T = TypeVar("T")
_TRIES = 3


def delegate(config: Config, stage: str, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function(config, *arguments)`, on the cluster if any, and again if its node is lost."""
    if not config.delegates:
        if getattr(config.stages, stage).gpus:  # as in a pod of its own
            require_gpu(config.engine.device, stage)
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
