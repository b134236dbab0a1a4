"""The unattended loop: retrain each route when it is due, and roll the results out."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from draftloop import storage
from draftloop.cluster.logs import FaultLog
from draftloop.cluster.remote import delegate
from draftloop.config import DEFAULT_ROUTE, Config
from draftloop.data.status_records import LearnerRecord, Publisher
from draftloop.data.traffic import Entry, Traffic
from draftloop.data.traffic_files import model_and_route
from draftloop.models.target import Target
from draftloop.pipelines.retention import Sweeper, expire, folder_model
from draftloop.pipelines.retrain import Retrained, Retrainer
from draftloop.registry.checkpoint import learned_from
from draftloop.registry.resolve import open_target
from draftloop.registry.versions import Route
from draftloop.rollout import controller, succession
from draftloop.rollout.fleet import Fleet
from draftloop.rollout.triggers import due, has_risen
from draftloop.rollout.upstreams import UpstreamRollout
from draftloop.train.trainer import Diverged, drafter_kind

log = logging.getLogger(__name__)

_CHECKED = 16  # requests on which the champion's acceptance length is checked
_CHECK_SECONDS = 30
_FIRST_REST, _LONGEST_REST = 3, 360  # polls


def retrain(config: Config) -> Retrained:
    """One cycle now, whatever the triggers say, after any rollout move that is due."""
    drafter_kind(config.training)
    storage.check(config.storage)
    expire(config, authority=True)
    with _upstreams(config) as upstreams:
        route_learner = RouteLearner(config, *open_target(config), upstreams)
        route_learner.roll_out(staying=False)
        result = route_learner.retrain("command", config.delegates)
        deadline = time.monotonic() + config.learn.wait_seconds
        while route_learner.on_trial and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, config.learn.poll_seconds))
            route_learner.roll_out()
    if upstreams and upstreams.fleet.error:
        result = replace(result, error=upstreams.fleet.error)
    if not (result.version and config.learn.wait_seconds):
        return result
    standing = route_learner.route.standing()
    rollout = route_learner.route.facts(result.version).get("rollout")
    return replace(
        result,
        decision=f"{result.decision}; {rollout}" if rollout else result.decision,
        challenger=standing.challenger == result.version,
        champion=standing.champion == result.version,
    )


@contextmanager
def _upstreams(config: Config) -> Iterator[UpstreamRollout | None]:
    """The servers that a command rolls out to. However it ends, it leaves them fit to stay so."""
    if not config.backend.upstreams:
        yield None
        return
    with Fleet.of_upstreams(config) as fleet:
        fleet.check()
        upstreams = UpstreamRollout(fleet, config.learn.poll_seconds)
        try:
            yield upstreams
        finally:
            fleet.stop()
            upstreams.swap(staying=False)


def _cycle(config: Config, trigger: str) -> Retrained:
    return Retrainer(config, *open_target(config)).cycle(trigger)


class RouteLearner:
    """Retrains one route when that is due, and moves its rollout along."""

    def __init__(
        self, config: Config, target: Target, route: Route, upstreams: UpstreamRollout | None = None
    ) -> None:
        self.route, self._config, self._target, self._upstreams = route, config, target, upstreams
        self.fingerprint = target.source.fingerprint
        self._retrainer = Retrainer(config, target, route)
        self._traffic = Traffic(route.store.root, route.name)  # for the rollout's own thread
        self._started, self._rest_until = time.time(), 0.0
        self._checked_at, self._checked_until = -float("inf"), 0.0  # by `_fallen`
        self._fell: int | None = None  # a champion found fallen, and not retrained since
        self._failures, self._divergences, self._stalled = 0, 0, False

    @property
    def on_trial(self) -> bool:
        """Whether there is a trial to wait for. Upstreams are watched only while someone stays."""
        standing = self.route.standing()
        return bool(standing.challenger or (self._upstreams and standing.watch))

    def roll_out(self, staying: bool = True) -> None:
        """Make the moves and swaps that are due. `staying` says that more calls follow soon."""
        entries = self._traffic.entries(self.fingerprint)
        self._advance(entries)
        if self._upstreams:
            self._upstreams.swap(staying)
        # A made-up route must leave nothing behind, not even a chart.
        if self.route.route in (DEFAULT_ROUTE, self._config.route) or self.route.all_facts():
            controller.chart(self.route, entries)

    def _advance(self, entries: Sequence[Entry]) -> None:
        learn, current = self._config.learn, self._traffic.newest_fingerprint() == self.fingerprint
        succession.advance(self.route, learn.approval)
        evidence = self._upstreams.evidence(entries) if self._upstreams else entries
        controller.advance(self.route, evidence, self._target.source if current else None, learn)

    def retrain(self, trigger: str, elsewhere: bool = False) -> Retrained:
        recipe = self._config.training
        rate = recipe.rate_for(self._target.shape.hidden)
        gentler = replace(recipe, learning_rate=rate / 4**self._divergences)
        self._retrainer.config = replace(self._config, training=gentler)
        succession.advance(self.route, self._config.learn.approval)
        try:
            if elsewhere:
                result = delegate(self._retrainer.config, "retrain", _cycle, trigger)
            else:
                result = self._retrainer.cycle(trigger)
        except Diverged:
            self._divergences = min(2, self._divergences + 1)
            raise
        if result.version:
            self._divergences, self._fell = 0, None
            log.info("Version %d of %s: %s.", result.version, self.route, result.decision)
            self._advance(self._retrainer.entries())
            controller.prune(self.route, self._config.learn.keep_versions)
            expire(self._config, authority=True)  # it has rebuilt samples
            result = replace(result, champion=self.route.champion() == result.version)
        return result

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._rest_until

    def retrain_if_due(self) -> None:
        """Retrain if a trigger fires. After a failure, back off for twice as long each time."""
        polls = min(_LONGEST_REST, _FIRST_REST * 2**self._failures)
        try:
            trigger = self._trigger()
            result = self.retrain(trigger) if trigger else None
            self._failures, polls = 0, _FIRST_REST if result and not result.version else 0
        except Exception:
            self._failures += 1
            raise
        finally:
            self._rest_until = time.monotonic() + polls * self._config.learn.poll_seconds
        if result:
            if not result.version and not self._stalled:
                log.info("A retrain of %s is due, and is %s.", self.route, result.decision)
            self._stalled = not result.version

    def _trigger(self) -> str | None:
        settings, standing = self._config.learn, self.route.standing()
        if standing.challenger or standing.pinned:
            return None
        if succession.needs_successor(self.route):
            return "forget"
        tried = succession.tried_until(self.route)
        fresh = [entry for entry in self._retrainer.entries() if entry.created > tried]
        if fresh and self._weights_changed(standing.champion):
            return "weights"
        waited = time.time() - (tried or self._started)
        facts = self.route.facts(standing.champion) if standing.champion else {}
        newest = float(facts.get("data_until", 0)) == tried  # no later retrain has found less
        cheap = due(fresh, waited, False, settings, newest and has_risen(facts, settings))
        return cheap or due(fresh, waited, self._fallen(standing.champion, fresh), settings)

    def _weights_changed(self, champion: int | None) -> bool:
        """Whether the champion learned from other weights, and no later version from these."""
        since = [facts for v, facts in self.route.all_facts().items() if champion and v >= champion]
        return bool(since) and not any(learned_from(facts, self._target.source) for facts in since)

    def _fallen(self, champion: int | None, fresh: Sequence[Entry]) -> bool:
        """Whether the champion's acceptance has fallen. It replays: load lowers live figures."""
        settings = self._config.learn
        unseen = [entry for entry in fresh if entry.created > self._checked_until]
        soon = time.monotonic() - self._checked_at < _CHECK_SECONDS
        if not champion or self._fell == champion or len(unseen) < _CHECKED or soon:
            return champion is not None and self._fell == champion
        self._checked_at, self._checked_until = time.monotonic(), unseen[-1].created
        promised = float(self.route.facts(champion).get("tokens_per_step", 0))
        found = self._retrainer.acceptance_length(champion, unseen[-_CHECKED:])
        fallen = found is not None and found < (1 - settings.fall) * promised
        self._fell = champion if fallen else None
        return fallen


