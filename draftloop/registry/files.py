"""Folders in MLflow's artifact store: on this disk, in a bucket, or behind the server."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from draftloop.registry.store import Store
from draftloop.storage.permissions import keep_private, private_folder
from draftloop.storage.scratch import scratch_folder


class Artifacts:
    """The folder at one artifact URI. Names are relative to it."""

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

    def download(self, destination: Path) -> None:
        """Copy the whole folder into `destination`, which must exist."""
        self._repository.download_artifacts("", str(destination))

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
