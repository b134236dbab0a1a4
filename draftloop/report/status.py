"""The present state of each route, from the registry, the traffic and the status records."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from draftloop.config import LearnConfig, target_name
from draftloop.data.status_records import (
    LearnerRecord,
    Record,
    ReplicaRecord,
    RetrainRecord,
    read_records,
)
from draftloop.data.traffic import Entry, Traffic
from draftloop.data.traffic_files import model_and_route
from draftloop.pipelines.retention import folder_model
from draftloop.registry.chains import Chain, recorded_chains
from draftloop.registry.standing import Standing
from draftloop.registry.store import Store
from draftloop.registry.versions import Event, Route, Version, find_routes
from draftloop.rollout.meter import stored_intervals
from draftloop.rollout.policy import TrialEvidence, evidence_so_far
from draftloop.rollout.statistics import Evidence
from draftloop.rollout.succession import tried_until

R = TypeVar("R", bound=Record)


@dataclass(frozen=True)
class Replica:
    """What one replica drafts with on a route."""

    name: str
    drafter: str | None  # the kind. A replica tells it only for its server's own route
    version: int | None
    challenger: int | None
    upstreams: list[dict[str, Any]]
    error: str | None


@dataclass(frozen=True)
class Captured:
    requests: int
    tokens: int
    new_requests: int  # that no retrain has tried to learn from
    new_tokens: int


@dataclass(frozen=True)
class NextRetrain:
    """A retrain is due after that many more tokens or seconds, whichever comes first."""

    tokens_left: int | None
    seconds_left: float | None


@dataclass(frozen=True)
class RouteStatus:
    target: str
    route: str
    pinned: bool
    replicas: list[Replica]
    captured: Captured | None
    next_retrain: NextRetrain | None  # None if no learning loop runs
    retrain: RetrainRecord | None
    trials: list[TrialEvidence]
    versions: list[Version]
    events: list[Event]
    chains: dict[str, Chain] = field(default_factory=dict)  # of the champion's exports, by format


class StatusReader:
    """Reads the routes' status. Each trace file is read once, however often it is asked."""

    def __init__(
        self, store: Store, target: str | None, route: str | None, learn: LearnConfig | None
    ) -> None:
        """`learn` holds where no loop states its settings. With None, no traffic is read."""
        self._store, self._target, self._route, self._learn = store, target, route, learn
        self._traffic: dict[str, Traffic] = {}

    def read(self) -> list[RouteStatus]:
        records = read_records(self._store.root, now := time.time())
        return [self._status(name, route, records, now) for name, route in self._routes(records)]

    def _routes(self, records: Sequence[Record]) -> list[tuple[str, Route]]:
        """The routes that have versions, a process or traffic, each with its name in the home."""
        store = self._store
        named = [Route(store, x.target, x.route) for x in records if x.route]
        routes = {route.name: route for route in named + find_routes(store)}
        targets = {folder_model(x.target): x.target for x in routes.values()}
        targets |= {folder_model(self._target): target_name(self._target)} if self._target else {}
        for traffic in Traffic.all(store.root) if self._learn else ():
            model, slug = model_and_route(name := traffic.folder.name)
            self._traffic.setdefault(name, traffic)
            routes.setdefault(
                name, Route(store, targets.get(model, model.replace("--", "/")), slug)
            )
        target = self._target and target_name(self._target)
        return [
            (name, route)
            for name, route in sorted(routes.items())
            if target in (None, route.target) and self._route in (None, route.route)
        ]

    def _status(
        self, name: str, route: Route, records: Sequence[Record], now: float
    ) -> RouteStatus:
        def own(kind: type[R]) -> list[R]:
            return [x for x in records if isinstance(x, kind) and x.target == route.target]

        standing = route.standing()
        learner = next((x for x in own(LearnerRecord) if x.route in (None, route.route)), None)
        captured, due, trials = None, None, []
        if self._learn:
            entries, tried = self._entries(name), tried_until(route)
            captured = _captured(entries, tried)
            due = _next_retrain(learner, captured, tried, now) if learner else None
            wanted = (learner or self._learn).canary_requests
            trials = evidence_so_far(standing, _evidence(route, standing, entries), wanted)
        replicas = [_replica(x, route.route) for x in own(ReplicaRecord)]
        return RouteStatus(
            target=route.target,
            route=route.route,
            pinned=standing.pinned,
            replicas=sorted(filter(None, replicas), key=lambda replica: replica.name),
            captured=captured,
            next_retrain=due,
            retrain=next((x for x in own(RetrainRecord) if x.route == route.route), None),
            trials=trials,
            versions=route.versions(),
            events=route.events(),
            chains=recorded_chains(route.facts(standing.champion)) if standing.champion else {},
        )

    def _entries(self, name: str) -> list[Entry]:
        traffic = self._traffic.get(name)
        fingerprint = traffic and traffic.newest_fingerprint()
        return traffic.entries(fingerprint) if traffic and fingerprint else []


def _replica(record: ReplicaRecord, route: str) -> Replica | None:
    loaded, facts = record.routes.get(route, {}), (record.upstreams, record.error)
    if route == record.route:
        return Replica(
            record.name, record.drafter, record.version, loaded.get("challenger"), *facts
        )
    if not any(loaded.values()):
        return None
    return Replica(record.name, None, loaded["champion"], loaded["challenger"], *facts)


def _captured(entries: Sequence[Entry], tried: float) -> Captured:
    fresh = [entry for entry in entries if entry.created > tried]
    tokens = (sum(entry.tokens for entry in part) for part in (entries, fresh))
    return Captured(len(entries), next(tokens), len(fresh), next(tokens))


def _next_retrain(
    learner: LearnerRecord, captured: Captured, tried: float, now: float
) -> NextRetrain:
    if learner.next_retrain is not None:
        return NextRetrain(None, max(0, learner.next_retrain - now))
    seconds = max(0, (tried or learner.started) + learner.period_seconds - now)
    tokens = max(0, learner.new_tokens - captured.new_tokens)
    return NextRetrain(tokens, seconds if captured.new_requests else None)


def _evidence(route: Route, standing: Standing, entries: Sequence[Entry]) -> Sequence[Evidence]:
    """The traces, or else what was read from the servers' /metrics, as the rollout goes by."""
    proxied = any(x.arm and x.created >= standing.trial_since for x in entries)
    return stored_intervals(route) if standing.on_servers and not proxied else entries
