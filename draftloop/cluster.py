"""The Ray that a command runs on: the one it is already in, or a private one on loopback."""

import logging
import math
import os
import secrets
import shutil
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import ray
import torch
from ray._private import ray_constants
from ray._private.utils import get_num_cpus

from draftloop.config import EngineConfig
from draftloop.files import make_home
from draftloop.signals import uninterrupted

PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, binds to loopback on Linux too
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # HAProxy would listen on every interface
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Ray reads it once per process
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any busy process starves a replica
}
_OBJECT_STORE_BYTES = 200 << 20  # only paths and HTTP chunks pass through it


def cores() -> int:
    """The cores that this process may use, within its affinity mask and container limit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return int(max(1, min(allowed, get_num_cpus(override_docker_cpu_warning=True))))


def share(engine: EngineConfig, ways: int = 1) -> dict[str, float]:
    """Ray resources for each of `ways` actors that divide this machine. Ray sizes thread pools
    from them, and threads that outnumber the cores spend their time waiting for each other."""
    cpus, gpus = float(cores()), float(torch.cuda.device_count())
    if ray.is_initialized():
        cpus = min(cpus, max(node["Resources"].get("CPU", 0) for node in ray.nodes()) or cpus)
        gpus = ray.cluster_resources().get("GPU", 0)
    if engine.device != "auto" and not engine.device.startswith("cuda"):
        gpus = 0

    def part(total: float) -> float:
        return total // ways or math.floor(100 * total / ways) / 100

    return {"num_cpus": min(engine.threads or math.inf, part(cpus)), "num_gpus": min(1, part(gpus))}


@contextmanager
def connect(home: Path, purpose: str) -> Iterator[bool]:
    """Yields whether the Ray is private. If so it ends with the block, and leaves its logs in
    `home/logs/purpose`."""
    if ray.is_initialized():
        yield False
    elif os.environ.get("RAY_ADDRESS"):  # `ray job submit` sets it
        with ray.init(logging_level=logging.ERROR, log_to_driver=False):
            yield False
    else:
        with _private_ray(make_home(home) / "logs" / purpose):
            yield True


@contextmanager
def _private_ray(logs: Path) -> Iterator[None]:
    # Not under the home: Ray's socket paths must stay below 108 bytes.
    scratch = Path(tempfile.mkdtemp(prefix="draftloop-", dir="/tmp"))
    # Without this file in its HOME, Ray probes cloud metadata addresses. No variable stops that.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    real_home, me = str(Path.home()), psutil.Process()
    strangers, started = set(me.children()), set[psutil.Process]()
    with _environment(PRIVATE_ENVIRONMENT):
        # Ray read the variable when it was imported, which may have been long before now.
        networked, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        try:
            try:
                daemons = {"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase()}
                # This also undoes the SIGTERM handler that Ray installs.
                with _environment(daemons), uninterrupted():
                    ray.init(
                        address="local",
                        num_cpus=cores(),
                        object_store_memory=_OBJECT_STORE_BYTES,
                        include_dashboard=False,
                        log_to_driver=False,
                        logging_level=logging.ERROR,
                        runtime_env={"env_vars": {"HOME": real_home}},
                        _temp_dir=str(scratch),
                    )
            finally:
                started = set(me.children()) - strangers
            yield
        finally:
            with uninterrupted():
                _stop(started)
                shutil.rmtree(logs, ignore_errors=True)
                with suppress(OSError):
                    shutil.copytree(scratch / "session_latest" / "logs", logs)
                shutil.rmtree(scratch, ignore_errors=True)
                ray_constants.ENABLE_RAY_CLUSTER = networked


def _stop(daemons: set[psutil.Process]) -> None:
    """Ray's shutdown leaves its workers to notice by themselves, so end them too, by their ids."""
    processes = list(daemons)
    for daemon in daemons:
        with suppress(psutil.NoSuchProcess):
            processes += daemon.children(recursive=True)
    try:
        ray.shutdown()
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=3)


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
