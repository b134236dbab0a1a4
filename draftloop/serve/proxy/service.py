"""What a proxy replica holds: its servers, their drafters, and capture. It needs no Ray."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from draftloop.backends.answer import Answer
from draftloop.backends.upstream import upstream_key
from draftloop.config import Config
from draftloop.models.source import Source
from draftloop.registry.standing import CHALLENGER, CHAMPION, PREVIOUS
from draftloop.registry.store import Store
from draftloop.registry.versions import Route
from draftloop.rollout.fleet import Fleet, Held
from draftloop.serve.capture import Capture, Offer
from draftloop.serve.eraser import Eraser
from draftloop.serve.metrics import REGISTRY_ERRORS, RUNNING, Metrics
from draftloop.serve.proxy.own_vllm import OwnVllm, batch_size
from draftloop.serve.proxy.servers import Server
from draftloop.serve.registry_watcher import KnownRoutes

UNKNOWN = "unknown"  # the drafter of a server that does not tell
NO_SERVER = "No upstream server is up. The log has the cause."


class Proxy:
    def __init__(self, config: Config) -> None:
        self.config, settings, pause = config, config.serve, config.serve.poll_seconds
        route = Route(Store(config.locations), config.need_target(), config.route)
        self.place: Callable[[], tuple[int, int]] = lambda: (0, 1)  # its rank, and the replicas
        self.capture: Capture | None = None
        self._fleet: Fleet | None = None
        self._unconfirmed = set[Future[bool]]()
        with ExitStack() as held:  # closed last to first
            self._vllm = vllm = OwnVllm(config) if config.backend.kind == "vllm" else None
            if vllm:
                held.callback(vllm.close)
                keys = {vllm.process.url: vllm.process.key}
            else:
                keys = dict.fromkeys(config.backend.upstreams, upstream_key() or "")
            self.servers = [Server(url, key or None, route.target) for url, key in keys.items()]
            for server in self.servers:
                server.probe()
                server.watch(pause)
                held.callback(server.close)
            self.capacity = batch_size(config.backend.args) * len(keys) + settings.max_queue
            self.metrics = self._metrics(route.target)
            # A proxy remembers no request, so there is only the disk to erase.
            eraser = Eraser(config.locations, config.capture, route.target, pause, lambda _: None)
            held.callback(eraser.close)
            self.known_routes = known = KnownRoutes(settings, config.drafter, route)
            held.callback(known.close)
            if settings.capture or settings.learn:
                source = Source(route.target, config.revision)
                on_drop = self.metrics.dropped_captures.inc
                self.capture = Capture(config.locations, config.capture, source, on_drop, known)
                held.callback(self.capture.close)
            if config.drafter == CHAMPION:
                self._fleet = self._follow_registry()
                held.callback(self._fleet.close)
                held.callback(self._await_confirmations)
            self._held = held.pop_all()

    def close(self) -> None:
        self._held.close()

    def _metrics(self, model: str) -> Metrics:
        metrics = Metrics(model, self._vllm.scrape if self._vllm else list)
        metrics.gauge(*RUNNING, lambda: self.outstanding)
        metrics.gauge(*REGISTRY_ERRORS, lambda: bool(self._fleet and self._fleet.error))
        metrics.gauge(
            "draftloop:upstreams_down",
            "Servers that fail a replica's probes.",
            lambda: sum(bool(server.fault) for server in self.servers),
        )
        return metrics

    def _follow_registry(self) -> Fleet:
        if self._vllm:
            own = self._vllm.process
            fleet = Fleet.of_replica(self.config, own.url, own.key, lambda: self.place())
        else:
            fleet = Fleet.of_upstreams(self.config)
        fleet.on_swap = self.metrics.swaps.inc
        fleet.sync()
        fleet.start(self.config.serve.poll_seconds)
        return fleet

    @property
    def outstanding(self) -> int:
        return sum(server.outstanding for server in self.servers)

    @property
    def failure(self) -> str | None:
        """Only a replica's own vLLM is mended by replacing the replica."""
        if self._vllm is None:
            return None
        if (status := self._vllm.process.status) is not None:
            return f"vLLM has ended, with status {status}."
        [server], patience = self.servers, self.config.serve.stall_seconds
        if time.monotonic() - server.answered > patience + self.config.serve.poll_seconds:
            return f"vLLM is stuck: it has not answered for {patience:g} s."
        return None

    @property
    def outage(self) -> str | None:
        return self.failure or (NO_SERVER if all(server.fault for server in self.servers) else None)

    def held(self, server: Server) -> Held | None:
        """What a server drafts with now, if that is known."""
        return self._fleet.held(server.url) if self._fleet else None

    def on_trial(self) -> list[Server]:
        """The servers that hold a rival of the champion."""
        trial = CHALLENGER, PREVIOUS
        return [x for x in self.servers if (held := self.held(x)) and held.arm in trial]

    def drafter_since(self, server: Server, held: Held | None) -> tuple[str, int | None]:
        """The kind and version that have drafted since `held` was read. A swap voids the latter."""
        if held is None:
            return UNKNOWN, None
        now = self.held(server)
        return held.kind, held.version if now and now.label == held.label else None

    def store(self, answers: Sequence[Answer], held: Held | None) -> None:
        """Capture a request's answers, once it is known that no swap fell within it."""
        firsts = [answer for answer in answers if not answer.choice]  # as the native engine does
        if self._fleet and held:
            self._unconfirmed.add(unchanged := self._fleet.still_held(held))
            unchanged.add_done_callback(partial(self._confirmed, firsts, held))
        else:
            self._offer(firsts, None, None)

    def _confirmed(self, answers: Sequence[Answer], held: Held, unchanged: Future[bool]) -> None:
        self._offer(answers, *((held.version, held.arm) if unchanged.result() else (None, None)))
        self._unconfirmed.discard(unchanged)

    def _await_confirmations(self) -> None:
        deadline = time.monotonic() + 2 * self.config.serve.poll_seconds + 1
        while self._unconfirmed and time.monotonic() < deadline:
            time.sleep(0.02)

    def _offer(self, answers: Sequence[Answer], version: int | None, arm: str | None) -> None:
        assert self.capture
        for answer in answers:
            own_route = answer.origin.route == self.config.route  # no other has a trial here
            self.capture.offer(Offer(replace(answer, version=version), arm if own_route else None))

    def status(self, route: str | None) -> dict[str, Any]:
        fleet, own = self._fleet, self.config.route
        holding = [held for server in self.servers if (held := self.held(server))]
        usual = min(holding, key=lambda held: held.arm != CHAMPION, default=None)
        routes = {}
        if fleet and (standing := fleet.standing) and route in (None, own):
            routes[own] = {"champion": standing.champion, "challenger": standing.challenger}
        error = fleet.error if fleet else None
        return {
            "route": route or own,
            "drafter": usual.kind if usual else UNKNOWN,
            "version": usual.version if usual else None,
            "error": error and ("The log has the cause." if route else error),
            "routes": routes,
            "upstreams": [] if route else [self._status_of(server) for server in self.servers],
        }

    def _status_of(self, server: Server) -> dict[str, Any]:
        held = self.held(server)
        facts = {"url": server.url, "up": not server.fault, "error": server.fault}
        return facts | {"version": held and held.version, "arm": held and held.arm}
