"""Where a version's checkpoint is kept, so that `mlflow gc` leaves it alone.

Format 2 keeps it in a logged model, which outlives its run, and which gc spares while a version
uses it. Format 1 kept it inside the run. A version's source cannot be changed, so such a version
gets a copy of its run's files beside the runs, and a tag that says where.

Each `entry` is one of MLflow's model versions.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from draftloop.registry.standing import TAG
from draftloop.registry.store import Store, unless_missing
from draftloop.storage.home import keep_private, private_folder
from draftloop.storage.scratch import scratch_folder

COPY = TAG + "run_copy"
EXPORT = "export"  # a folder in the checkpoint of a version that was made for a server
_NAME = "drafter"


class Artifacts:
    """A folder in MLflow's artifact store: on this disk, in a bucket, or behind the server."""

    def __init__(self, store: Store, uri: str) -> None:
        _ = store.client  # which sets MLflow up
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        self._repository: Any = get_artifact_repository(uri, store.uri)
        self._repository.thread_pool = _Inline()
        in_home = store.artifacts is not None and uri.startswith(store.artifacts)
        self._local = Path(unquote(urlsplit(uri).path)) if in_home else None

    def names(self) -> list[str]:
        """The names directly in the folder. A missing folder has none."""
        return [entry.path for entry in self._repository.list_artifacts()]

    def read(self, name: str) -> str | None:
        """A file's text, or None if there is no such file."""
        if name not in self.names():
            return None
        with scratch_folder() as scratch:
            return Path(self._repository.download_artifacts(name, str(scratch))).read_text()

    def download(self, destination: Path, names: Iterable[str] = ("",)) -> None:
        """Copy the whole folder, or those `names` in it, into `destination`, which must exist."""
        for name in names:
            self._repository.download_artifacts(name, str(destination))

    def upload(self, source: Path) -> None:
        """Copy all that is in `source` into the folder."""
        if self._local:
            private_folder(self._local)
        self._repository.log_artifacts(str(source))
        if self._local:  # MLflow writes with the umask
            keep_private(self._local)

    def delete(self) -> None:
        if self.names():
            self._repository.delete_artifacts()
        if self._local:
            with suppress(OSError):  # unless it holds something else
                self._local.parent.rmdir()


class _Inline(Executor):
    """Runs a transfer on the caller's thread.

    Python waits for a pool's threads before it exits, so a download that hung on one would
    outlast Ctrl-C.
    """

    def submit(self, call: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(call(*arguments, **options))
        return future


def upload(store: Store, experiment: str, run_id: str, folder: Path) -> Any:
    """Store a checkpoint as a new logged model of the run, and return that model."""
    with store.uninterrupted():
        model = store.client.create_logged_model(experiment, _NAME, run_id)
    Artifacts(store, model.artifact_location).upload(folder)
    with store.uninterrupted():
        store.client.finalize_logged_model(model.model_id, "READY")
    return model


def checkpoint(store: Store, entry: Any) -> Artifacts:
    copy = entry.tags.get(COPY)
    return Artifacts(store, f"{copy}/{_NAME}" if copy else entry.source)


def is_in_run(entry: Any) -> bool:
    return bool(entry.run_id) and entry.source.endswith(f"/{_NAME}")


def run_files(store: Store, entry: Any) -> Artifacts | None:
    """The files of a version's run, or their copy. None if gc has taken the run."""
    if copy := entry.tags.get(COPY):
        return Artifacts(store, copy)
    run = entry.run_id and unless_missing(store.client.get_run, entry.run_id)
    return Artifacts(store, run.info.artifact_uri) if run else None


def is_exposed(entry: Any) -> bool:
    """Whether gc of its run would take its only checkpoint."""
    return is_in_run(entry) and COPY not in entry.tags


def copy_run(store: Store, entry: Any) -> None:
    """Protect a version of format 1. The originals stay, for whoever follows its source."""
    run = unless_missing(store.client.get_run, entry.run_id)
    if run and _NAME in (files := Artifacts(store, run.info.artifact_uri)).names():
        root = store.client.get_experiment(run.info.experiment_id).artifact_location
        copy = f"{root}/copies/{entry.run_id}"
        with scratch_folder() as scratch:
            files.download(scratch)
            Artifacts(store, copy).upload(scratch)
        store.client.set_model_version_tag(entry.name, str(entry.version), COPY, copy)


def free(store: Store, entry: Any) -> None:
    """Delete the files of a version that has been deleted, if it was we who stored them."""
    if copy := entry.tags.get(COPY):
        Artifacts(store, copy).delete()
    if model_id := entry.tags.get(TAG + "logged_model"):
        unless_missing(store.client.delete_logged_model, model_id)
    if model_id or is_in_run(entry):
        Artifacts(store, entry.source).delete()
