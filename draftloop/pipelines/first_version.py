"""A version for servers that have no drafter yet, which they can then be started with."""

import shlex
from dataclasses import replace
from typing import Literal

from draftloop.backends.slot import METHODS, PLUGIN_FORMAT, DrafterSlot
from draftloop.config import Config
from draftloop.drafters.base import Drafter
from draftloop.models.target import Target
from draftloop.pipelines.runtime import Runtime, ServerRuntime, runtime_of
from draftloop.pipelines.starter import recipe_copies, starter_slot
from draftloop.registry.resolve import usable_version
from draftloop.registry.versions import Route
from draftloop.rollout.fleet import record_upstreams
from draftloop.train.trainer import AUTO


class PlannedRuntime(ServerRuntime):
    """Servers that will be started with this version. Until then, any shape would suit them."""

    def usable(self, version: int, route: Route) -> Drafter | None:
        drafter = usable_version(version, self.target, route)
        return drafter if drafter and drafter.kind in METHODS else None


def distilling_for(
    config: Config, route: Route, target: Target, engine: Literal["vllm", "sglang"]
) -> Runtime:
    """What will run a distilled version: the route's servers, servers to come, or our engine."""
    record_upstreams(config, route)
    runtime = runtime_of(route, target)
    for_servers = not config.backend.native or target.source.refusal
    if for_servers and not isinstance(runtime, ServerRuntime):
        recipe = config.training
        recipe = replace(recipe, kind=METHODS[0]) if recipe.kind == AUTO else recipe
        copies = config.backend.kind == engine == "vllm" and recipe_copies(recipe)
        slot = starter_slot(recipe, target, PLUGIN_FORMAT if copies else engine)
        return PlannedRuntime(route, target, slot)
    runtime.check()
    return runtime


def planned_slot(runtime: Runtime) -> DrafterSlot | None:
    """What `runtime_for` needs in another process, since no route records a plan."""
    return runtime.slot if isinstance(runtime, PlannedRuntime) else None


def runtime_for(route: Route, target: Target, planned: DrafterSlot | None) -> Runtime:
    return PlannedRuntime(route, target, planned) if planned else runtime_of(route, target)


def next_step(runtime: Runtime, version: int) -> str | None:
    """What makes servers draft with a new champion. Our own replicas need nothing."""
    route = runtime.route
    flags = shlex.join(["--target", route.target, "--route", route.route])
    if isinstance(runtime, PlannedRuntime):
        return (
            f"To draft with it, run `draftloop export {version} DIR --format {runtime.slot.format} "
            f"{flags}`, and restart your servers with the command that it prints. Later versions "
            "are swapped in with no restart, which in vLLM takes draftloop's plugin."
        )
    if isinstance(runtime, ServerRuntime):
        return f"To swap it in, run `draftloop promote {version} {flags} --upstream URL`."
    return None
