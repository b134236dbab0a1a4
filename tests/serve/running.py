"""The endpoint on a real HTTP server, without Ray."""

import threading
from contextlib import contextmanager

import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from draftloop.config import target_name
from draftloop.serve.api import build_api
from draftloop.serve.endpoint import Endpoint
from draftloop.serve.ports import free_port
from draftloop.serve.proxy.api import build_proxy_api
from draftloop.serve.proxy.service import Proxy
from tests.processes import client, wait_until


@contextmanager
def running(config):
    """An `Endpoint`, or a `Proxy` if the config has another back end."""
    make, build = (Endpoint, build_api) if config.backend.native else (Proxy, build_proxy_api)
    service, port = make(config), free_port()

    class Alone:
        async def drafters(self, route):
            return [service.status(route)]

        async def metrics(self):
            return service.metrics.snapshot()

    server = uvicorn.Server(uvicorn.Config(build(service, Alone()), port=port, log_level="error"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        service.port, service.client, service.name = port, client(port), target_name(config.target)
        yield service
    finally:
        server.should_exit = True
        thread.join()
        service.close()


def metrics(port, key="-"):
    with openai.DefaultHttpxClient(trust_env=False) as http:
        response = http.get(
            f"http://127.0.0.1:{port}/metrics", headers={"Authorization": f"Bearer {key}"}
        )
    families = text_string_to_metric_families(response.raise_for_status().text)
    return [sample for family in families for sample in family.samples]


def total(samples, name, **labels):
    return sum(x.value for x in samples if x.name == name and labels.items() <= x.labels.items())
