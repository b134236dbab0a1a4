"""The MLflow store: SQLite under the home, unless `registry.uri` names another."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

from filelock import BaseFileLock, FileLock, Timeout

from draftloop import storage
from draftloop.cluster.threads import in_background
from draftloop.config import Locations
from draftloop.errors import UserError
from draftloop.registry.outage import reason
from draftloop.storage import lease
from draftloop.storage.home import PRIVATE_FILE, make_home, private_file
from draftloop.storage.signals import uninterrupted

if TYPE_CHECKING:
    from mlflow import MlflowClient

# MLflow reads these when it is imported, which is why `client` imports it late.
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
_CLIENT = {
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",  # its default takes minutes to give up
}
_LOCK_PATIENCE = 300  # seconds
_FIRST_ANSWER = 30.0  # seconds in which the store must answer when it is opened
_SIGNAL_DELAY = 2.0  # seconds for which writes to a server may hold Ctrl-C back


def model_name(target: str, route: str) -> str:
    """The registered model that holds a route's versions. MLflow allows no slash in it."""
    if Path(target).is_absolute():
        target = f"{Path(target).name}-{hashlib.sha256(target.encode()).hexdigest()[:8]}"
    return re.sub(r"[^\w.-]", "_", target.replace("/", "--")) + f".{route}"


class Store:
    def __init__(self, locations: Locations) -> None:
        self.home, named = locations.home, locations.registry.uri
        self._client: MlflowClient | None = None
        self._database = None if named else self.home / "mlflow.db"
        self.uri = _without_login(named or f"sqlite:///{quote(str(self._database))}")
        self.is_sqlite = self.uri.startswith("sqlite")
        self.root, self.shared = storage.root(locations), locations.storage.uri is not None
        if self.shared and self.artifacts:
            raise UserError("registry.uri: with storage.uri, give an MLflow server's http address.")

    @property
    def exists(self) -> bool:
        """Whether the store exists. Readers ask first, so that looking creates nothing."""
        return self._database is None or self._database.exists()

    @property
    def artifacts(self) -> str | None:
        """Where runs keep their files. None leaves it to the server."""
        served = self.uri.startswith(("http:", "https:", "databricks"))
        return None if served else (self.home / "artifacts").as_uri()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the write lock that all nodes share, since MLflow has no compare-and-set."""
        with ExitStack() as held:
            if self.shared and not lease.holds(lock := self.root / "registry.lock"):
                try:
                    held.enter_context(storage.locked(lock, _LOCK_PATIENCE))
                except Timeout as error:
                    raise UserError(f"Another process has held {lock} for five minutes.") from error
            lease.confirm_all()  # a distill's or a retrain's too
            with self._home_lock(), self.uninterrupted():
                yield

    def uninterrupted(self) -> AbstractContextManager[None]:
        """Holds Ctrl-C back, which in the middle of a transaction would leave SQLite locked.

        A server may hang, so there it is held only for as long as healthy writes take.
        """
        return uninterrupted(None if self.is_sqlite else _SIGNAL_DELAY)

    def _home_lock(self) -> BaseFileLock:
        lock = make_home(self.home) / "registry.lock"
        return FileLock(lock, mode=PRIVATE_FILE, is_singleton=True)

    def experiment(self, name: str) -> Any:
        """The experiment of that name, which is created or restored if need be."""
        found = self.client.get_experiment_by_name(name)
        if found is not None and found.lifecycle_stage == "active":
            return found
        with self.writing():
            if (found := self.client.get_experiment_by_name(name)) is None:
                self.client.create_experiment(name, self.artifacts)
            elif found.lifecycle_stage != "active":
                self.client.restore_experiment(found.experiment_id)
            return self.client.get_experiment_by_name(name)

    @property
    def client(self) -> "MlflowClient":
        # Not a cached_property: in Python 3.11 that holds a lock, which could cross with `writing`.
        if self._client is None:
            self._client = self._connect()
        return self._client

    def _connect(self) -> "MlflowClient":
        for name, value in (NO_TELEMETRY | _CLIENT).items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)

        def connect() -> MlflowClient:
            client = MlflowClient(self.uri, self.uri)
            client.search_registered_models(max_results=1)
            return client

        try:
            if self.artifacts is None:
                return _in_time(connect)
            # Processes that create the tables at the same moment break each other's migrations.
            with self._home_lock(), self.uninterrupted():
                if self._database:
                    private_file(self._database)
                return connect()
        except UserError:
            raise
        except Exception as error:  # each database driver and HTTP stack has its own types
            where, cause = self._database or "registry.uri", reason(error)
            if "Host header" in str(error):
                cause = f"add {urlsplit(self.uri).netloc} to the server's --allowed-hosts."
            raise UserError(f"{where}: cannot open the MLflow store: {cause}") from error


def unless_missing(call: Callable[..., Any], *arguments: Any) -> Any:
    """Make an MLflow client call, and return None if what it names does not exist."""
    try:
        return call(*arguments)
    except Exception as error:
        if getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def _in_time(connect: Callable[[], "MlflowClient"]) -> "MlflowClient":
    """Connect with a time limit, since MLflow would wait for minutes on a silent address."""
    result = in_background(connect)
    if not wait([result], _FIRST_ANSWER).done:
        raise TimeoutError(f"the server gave no answer in {_FIRST_ANSWER:g} seconds.")
    return result.result()


def _without_login(uri: str) -> str:
    """Move any login from the URI to MLflow's variables, since its errors quote the URI."""
    if not (login := re.match(r"(https?://)([^/:@]*):([^/]*)@", uri)):
        return uri
    os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(login[2])
    os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(login[3])
    return login[1] + uri[login.end() :]
