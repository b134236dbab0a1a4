import os
import socket
from contextlib import ExitStack

import pytest

from draftloop.config import UPSTREAM_KEY
from tests.vllm.server import running


@pytest.fixture(scope="session", autouse=True)
def private_network():
    """vLLM's processes open ports of their own, so nothing else may be within reach."""
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"] and os.environ.get("VLLM_ENV"), "Run make test-vllm."


@pytest.fixture
def start_vllm(monkeypatch):
    """Starts a vLLM that ends with the test. The upstream key becomes that of the newest."""
    with ExitStack() as servers:

        def start(model, *arguments, env=None):
            server = servers.enter_context(running(model, *arguments, env=env))
            monkeypatch.setenv(UPSTREAM_KEY, server.key)
            return server

        yield start
