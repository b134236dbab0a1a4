"""MLflow's UI in this process, opening on a route's training curves."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn
from starlette.responses import HTMLResponse
from starlette.routing import Route as HttpRoute

from draftloop.registry.store import Store
from draftloop.registry.versions import KIND, KIND_TAG, Route

_VIEW = "compareRunsMode=CHART&workflowType=machine_learning"
# On a first visit, MLflow's assistant would open by itself, and take half of the charts' room.
_NO_ASSISTANT = 'localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true")'


def curves_page(route: Route) -> str:
    """Where the UI charts a route's runs, as the fragment of its address."""
    return _page(route.experiment())


def newest_curves_page(store: Store) -> str | None:
    """Likewise for the newest route with runs. In its first distillation, it has no version."""
    found = store.client.search_experiments(filter_string=f"tags.`{KIND_TAG}` = '{KIND}'")
    return _page(found[0].experiment_id) if found else None


def _page(experiment: str) -> str:
    return f"#/experiments/{experiment}/runs?{_VIEW}"


def serve_ui(store: Store, host: str, port: int, landing: Callable[[], str | None]) -> None:
    """Serve until a signal comes. An address that names no page leads to the `landing` one."""
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    os.umask(0o077)  # it writes in the home
    uri = store.client.tracking_uri  # which also sets MLflow up, before these imports
    from mlflow.server import app as flask_app
    from mlflow.server.fastapi_app import create_fastapi_app
    from mlflow.server.handlers import initialize_backend_stores

    initialize_backend_stores(uri, uri, store.artifacts)
    html = Path(flask_app.static_folder or "", "index.html").read_text()

    def index(_: Any) -> HTMLResponse:
        # The page is named by the address's fragment, which no server sees. So the browser decides.
        page = landing()
        redirect = f"location.hash || location.replace({json.dumps(page)})"
        script = f"<script>{redirect}; {_NO_ASSISTANT}</script>"
        return HTMLResponse(html.replace("<head>", f"<head>{script}", 1) if page else html)

    app = create_fastapi_app()
    app.router.routes.insert(0, HttpRoute("/", index))
    uvicorn.run(app, host=host, port=port, log_level="warning", timeout_graceful_shutdown=2)