class Learner:
    """Runs a route learner for each of a target's routes that has traffic. No fault ends it."""

    def __init__(self, config: Config) -> None:
        drafter_kind(config.training)
        self.fault_log = FaultLog()
        self._config, (self._target, self._route) = config, open_target(config)
        self._fingerprints = {self._target.source.fingerprint}  # that have been looked into
        self._model = folder_model(self._route.target)
        self._route_learners: dict[str, RouteLearner] = {}
        self._listing = threading.Lock()
        self._upstreams: UpstreamRollout | None = None
        if config.backend.upstreams:
            fleet = Fleet.of_upstreams(config)
            self._upstreams = UpstreamRollout(fleet, config.learn.poll_seconds)

    def start(self) -> None:
        """Start rollout, retraining and retention on a thread each, so none waits for another."""
        threading.Thread(target=self._repeat, args=(self.roll_out,), daemon=True).start()
        threading.Thread(target=self._retrain_at_low_priority, daemon=True).start()
        own = self._config  # this node may have no replica to apply retention
        Sweeper(own.locations, own.capture, own.target, own.serve.poll_seconds).start()
        record = _record(own, self._route, None if own.backend.native else own.route)
        Publisher(self._route.store.root, lambda: record)

    def roll_out(self) -> None:
        for route_learner in self._current():
            with self.fault_log.survived(f"The rollout of {route_learner.route}"):
                route_learner.roll_out()

    def retrain_where_due(self) -> None:
        for route_learner in self._current():
            if not route_learner.resting:
                with self.fault_log.survived(f"Retraining {route_learner.route}"):
                    route_learner.retrain_if_due()

    def _current(self) -> list[RouteLearner]:
        with self._listing, self.fault_log.survived("Listing the routes"):
            named = {model_and_route(x.folder.name): x for x in Traffic.all(self._route.store.root)}
            ours = {name: x for (model, name), x in named.items() if model == self._model}
            if not self._config.backend.native:  # a server holds one drafter, for one route
                ours = {name: x for name, x in ours.items() if name == self._config.route}
            self._route_learners = {k: x for k, x in self._route_learners.items() if k in ours}
            for name, traffic in ours.items():
                self._notice_new_weights(traffic.newest_fingerprint())
                if name not in self._route_learners:
                    self._route_learners[name] = RouteLearner(
                        self._config, self._target, self._route.sibling(name), self._upstreams
                    )
        return list(self._route_learners.values())

    def _notice_new_weights(self, served: str | None) -> None:
        """Reload the target if a replica, started after this process, has found other weights."""
        if served and served not in self._fingerprints:
            target = open_target(self._config)[0]
            self._fingerprints.add(served)
            if target.source.fingerprint != self._target.source.fingerprint:
                log.info(
                    "The weights of %s have changed. Learning starts again.", self._route.target
                )
                self._target, self._route_learners = target, {}
                self._fingerprints = {served, target.source.fingerprint}

    def _retrain_at_low_priority(self) -> None:
        lower_priority()
        self._repeat(self.retrain_where_due)

    def _repeat(self, task: Callable[[], None]) -> None:
        while True:
            time.sleep(self._config.learn.poll_seconds)
            task()


