"""The endpoint on a real HTTP server, without Ray."""

import threading
from contextlib import contextmanager

import uvicorn

from draftloop.network import free_port
from draftloop.serve.endpoint import Endpoint, build_api
from tests.processes import client, wait_until


@contextmanager
def running(config):
    endpoint, port = Endpoint(config), free_port()

    async def drafters():
        return [endpoint.follower.status()]

    server = uvicorn.Server(
        uvicorn.Config(build_api(endpoint, drafters), port=port, log_level="error")
    )
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        endpoint.port, endpoint.client, endpoint.name = port, client(port), endpoint.source.name
        yield endpoint
    finally:
        server.should_exit = True
        thread.join()
        endpoint.close()
