"""What to ask of Ray for an actor that holds a model.

Ray sizes an actor's thread pools from its CPUs, and threads that outnumber the cores spend their
time waiting for each other. So actors divide the machine between them.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray._private.utils import get_num_cpus

from draftloop.config import StageResources, StagesConfig
from draftloop.engine.config import EngineConfig


@dataclass(frozen=True)
class Resources:
    cpus: float
    gpus: float

    def divided(self, ways: int) -> "Resources":
        """One of `ways` equal shares. It has at most one GPU, or a fraction of a single one."""
        cpus = self.cpus // ways or _rounded_down(self.cpus / ways)
        return Resources(cpus, self.gpus and _rounded_down(1 / math.ceil(ways / self.gpus)))

    def unless(self, stated: StageResources) -> "Resources":
        return Resources(
            stated.cpus or self.cpus, self.gpus if stated.gpus is None else stated.gpus
        )

    @property
    def options(self) -> dict[str, Any]:
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})


@dataclass(frozen=True)
class Need:
    """How many Ray workers a stage runs, and the resources of each."""

    stage: str
    workers: int
    each: Resources

    def __str__(self) -> str:
        each = f"cpus: {self.each.cpus:g}, gpus: {self.each.gpus:g}"
        return f"stages.{self.stage} (workers: {self.workers}, {each})"


def needs_of(
    requested: StagesConfig, engine: EngineConfig, stages: Sequence[str], private: bool
) -> list[Need]:
    """The needs of stages that run at the same time. What one leaves unstated is an equal share.

    On a cluster that others use, that is a share of the CPUs that are free.
    """
    stated = [getattr(requested, stage) for stage in stages]
    counts = [getattr(own, "workers", 1) for own in stated]
    part = share(engine, ways := sum(counts))
    if not (private or all(own.cpus for own in stated)):
        free = Resources(max(1, math.floor(ray.available_resources().get("CPU", 0))), 0)
        part = Resources(min(part.cpus, free.divided(ways).cpus), part.gpus)
    return [Need(s, n, part.unless(own)) for s, n, own in zip(stages, counts, stated, strict=True)]


def shortfall(needs: Sequence[Need], nodes: Sequence[Mapping[str, float]]) -> str | None:
    """The first need for which those nodes have no room, if the largest are placed first."""
    left = [[node.get("CPU", 0) + 1e-6, node.get("GPU", 0) + 1e-6] for node in nodes]
    for need in sorted(needs, key=lambda need: (-need.each.gpus, -need.each.cpus)):
        for _ in range(need.workers):
            roomy = [x for x in left if x[0] >= need.each.cpus and x[1] >= need.each.gpus]
            if not roomy:
                return str(need)
            node = min(roomy, key=lambda x: (x[1], x[0]))
            node[:] = node[0] - need.each.cpus, node[1] - need.each.gpus
    return None


def cores() -> int:
    """The cores that this process may use, within its affinity mask and container limit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return int(max(1, min(allowed, get_num_cpus(override_docker_cpu_warning=True))))


def share(engine: EngineConfig, ways: int = 1) -> Resources:
    """The share of one node's CPUs, and of all GPUs, that each of `ways` actors gets."""
    cpus = float(cores())
    if ray.is_initialized():
        cpus = min(cpus, max(node["Resources"].get("CPU", 0) for node in ray.nodes()) or cpus)
    part = Resources(cpus, total_gpus(engine)).divided(ways)
    return Resources(min(part.cpus, engine.threads or math.inf), part.gpus)


def total_gpus(engine: EngineConfig) -> float:
    """The cluster's GPUs, or else this machine's, unless the engine is told to use none."""
    if engine.device not in ("auto", "cuda"):
        return 0
    if ray.is_initialized():
        return ray.cluster_resources().get("GPU", 0)
    return float(torch.cuda.device_count())


def _rounded_down(fraction: float) -> float:
    return math.floor(100 * fraction) / 100
