"""MLflow's own server on loopback, proxying artifacts, behind a layer that can fail."""

import logging
import socket
import threading
from contextlib import contextmanager

import pytest
from werkzeug.serving import make_server
from werkzeug.test import run_wsgi_app
from werkzeug.wrappers import Response


class Server:
    """`fault(path)` gives None, "503", "hang", "cut" or "lost" (done, but the reply is a 502)."""

    def __init__(self, app, home):
        self._app, self.home, self.port = app, home, 0
        self.database = f"sqlite:///{home / 'mlflow.db'}"
        self.mend()
        self.listen()

    def mend(self):
        """End every fault. Requests that hung are dropped."""
        self.fault, self.hanging = lambda path: None, threading.Event()
        released, self._released = getattr(self, "_released", None), threading.Event()
        if released:
            released.set()

    def listen(self):
        self._http = make_server("127.0.0.1", self.port, self, threaded=True)
        self.port = self._http.port
        self.uri = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def refuse(self):
        self._http.shutdown()
        self._http.server_close()

    def __call__(self, environ, respond):
        released = self._released
        match fault := self.fault(f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}"):
            case None:
                return self._app(environ, respond)
            case "lost":
                run_wsgi_app(self._app, environ, buffered=True)
            case "hang":
                self.hanging.set()
                released.wait()
            case "cut":
                environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return Response("Away.", 503 if fault == "503" else 502)(environ, respond)


@contextmanager
def serving(home):
    """`home` holds an empty mlflow.db. What the server sets for the whole process is undone."""
    from mlflow import server
    from mlflow.server import handlers
    from mlflow.tracking._model_registry import utils as registry
    from mlflow.tracking._tracking_service import utils as tracking

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            server.BACKEND_STORE_URI_ENV_VAR: f"sqlite:///{home / 'mlflow.db'}",
            server.ARTIFACT_ROOT_ENV_VAR: "mlflow-artifacts:/",
            server.ARTIFACTS_DESTINATION_ENV_VAR: str(home / "artifacts"),
            server.SERVE_ARTIFACTS_ENV_VAR: "true",
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
            "NO_PROXY": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        for name in ("_tracking_store", "_model_registry_store", "_artifact_repo"):
            patch.setattr(handlers, name, None)
        for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
            patch.setenv(name, "")
        patch.setattr(tracking, "_tracking_uri", None)
        patch.setattr(registry, "_registry_uri", None)
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        running = Server(server.app, home)
        try:
            yield running
        finally:
            running.mend()
            running.refuse()
