"""What to ask of Ray for an actor that holds a model.

Ray sizes an actor's thread pools from its CPUs, and threads that outnumber the cores spend their
time waiting for each other. So actors divide the machine between them.
"""

import math
import os
from dataclasses import dataclass

import ray
import torch
from ray._private.utils import get_num_cpus

from draftloop.engine.config import EngineConfig
from draftloop.errors import UserError


@dataclass(frozen=True)
class Resources:
    cpus: float
    gpus: float

    def divided(self, ways: int) -> "Resources":
        """An actor takes at most one GPU, and a fraction has to fit on a single one."""
        cpus = self.cpus // ways or _rounded_down(self.cpus / ways)
        return Resources(cpus, self.gpus and _rounded_down(1 / math.ceil(ways / self.gpus)))


def cores() -> int:
    """The cores that this process may use, within its affinity mask and container limit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return int(max(1, min(allowed, get_num_cpus(override_docker_cpu_warning=True))))


def share(engine: EngineConfig, ways: int = 1) -> Resources:
    """For each of `ways` actors."""
    cpus, gpus = float(cores()), float(torch.cuda.device_count())
    if ray.is_initialized():
        cpus = min(cpus, max(node["Resources"].get("CPU", 0) for node in ray.nodes()) or cpus)
        gpus = ray.cluster_resources().get("GPU", 0)
    part = Resources(cpus, gpus if engine.device in ("auto", "cuda") else 0).divided(ways)
    return Resources(min(part.cpus, engine.threads or math.inf), part.gpus)


def within(wanted: Resources, free: dict[str, float]) -> Resources:
    """Settle for the CPUs that are free: Ray would wait in silence for the rest, for ever."""
    cpus = min(wanted.cpus, math.floor(free.get("CPU", 0)))
    if cpus < 1 or free.get("GPU", 0) < wanted.gpus:
        raise UserError(
            f"This Ray cluster has no free {'CPU' if cpus < 1 else 'GPU'}. Leave it one, or "
            "run without RAY_ADDRESS for a private Ray."
        )
    return Resources(cpus, wanted.gpus)


def _rounded_down(fraction: float) -> float:
    return math.floor(100 * fraction) / 100
