"""The Ray Serve deployment, and running it in the foreground."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _disconnect
from ray.serve.exceptions import RayServeException
from starlette.types import ASGIApp, Receive, Scope, Send

from draftloop import storage
from draftloop.backends.native import EngineFailed
from draftloop.cluster import connection
from draftloop.cluster.logs import log_to_file, redact_tracebacks
from draftloop.cluster.placement import await_room, check_nodes, check_room, refusal_in
from draftloop.cluster.remote import worker_config
from draftloop.cluster.resources import share
from draftloop.cluster.threads import apart
from draftloop.config import Config, ServeConfig, target_name
from draftloop.data.status_records import Publisher, ReplicaRecord
from draftloop.engine.capacity import context_length, least_limits, memory_share
from draftloop.errors import UserError
from draftloop.models.hub import resolve_revision
from draftloop.pipelines.learner import Learner
from draftloop.registry.gated import check_gates
from draftloop.registry.resolve import open_target, resolve_drafter
from draftloop.registry.standing import CHAMPION
from draftloop.serve import access_log
from draftloop.serve.access import with_all_keys
from draftloop.serve.api import build_api
from draftloop.serve.backpressure import PROXY_ENVIRONMENT, REPLICA_ENVIRONMENT, Paced
from draftloop.serve.endpoint import Endpoint, sampling_defaults
from draftloop.serve.loopback import confine_replica_port
from draftloop.serve.metrics import Snapshot
from draftloop.serve.metrics_store import MetricsStore
from draftloop.serve.ports import check_port, url
from draftloop.serve.proxy.api import build_proxy_api
from draftloop.serve.proxy.checks import check_settings, checked_proxy
from draftloop.serve.proxy.own_vllm import batch_size
from draftloop.serve.proxy.service import Proxy
from draftloop.serve.replica_needs import needs_of_serving
from draftloop.train.trainer import first_taps

_APP = "draftloop"
# Serve's own bounds lie far beyond a replica's, which refuses at once and in OpenAI's shape.
_UNBOUNDED = 100_000
_HEALTH_SECONDS = 3
_GATHER_SECONDS = 2  # for the other replicas to answer
# By default Serve kills a proxy that takes 5 s to start, as one does on a busy machine.
CONTROLLER_ENVIRONMENT = PROXY_ENVIRONMENT | {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}


@serve.ingress()
class Replica:
    def __init__(self, config: Config, learner: Any = None) -> None:
        """`learner` is only there to make that deployment part of the application."""
        confine_replica_port()
        if not config.backend.native:  # any GPUs that it was given are for its vLLM
            config = replace(config, engine=replace(config.engine, device="cpu"))
        config = worker_config(config, "serve")
        if config.serve.capture or config.serve.learn:
            log_to_file(config.home)
        access_log.log.handlers = logging.getLogger("ray.serve").handlers  # which Ray rotates
        access_log.log.setLevel(logging.INFO)
        access_log.log.propagate = False
        self._service = service = _start(config)
        self._context = context = serve.get_replica_context()
        self._name = context.replica_id.unique_id
        self._metrics_store = MetricsStore(context.app_name, self._name, service.metrics)
        if isinstance(service, Proxy):
            service.place = self._metrics_store.place
        described = partial(replica_record, target_name(config.need_target()), self._name, service)
        self._publisher = Publisher(storage.root(config.locations), described)
        redact_tracebacks()

    def __del__(self) -> None:
        """Serve calls this once a replica has drained, which then writes what it has captured."""
        for name in "_publisher", "_service", "_metrics_store":
            if part := getattr(self, name, None):
                part.close()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        service = self._service
        api = (
            build_proxy_api(service, self)
            if isinstance(service, Proxy)
            else build_api(service, self)
        )
        return Paced(_logging_failures(api))

    async def check_health(self) -> None:
        if failure := self._service.failure:
            raise EngineFailed(failure)

    async def drafter(self, route: str | None) -> dict[str, Any]:
        return {"replica": self._name, **self._service.status(route)}

    async def publish(self) -> None:
        await asyncio.to_thread(self._metrics_store.publish)

    async def drafters(self, route: str | None) -> list[Any]:
        return await self._ask_all("drafter", route)

    async def metrics(self) -> Snapshot:
        with suppress(TimeoutError):  # what they published last will do
            await asyncio.wait_for(self._ask_all("publish"), _GATHER_SECONDS)
        return await asyncio.to_thread(self._metrics_store.total)

    async def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        handle = serve.get_deployment_handle(self._context.deployment, self._context.app_name)
        answers = await handle.broadcast(method, *arguments).results_async(return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]


class Learning:
    """The deployment that runs the learning loop. Serve restarts it if it dies."""

    def __init__(self, config: Config) -> None:
        confine_replica_port()
        config = worker_config(config, "retrain")
        log_to_file(config.home)
        learner = Learner(config)
        redact_tracebacks()
        learner.start()


def replica_record(target: str, name: str, service: Endpoint | Proxy) -> ReplicaRecord:
    found = service.status(None)
    told = {key: found[key] for key in ("route", "drafter", "version", "routes", "error")}
    return ReplicaRecord(target, name, upstreams=found.get("upstreams", []), **told)


def _start(config: Config) -> Endpoint | Proxy:
    try:
        return apart(Endpoint, config) if config.backend.native else Proxy(config)
    except UserError as error:  # in the one form that `refusal_in` finds in Serve's status
        raise UserError(" ".join(str(error).splitlines())) from None


def _logging_failures(app: ASGIApp) -> ASGIApp:
    """Log exceptions here, redacted. Serve's proxy would log their messages, and any prompt."""

    async def logged(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except Exception:  # FastAPI has sent its 500, or else the connection is now closed
            access_log.log.exception("A request failed.")

    return logged


def application(config: Config) -> serve.Application:
    # A branch may move, and replicas that start later must load the same weights.
    config = replace(config, revision=resolve_revision(config.need_target(), config.revision))
    config = replace(config, serve=with_all_keys(config.serve))
    if config.serve.learn and config.drafter != CHAMPION:
        raise UserError("--learn serves what it learns, so the drafter must be champion.")
    check_settings(config)
    fewest, most = config.serve.replica_range
    needs = needs_of_serving(config)
    resources, native = needs[0].each, config.backend.native
    storage.check(config.storage)
    if ray.is_initialized():
        check_nodes(config.cluster, config.locations, config.model_folders)
        check_room(config.cluster, needs)
    scale: dict[str, Any] = {"num_replicas": fewest}
    if most > fewest:
        ours = least_limits(config.engine, bool(resources.gpus)).max_requests
        batch = ours if native else batch_size(config.backend.args)
        scale = {"autoscaling_config": _autoscaling(config.serve, batch)}
    deployment = serve.deployment(
        Replica,
        name="replica",
        ray_actor_options=resources.options | _environment(REPLICA_ENVIRONMENT),
        max_ongoing_requests=_UNBOUNDED,
        graceful_shutdown_timeout_s=config.serve.drain_seconds,
        health_check_period_s=_HEALTH_SECONDS,
        logging_config={"enable_access_log": False},
        **scale,
    )
    if native:
        # Replicas that share a device may start at once, and each would find the same memory free.
        neighbours = min(most, int(share(config.engine).cpus / resources.cpus) or 1)
        part = memory_share(config.engine, not resources.gpus) * (resources.gpus or 1 / neighbours)
        config = replace(config, engine=replace(config.engine, memory_share=part))
    elif resources.gpus and not needs[-1].each.gpus:  # the learner must keep off vLLM's GPUs
        config = replace(config, engine=replace(config.engine, device="cpu"))
    if not config.serve.learn:
        return deployment.bind(config)
    threads = {"OMP_NUM_THREADS": str(max(1, int(share(config.engine).cpus)))}
    options = needs[1].each.options | ({} if needs[1].each.cpus else _environment(threads))
    learning = serve.deployment(Learning, name="learner", ray_actor_options=options)
    return deployment.bind(config, learning.bind(config))


def _environment(variables: dict[str, str]) -> dict[str, Any]:
    """Actor options that add to the application's runtime_env, which Serve would otherwise drop."""
    own = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
    return {"runtime_env": own | {"env_vars": own.get("env_vars", {}) | variables}}


def _autoscaling(settings: ServeConfig, batch: int) -> dict[str, Any]:
    """Serve's autoscaling settings. It counts a replica's running and queued requests."""
    fewest, most = settings.replica_range
    return {
        "min_replicas": fewest,
        "max_replicas": most,
        "target_ongoing_requests": settings.target_requests or batch / 2,
        "upscale_delay_s": settings.upscale_seconds,
        "downscale_delay_s": settings.downscale_seconds,
        "look_back_period_s": settings.upscale_seconds,
        "metrics_interval_s": settings.upscale_seconds / 4,
    }


@contextmanager
def serving(config: Config) -> Iterator[str]:
    """Serves for the length of the block. Yields the base URL once requests are answered."""
    host, port = config.serve.host, config.serve.port
    check_port(host, port)
    config = _checked(config)
    purpose = f"serve-{port}"
    logs = connection.log_folder(config.cluster, config.home, purpose)
    with connection.retried("Ray Serve", lambda: _deployed(config, purpose), logs):
        yield url(host, port)


@contextmanager
def _deployed(config: Config, purpose: str) -> Iterator[None]:
    """Deploy once. Each try takes a new private Ray, since the last may be what failed."""
    with connection.connect(config.cluster, config.home, purpose, config.streams_taps) as private:
        if not private and serve.status().proxies:  # its port and routes are somebody else's
            raise UserError("Serve already runs on this Ray. Add draftloop with `serve deploy`.")
        app = application(config)
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        if not private:
            await_room(config.cluster, needs_of_serving(config)[:1])
        running = False
        try:
            _run(app, config.serve.host, config.serve.port)
            running = True
            yield
        finally:
            with suppress(RayError, RayServeException):  # it never started, or has died
                if running or not private:
                    _drain(config.serve.drain_seconds)
                if not (private or serve.status().applications):  # a private Ray ends as a whole
                    serve.shutdown()
            _disconnect()  # or Serve would take the next private Ray for this one


def _run(app: serve.Application, host: str, port: int) -> None:
    serve.start(
        http_options={"host": host, "port": port},
        logging_config={"log_level": "ERROR"},
        controller_options={"runtime_env": {"env_vars": CONTROLLER_ENVIRONMENT}},
    )
    try:
        serve.run(app, name=_APP)
    except RuntimeError as error:
        status = serve.status().applications.get(_APP)
        for name, deployment in status.deployments.items() if status else ():
            # Serve has tried a constructor that raises three times, and more would not help.
            if "Traceback" in (message := deployment.message) or "Error: " in message:
                cause = refusal_in(message) or message.strip().splitlines()[-1]
                raise UserError(f"The {name} did not start: {cause}") from error
        raise


def _drain(seconds: float) -> None:
    """Delete the application once running requests finish. Serve alone waits only a minute."""
    serve.delete(_APP, _blocking=False)
    deadline = time.monotonic() + seconds + 10
    while _APP in serve.status().applications and time.monotonic() < deadline:
        time.sleep(0.2)


def _checked(config: Config) -> Config:
    """Find a user's mistakes here, where they can be told plainly, not in a replica's log.

    Returns the config, pinned to the revision that was checked.
    """
    with_all_keys(config.serve)
    storage.check(config.storage)
    check_settings(config)
    if not config.backend.native:
        return checked_proxy(config)
    target, route = open_target(config)
    target.check_runnable(here=False)
    context_length(target, config.engine)
    sampling_defaults(target.source, config.serve)
    if config.serve.capture or config.serve.learn:
        first_taps(config.training, target)
    if config.drafter == CHAMPION:
        route.champion()
    else:
        resolve_drafter(config.drafter, target, route)
    check_gates(config, target, route)
    return replace(config, revision=target.source.revision)