def _record(config: Config, route: Route, only: str | None) -> LearnerRecord:
    learn = config.learn
    settings = learn.new_tokens, learn.period_seconds, learn.canary_requests
    return LearnerRecord(route.target, only, time.time(), *settings)


def retrain_every(config: Config, report: Callable[[Retrained], None]) -> None:
    """Retrain every `learn.every_seconds`, and roll out in between. Each reloads the target."""
    drafter_kind(config.training)
    storage.check(config.storage)
    with _upstreams(config) as upstreams:
        if upstreams:  # so that they also follow the registry during a retrain
            upstreams.fleet.start(config.learn.poll_seconds)
        _retrain_for_ever(config, upstreams, report)


def _retrain_for_ever(
    config: Config, upstreams: UpstreamRollout | None, report: Callable[[Retrained], None]
) -> None:
    fault_log = FaultLog()
    route_learner = RouteLearner(config, *open_target(config), upstreams)
    Sweeper(config.locations, config.capture, config.target, config.serve.poll_seconds).start()
    record = replace(_record(config, route_learner.route, config.route), next_retrain=time.time())
    with closing(Publisher(route_learner.route.store.root, lambda: record)):
        while True:
            next_one = time.monotonic() + (config.learn.every_seconds or 0)
            record = replace(record, next_retrain=time.time() + next_one - time.monotonic())
            with fault_log.survived("Retraining"):
                target, route = open_target(config)
                if target.source.fingerprint != route_learner.fingerprint:
                    route_learner = RouteLearner(config, target, route, upstreams)
                route_learner.roll_out()
                report(route_learner.retrain("period", config.delegates))
            while (left := next_one - time.monotonic()) > 0:
                time.sleep(min(left, config.learn.poll_seconds))
                with fault_log.survived("The rollout"):
                    route_learner.roll_out()


def lower_priority() -> None:
    """Take the lowest CPU priority: on Linux for this thread and its own, elsewhere for all."""
    with suppress(OSError):
        os.nice(19)
