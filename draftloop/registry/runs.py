"""The MLflow run behind a version: its parameters, curves and scores."""

import json
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from draftloop.errors import UserError
from draftloop.registry import outage
from draftloop.registry.standing import TAG
from draftloop.registry.store import Store
from draftloop.registry.versions import Route
from draftloop.storage import write_text

log = logging.getLogger(__name__)

Point = tuple[str, float, int, int]  # a metric's name, value, milliseconds and step

_BATCH = 1000  # the most points that MLflow takes at once
_GRACE, _SQLITE_GRACE = 2.0, 30.0  # seconds in which a run that was cut short may say so


class Run:
    """An MLflow run. A thread sends its metrics and keeps them in an outage: `log` never waits."""

    def __init__(self, store: Store, run_id: str, unsent: list[Point] | None = None) -> None:
        self.id, self.unsent = run_id, unsent or []
        self._client = store.client
        self._status: str | None = None
        self._news, self._abandoned = threading.Event(), threading.Event()
        self._warned: str | None = None
        self._sender = threading.Thread(target=self._send_all, name="metrics", daemon=True)
        self._sender.start()

    def log(self, metrics: Mapping[str, float], step: int = 0, when: float | None = None) -> None:
        now = int((when or time.time()) * 1000)
        self.unsent.extend([(name, float(value), now, step) for name, value in metrics.items()])
        self._news.set()

    def close(self, status: str, seconds: float) -> None:
        """Send the remaining metrics and the status. What takes over `seconds` stays unsent."""
        self._status = status
        self._news.set()
        try:
            self._sender.join(min(seconds, outage.SLOW))
            if self._sender.is_alive() and seconds > outage.SLOW:
                log.warning("Waiting for MLflow to take the last metrics. All else is stored.")
                self._sender.join(seconds - outage.SLOW)
        finally:
            self._abandoned.set()

    def _send_all(self) -> None:
        from mlflow.entities import Metric  # the store has set MLflow up by now

        while not self._abandoned.is_set():
            self._news.clear()
            status, points = self._status, self.unsent[:_BATCH]
            if points:
                if self._send(self._client.log_batch, [Metric(*point) for point in points]):
                    del self.unsent[: len(points)]
            elif status is None:
                self._news.wait()
            elif self._send(self._client.set_terminated, status):
                return

    def _send(self, call: Callable[..., object], content: Any) -> bool:
        """Send `content`. False means try again. A refusal is final: the run may be deleted."""
        try:
            call(self.id, content)
        except Exception as error:
            away = outage.is_outage(error)
            warning = (
                "MLflow is away. Work goes on, and its metrics will be sent later (%s)."
                if away
                else "MLflow refuses this run's metrics. Work goes on without them (%s)."
            )
            if warning != self._warned and not self._abandoned.is_set():
                log.warning(warning, outage.reason(error))
            self._warned = warning
            if away:
                self._abandoned.wait(outage.PAUSE)
            return not away
        return True


@contextmanager
def open_run(route: Route, name: str, parameters: Mapping[str, Any], marker: Path) -> Iterator[Run]:
    """Start a run, or go on with the one whose id an interrupted attempt left in `marker`.

    Metrics that an attempt could not send are kept beside the marker, for the next one.
    """
    store, status, backlog = route.store, "KILLED", marker.with_name(f"{marker.name}.unsent")
    _ = store.client  # a store that has never answered is not waited for: its address may be wrong
    start = route, name, parameters, marker, uuid.uuid4().hex
    run_id = outage.patiently("Starting the run", _start, *start)
    left = json.loads(backlog.read_text()) if backlog.exists() else {}
    run = Run(store, run_id, left.get(run_id))
    try:
        yield run
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        grace = _SQLITE_GRACE if store.is_sqlite else _GRACE
        try:
            run.close(status, outage.PATIENCE if status == "FINISHED" else grace)
        finally:
            with suppress(OSError):  # it must not hide why the run ended
                _keep_unsent(run, marker, backlog)


def _keep_unsent(run: Run, marker: Path, backlog: Path) -> None:
    if run.unsent and marker.exists():
        write_text(backlog, json.dumps({run.id: run.unsent}))
    elif backlog.exists():
        backlog.unlink()


def close_abandoned_run(store: Store, marker: Path) -> None:
    """Close the run of a process which was killed, and which nobody will resume."""
    if marker.exists():
        with store.writing(), suppress(Exception):  # it may have been deleted since
            if store.client.get_run(marker.read_text()).info.status == "RUNNING":
                store.client.set_terminated(marker.read_text(), "KILLED")
        marker.unlink()


def run_times(route: Route, name: str) -> list[tuple[float, float | None]]:
    """When each of the route's newest runs of that name began, and when it ended, if it has."""
    client = route.store.client
    if (experiment := client.get_experiment_by_name(route.name)) is None:
        return []
    runs = client.search_runs([experiment.experiment_id], f"run_name = '{name}'")
    return [(x.info.start_time / 1000, x.info.end_time and x.info.end_time / 1000) for x in runs]


def _start(route: Route, name: str, parameters: Mapping[str, Any], marker: Path, key: str) -> str:
    """Create or resume a run. By `key`, a retry finds a run whose creation lost its reply."""
    from mlflow.entities import Param  # the store has set MLflow up by now

    store, client, experiment = route.store, route.store.client, route.experiment()
    with store.writing():
        run_id = marker.read_text() if marker.exists() else None
        if run_id and client.search_runs([experiment], f"run_id = '{run_id}'"):
            client.update_run(run_id, "RUNNING")
            return run_id
        found = client.search_runs([experiment], f"tags.`{TAG}start` = '{key}'")
        run = found[0] if found else client.create_run(experiment, None, {TAG + "start": key}, name)
        run_id = run.info.run_id
        if store.shared and run.info.artifact_uri.startswith(("/", "file:")):
            client.delete_run(run_id)
            raise UserError(
                "registry.uri: this MLflow server has each client keep artifacts on its own disk. "
                "Start it with --artifacts-destination."
            )
        client.log_batch(run_id, params=[Param(k, str(value)) for k, value in parameters.items()])
        write_text(marker, run_id)
    return run_id
