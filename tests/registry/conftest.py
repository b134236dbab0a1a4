from dataclasses import replace

import pytest

from draftloop.registry import outage
from tests.registry.mlflow_server import serving


@pytest.fixture
def mlflow_server(empty_store, tmp_path, monkeypatch):
    monkeypatch.setattr(outage, "PAUSE", 0.01)
    with serving(empty_store.copy_to(tmp_path / "server")) as server:
        yield server


@pytest.fixture
def served(config, mlflow_server):
    """The tiny target's config, with that server as its registry."""
    return replace(config, registry=replace(config.registry, uri=mlflow_server.uri))
