"""Make sure that a cluster can run the work, since Ray would wait for room in silence, for ever."""

import queue
import re
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from draftloop import storage
from draftloop.cluster.logs import log
from draftloop.cluster.resources import Need, shortfall
from draftloop.cluster.threads import in_background
from draftloop.config import ClusterConfig, Locations
from draftloop.errors import UserError
from draftloop.storage.home import make_home, private_file

T = TypeVar("T")
_QUIET_SECONDS = 30  # before a wait is mentioned
_STALL_SECONDS = 600  # with no progress, before that is


def check_room(cluster: ClusterConfig, needs: Sequence[Need]) -> None:
    """Refuse needs that the cluster could never meet at the same time."""
    if not cluster.autoscales and (short := shortfall(needs, _nodes())):
        total = ray.cluster_resources()
        raise UserError(
            f"{short} cannot be placed. In all, the cluster has {total.get('CPU', 0):g} CPUs and "
            f"{total.get('GPU', 0):g} GPUs, and a worker must fit on one node. If it adds nodes "
            "on demand, set cluster.autoscales."
        )


@contextmanager
def holding(cluster: ClusterConfig, needs: Sequence[Need]) -> Iterator[None]:
    """Wait until the cluster has room for `needs`, and reserve it for the block."""
    group = placement_group([need.each.bundle for need in needs for _ in range(need.workers)])
    try:
        _await(cluster, needs, group.wait)
        yield
    finally:
        remove_placement_group(group)


def await_room(cluster: ClusterConfig, needs: Sequence[Need]) -> None:
    with holding(cluster, needs):
        pass


def await_actors(cluster: ClusterConfig, need: Need, actors: Sequence[Any]) -> None:
    ready = [actor.__ray_ready__.remote() for actor in actors]
    _await(cluster, [need], lambda s: not ray.wait(ready, num_returns=len(ready), timeout=s)[1])
    ray.get(ready)  # raises what a constructor raised


@contextmanager
def worker_refusals() -> Iterator[None]:
    """Raise a worker's `UserError` as itself. From a constructor, Ray keeps only its traceback."""
    try:
        yield
    except ray.exceptions.RayError as error:
        if refusal := refusal_in(str(error)):
            raise UserError(refusal) from None
        raise


def refusal_in(traceback: str) -> str | None:
    """The message of the last `UserError` in a traceback's text."""
    kinds = r"draftloop\.(?:errors\.UserError|backends\.upstream\.\w+)"
    refusals = re.findall(rf"{kinds}: (.+(?:\n  \w.+)?)", traceback)  # a command may follow it
    return refusals[-1] if refusals else None


def _await(cluster: ClusterConfig, needs: Sequence[Need], wait: Callable[[float], bool]) -> None:
    wanted, seconds = " and ".join(map(str, needs)), cluster.wait_seconds
    if not wait(min(_QUIET_SECONDS, seconds)):
        log.warning("Waiting for the cluster to start %s.", wanted)
        if not wait(max(0.1, seconds - _QUIET_SECONDS)):
            raise _no_room(cluster, wanted)


def check_nodes(cluster: ClusterConfig, locations: Locations, folders: Mapping[Path, str]) -> None:
    """Refuse a folder that some node does not see, or a bucket that one cannot use."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if len(nodes) < 2:
        return
    home = locations.home
    paths = {
        path: f"{key}: NODE does not see {path}. Put it at that path on every node."
        for path, key in folders.items()
    }
    marker = make_home(home) / f".probe-{uuid.uuid4().hex}"
    if not locations.storage.uri:
        private_file(marker)
        paths[marker] = f"home: NODE does not see {home}. Set storage.uri and registry.uri."

    def look() -> str | None:  # a closure, so that the node imports no more than it needs
        try:
            storage.check(locations.storage)
        except UserError as error:
            return f"On NODE, {error}"
        return next((fault for path, fault in paths.items() if not path.exists()), None)

    task: Any = ray.remote(num_cpus=0)(look)
    pinned = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes)
    try:
        looks = [task.options(scheduling_strategy=there).remote() for there in pinned]
        faults = ray.get(looks, timeout=max(60, cluster.wait_seconds))
    finally:
        marker.unlink(missing_ok=True)
    for node, fault in zip(nodes, faults, strict=True):
        if fault:
            raise UserError(fault.replace("NODE", f"node {node['NodeName']}", 1))


class Watch:
    """Ends work whose nodes have gone and not come back, and mentions any other long stall."""

    def __init__(self, cluster: ClusterConfig, needs: Sequence[Need]) -> None:
        self._cluster, self._needs = cluster, needs
        self._progressed = self._looked = time.monotonic()
        self._short_since: float | None = None

    def progressed(self) -> None:
        self._progressed = time.monotonic()

    def check(self) -> None:
        if (now := time.monotonic()) - self._looked < 2:
            return
        self._looked = now
        if not (short := shortfall(self._needs, _nodes())):
            self._short_since = None
            if now - self._progressed > _STALL_SECONDS:
                log.warning("No progress for ten minutes. `ray status` shows what is waited for.")
                self._progressed = now
        elif self._short_since is None:
            log.warning("The cluster has lost the room for %s. Waiting for it.", short)
            self._short_since = now
        elif now - max(self._short_since, self._progressed) > self._cluster.wait_seconds:
            raise _no_room(self._cluster, short)

    def through(self, results: Iterable[T]) -> Iterator[T]:
        arrived: queue.Queue[T] = queue.Queue()
        ended = in_background(lambda: deque(map(arrived.put, results), maxlen=0))
        while not (ended.done() and arrived.empty()):
            with suppress(queue.Empty):
                yield arrived.get(timeout=0.5)
                self.progressed()
            self.check()
        ended.result()


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _no_room(cluster: ClusterConfig, wanted: str) -> UserError:
    return UserError(
        f"The cluster had no room for {wanted}, within the {cluster.wait_seconds:g} s of "
        "cluster.wait_seconds."
    )
