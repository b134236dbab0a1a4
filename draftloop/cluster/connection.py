"""The Ray that a command runs on: the one it is already in, or a private one on loopback."""

import logging
import os
import secrets
import shutil
import site
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import ray
from ray._private import auto_init_hook, ray_constants

from draftloop.cluster import collector
from draftloop.cluster.logs import log
from draftloop.cluster.placement import worker_refusals
from draftloop.cluster.resources import cores
from draftloop.config import ClusterConfig
from draftloop.errors import UserError
from draftloop.storage.home import keep_private, make_folder
from draftloop.storage.scratch import SHORT_TMP, scratch_folder
from draftloop.storage.signals import uninterrupted

PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, binds to loopback on Linux too
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # HAProxy would listen on every interface
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Ray reads it once per process
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any busy process starves a replica
    "RAY_worker_register_timeout_seconds": "300",  # on a busy machine, imports alone take a minute
}
_OBJECT_STORE_BYTES = 200 << 20  # when no hidden states pass through it
_REACH_SECONDS = 5
_TRIES = 4


@contextmanager
def connect(cluster: ClusterConfig, home: Path, purpose: str, streams_taps: bool) -> Iterator[bool]:
    """Join a Ray cluster or start a private one, and yield whether it is private. A private one
    ends with the block, and leaves its logs in `home/logs/purpose`."""
    if ray.is_initialized():
        with worker_refusals():
            yield False
    elif address := _address(cluster):
        setting = "--address" if cluster.address else "RAY_ADDRESS"
        with _stdout_to_stderr(), _joined(address, setting), worker_refusals():
            yield False
    else:
        logs = make_folder(home, "logs") / purpose
        try:
            with (
                _stdout_to_stderr(),
                _kept_local(),
                retried("Ray", lambda: _private_ray(logs, streams_taps), logs),
                worker_refusals(),
            ):
                yield True
        except Exception as error:
            error.add_note(f"Ray's logs are in {logs}.")
            raise


def log_folder(cluster: ClusterConfig, home: Path, purpose: str) -> Path | None:
    """Where `connect` will leave Ray's logs. A Ray that is not private keeps its own."""
    return None if ray.is_initialized() or _address(cluster) else home / "logs" / purpose


def _address(cluster: ClusterConfig) -> str | None:
    return cluster.address or os.environ.get("RAY_ADDRESS")  # which a job has


@contextmanager
def retried(
    name: str, start: Callable[[], AbstractContextManager[None]], logs: Path | None
) -> Iterator[None]:
    """Enter `start()`, which cleans up if it fails. Ray's start-up has fixed time limits, which a
    busy machine can miss, so it gets several tries."""
    with ExitStack() as running:
        for attempt in range(1, _TRIES + 1):
            try:
                running.enter_context(start())
                break
            except UserError:
                raise
            except Exception as error:  # Ray's own time-out is a bare Exception
                cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            if attempt == _TRIES:
                where = f" Ray's logs are in {logs}." if logs else ""
                raise UserError(
                    f"{name} did not start in {_TRIES} tries: {cause}. The load average here is "
                    f"{os.getloadavg()[0]:.0f}, on {cores()} cores.{where}"
                )
            log.warning(
                "%s did not start: %s. Trying again (%d of %d).", name, cause, attempt + 1, _TRIES
            )
        yield


@contextmanager
def _joined(address: str, setting: str) -> Iterator[None]:
    host, _, port = address.rpartition(":")
    try:
        if "://" not in address and port.isdecimal():  # Ray itself would try for many minutes
            socket.create_connection((host.strip("[]"), int(port)), _REACH_SECONDS).close()
        with uninterrupted():  # which also undoes the SIGTERM handler that Ray installs
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ray.exceptions.AuthenticationError:
        raise UserError(
            f"{setting} {address}: the cluster wants its token, in RAY_AUTH_TOKEN or in the file "
            "that RAY_AUTH_TOKEN_PATH names."
        ) from None
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"{setting} {address}: cannot join a Ray cluster: {reason}.") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _kept_local() -> Iterator[None]:
    # Ray read the variable when it was imported, which may have been long before now.
    networked, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    # After an interruption, a thread that still calls Ray must not start a default one.
    automatic, auto_init_hook.enable_auto_connect = auto_init_hook.enable_auto_connect, False
    try:
        with _environment(PRIVATE_ENVIRONMENT):
            yield
        auto_init_hook.enable_auto_connect = automatic
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = networked


@contextmanager
def _private_ray(logs: Path, streams_taps: bool) -> Iterator[None]:
    me = psutil.Process()
    strangers, started = set(me.children()), set[psutil.Process]()
    with ExitStack() as cleanup:
        # Ray opens this folder to everyone, but the one around it stays private.
        scratch = cleanup.enter_context(scratch_folder(SHORT_TMP))
        try:
            try:
                _start(scratch, streams_taps)
            finally:
                started = set(me.children()) - strangers
            yield
        finally:
            with uninterrupted(), cleanup.pop_all():
                _stop(started)
                shutil.rmtree(logs, ignore_errors=True)
                with suppress(OSError):
                    shutil.copytree(scratch / "session_latest" / "logs", logs)
                keep_private(logs)


def _start(scratch: Path, streams_taps: bool) -> None:
    # Without this file in its HOME, Ray probes cloud metadata addresses. No variable stops that.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    real_home, daemons = Path.home(), {"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase()}
    with _environment(daemons), uninterrupted():  # which also undoes Ray's SIGTERM handler
        ray.init(
            address="local",
            num_cpus=cores(),
            object_store_memory=None if streams_taps else _OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            runtime_env={
                "env_vars": {"HOME": str(real_home)},
                "worker_process_setup_hook": f"{collector.__name__}.collect_less_often",
            },
            _temp_dir=str(scratch),
            _system_config={"automatic_object_spilling_enabled": False},
        )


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


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Ray prints notices on stdout, from C++ too, and stdout is for a command's result alone."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
