"""The MLflow run behind a version: its parameters, curves and scores."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from draftloop.files import replacing
from draftloop.registry.versions import Route


class Run:
    def __init__(self, route: Route, run_id: str) -> None:
        self.id = run_id
        self._client = route.store.client

    def log(self, metrics: Mapping[str, float], step: int = 0) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._client.log_batch(self.id, [Metric(k, v, now, step) for k, v in metrics.items()])


@contextmanager
def open_run(route: Route, name: str, parameters: Mapping[str, Any], marker: Path) -> Iterator[Run]:
    """Start a run, or go on with the one whose id an interrupted attempt left in `marker`."""
    store, client = route.store, route.store.client
    from mlflow.entities import Param  # the client has set MLflow up by now

    with store.lock():
        experiment = client.get_experiment_by_name(route.name)
        if experiment is None:
            experiment = client.get_experiment(
                client.create_experiment(route.name, store.artifacts)
            )
        elif experiment.lifecycle_stage != "active":
            client.restore_experiment(experiment.experiment_id)
    run_id = marker.read_text() if marker.exists() else None
    if run_id and client.search_runs([experiment.experiment_id], f"run_id = '{run_id}'"):
        client.update_run(run_id, "RUNNING")
    else:
        run_id = client.create_run(experiment.experiment_id, run_name=name).info.run_id
        client.log_batch(run_id, params=[Param(k, str(v)) for k, v in parameters.items()])
        with replacing(marker) as scratch:
            scratch.write_text(run_id)
    try:
        yield Run(route, run_id)
    except BaseException as error:
        client.set_terminated(run_id, "FAILED" if isinstance(error, Exception) else "KILLED")
        raise
    client.set_terminated(run_id)
