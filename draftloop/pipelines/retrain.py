"""One cycle on captured traffic: train from the champion, score, gate, register.

Nothing in the registry changes before the last step, so a cycle can be killed at any point.
"""

import logging
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import Timeout

from draftloop import storage
from draftloop.cluster.remote import target_loader
from draftloop.config import Config
from draftloop.data.activity import Courtesy
from draftloop.data.hidden_states import hidden_states, within
from draftloop.data.retention import RETRAIN_GIB
from draftloop.data.samples import Samples, apart_from_validation, holds_samples, write_samples
from draftloop.data.traces import read_traces
from draftloop.data.traffic import Entry, Traffic
from draftloop.data.traffic_files import RETRAIN_LOCK, retrain_folder, samples_file
from draftloop.drafters.base import Drafter, Metrics, Sample
from draftloop.engine.replay import tokens_per_step
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.pipelines.chains import first_answers, score_chains
from draftloop.pipelines.evaluation import Contender, Scores
from draftloop.pipelines.gate import Decision, Margins, gate
from draftloop.pipelines.retrain_stages import Stages
from draftloop.pipelines.runtime import Runtime, ServerRuntime, runtime_of
from draftloop.pipelines.training_set import TrainingSet, choose_traces
from draftloop.pipelines.verdict import undo_training
from draftloop.registry.chains import chain_facts
from draftloop.registry.checkpoint import load_drafter, save_drafter, target_facts
from draftloop.registry.lineage import Lineage, Lineages
from draftloop.registry.runs import Run, close_abandoned_run, open_run
from draftloop.registry.versions import Route
from draftloop.rollout.controller import GATED
from draftloop.rollout.succession import SUCCESSOR, Place, champions, clean_versions
from draftloop.rollout.taint import ensure_record, sources
from draftloop.storage.home import make_folder
from draftloop.train.trainer import Job, first_taps, settled, total_steps, train

if TYPE_CHECKING:
    from draftloop.train.ray_train import RayWorkers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Retrained:
    target: str
    route: str
    decision: str
    version: int | None = None  # None if nothing was trained
    parent: int | None = None
    tokens_per_step: float | None = None
    challenger: bool = False
    champion: bool = False  # by the end of any wait for its trial
    error: str | None = None  # why an upstream may not hold its version


@dataclass(frozen=True)
class Baseline:
    """What a retrain starts from, and what the result must beat. None is no trained drafter."""

    start: tuple[Place, Drafter] | None
    rival: tuple[Place, Drafter] | None
    replaces: Place | None = None  # the tainted version that serves the route


class Retrainer:
    """Retrains one route's drafter. `cycle` is the entry point."""

    def __init__(self, config: Config, target: Target, route: Route) -> None:
        self.config, self.target, self.route = config, target, route
        self.traffic = Traffic(route.store.root, route.name)
        self._folder = retrain_folder(config.home, route.name)
        self._marker = route.store.root / "work" / route.name / "retrain_run"
        self._courtesy = Courtesy(config.home)
        self._runtime = Runtime(route, target)  # read again for each piece of work
        self._stages = Stages(route)

    def entries(self) -> list[Entry]:
        return self.traffic.entries(self.target.source.fingerprint)

    def cycle(self, trigger: str) -> Retrained:
        with self._workspace():
            standing, settings = self.route.standing(), self.config.learn
            if standing.pinned:
                return self._waiting("the champion is pinned")
            if standing.challenger:
                return self._waiting(f"version {standing.challenger} is still the challenger")
            self._read_runtime()
            served = next(champions(self.route), None)
            tainted = served is not None and served.tainted
            # What starts afresh has yet to learn what the champion did.
            champion = standing.champion
            continues = champion and not tainted and self._runtime.fits(champion, self.route)
            facts = self.route.facts(champion) if champion and continues else {}
            since, token_bytes = float(facts.get("data_until", 0)), 8 * self.target.shape.hidden
            most_tokens = max(RETRAIN_GIB, self.config.capture.lessons_gib) * 2**30 / token_bytes
            entries = self.traffic.lasting(self.entries(), self.config.capture)
            training_set = choose_traces(entries, since, settings, most_tokens)
            if not training_set.new or len(training_set.recent) < settings.least_answers:
                return self._waiting(
                    f"of the new requests, {len(training_set.new)} are for training and "
                    f"{len(training_set.recent)} held out; the gate needs {settings.least_answers}"
                )
            with self._stages.published(trigger):
                return self._attempt(training_set, champion, trigger)

    def _read_runtime(self) -> None:
        self._runtime = runtime_of(self.route, self.target)
        if not (self.config.backend.native or isinstance(self._runtime, ServerRuntime)):
            raise UserError(
                f"No server of {self.route} has said what it drafts, so no version can be made to "
                "fit. Start one with the command that `draftloop export starter DIR` prints."
            )
        self._runtime.check()

    def _attempt(self, training_set: TrainingSet, champion: int | None, trigger: str) -> Retrained:
        baseline, learn = self._baseline(), self.config.learn
        parent, start = baseline.start or (None, None)
        rival = baseline.rival[1] if baseline.rival else self._runtime.untrained()
        ancestor = ensure_record(*parent, parent.route.facts(parent.version)) if parent else None
        facts = self._facts(baseline, training_set, champion, trigger)
        settings = {f"learn.{key}": value for key, value in asdict(learn).items()}
        margins = Margins(learn.least_answers, learn.least_gain, learn.most_forgetting)
        with open_run(self.route, "retrain", facts | settings, self._marker) as run:
            checkpoint = self._train(baseline.start, training_set, run)
            candidate = load_drafter(checkpoint, self.target)
            first = first_answers(iter(self.samples(training_set.recent, candidate.taps)))
            # From another copy, since scoring packs any part that the two would share.
            published = None if start else load_drafter(checkpoint, self.target).as_published()
            ours, theirs, *untrained = self._score(training_set, candidate, rival, published)
            if untrained and tokens_per_step(ours.recent) < tokens_per_step(untrained[0].recent):
                undo_training(checkpoint, self.target)
                [ours] = untrained
            decision = gate(ours, theirs, margins)
            if decision.passed:
                unpacked, pause = load_drafter(checkpoint, self.target), self._courtesy.give_way
                facts |= chain_facts(score_chains(unpacked, first, ours.recent, pause))
            self._stages.begin("registering")

            speed, rival_speed = tokens_per_step(ours.recent), tokens_per_step(theirs.recent)
            run.log(speeds := {"tokens_per_step": speed, "rival_tokens_per_step": rival_speed})
            facts |= {"kind": candidate.kind, "decision": decision, **speeds}
            passed = SUCCESSOR if baseline.replaces else GATED
            facts["stage"] = passed if decision.passed else decision.outcome
            facts |= self._runtime.add_export(checkpoint)
            facts["lineage"] = self._record_lineage(training_set, ancestor)
            version = self.route.register(checkpoint, run.id, facts)
        return Retrained(
            self.route.target,
            self.route.route,
            str(decision),
            version,
            parent.version if parent else None,
            speed,
            decision.passed and not baseline.replaces,
        )

    def _facts(
        self, baseline: Baseline, training_set: TrainingSet, champion: int | None, trigger: str
    ) -> dict[str, object]:
        """The new version's tags that are known before training."""
        parent, rival = (pair[0] if pair else None for pair in (baseline.start, baseline.rival))
        own_rival = rival.version if rival and rival.route is self.route else None
        facts: dict[str, object] = {
            "parent": parent and parent.version,
            "parent_route": parent and parent.route.route,
            "compared_with": own_rival if baseline.replaces else champion,
            **target_facts(self.target.source),
            "trigger": trigger,
            "data": f"{len(training_set.new)} new and {len(training_set.replay)} older requests",
            "data_until": training_set.until,
        }
        if baseline.replaces:
            facts |= {"replaces": baseline.replaces, "fallback": own_rival}
        return facts

    def _baseline(self) -> Baseline:
        """Start from the drafter that serves the route, unless it learned from forgotten text."""
        served = self._first_usable(champions(self.route))
        replaces = next(champions(self.route), None)
        if not any(place and place.tainted for place in (replaces, served and served[0])):
            return Baseline(served, served)
        start = self._first_usable(clean_versions(self.route))
        rival = self._first_usable(clean_versions(self.route, once_champions=True))
        return Baseline(start, rival, replaces)

    def _first_usable(self, places: Iterable[Place]) -> tuple[Place, Drafter] | None:
        for place in places:
            if (drafter := self._runtime.usable(place.version, place.route)) is not None:
                return place, drafter
        return None

    def _train(
        self, origin: tuple[Place, Drafter] | None, training_set: TrainingSet, run: Run
    ) -> Path:
        recipe, learn, checkpoint = self.config.training, self.config.learn, None
        parent, start = origin or (None, None)
        if start is None:
            recipe = self._runtime.recipe(recipe)
            recipe = settled(recipe, recipe.kind, self.target)
            taps = first_taps(recipe, self.target)
        else:
            recipe, taps = replace(recipe, epochs=learn.epochs, steps=None), start.taps
            save_drafter(start, checkpoint := self._folder / "start", exact=True)
        # The new traces come first, and validation must leave some of them to learn from.
        recipe = replace(recipe, validation=min(recipe.validation, len(training_set.new) // 2))
        entries = training_set.repeated if start else training_set.training
        rows = apart_from_validation([x.split_key for x in entries], recipe.validation)
        # DeepSpeed needs the same operations on every worker, and branches would vary them.
        branching = [] if recipe.deepspeed else self._drafted_by(parent, training_set.new)
        samples = self.samples([entries[row] for row in rows], taps, branching)
        steps = total_steps(samples, recipe)
        if start and not (recipe.average or recipe.deepspeed):  # a short run's end forgets most
            recipe = replace(recipe, average=min(1, learn.average_steps / steps))
        job = Job(samples, recipe, self._folder / "train", checkpoint, learn.focus, self._courtesy)
        job = replace(job, vocabulary=self._runtime.vocabulary)
        with self._workers() as workers, self._stages.counted("training", steps) as update:

            def on_step(step: int, metrics: Metrics) -> None:
                update(step)
                if step % 10 == 1 or step == steps:
                    run.log(metrics, step)

            return train(self.target, job, on_step, workers)

    def _drafted_by(self, parent: Place | None, entries: Sequence[Entry]) -> list[Entry]:
        """Those that `parent` or no version drafted: others' drafts are outside its lineage.

        A trace has a version's number and not its route. So the number must be no other route's,
        unless this route had a version of its own before `parent`.
        """
        versions: set[int | None] = {None}
        if parent:
            others = (x for x in self.route.with_fallback() if x.route != parent.route.route)
            own_line = parent.route.facts(parent.version).get("parent_route") == self.route.route
            if own_line or not any(parent.version in route.all_facts() for route in others):
                versions.add(parent.version)
        return [entry for entry in entries if entry.version in versions]

    @contextmanager
    def _workers(self) -> Iterator["RayWorkers | None"]:
        """Ray Train's workers, if the settings ask for several or for DeepSpeed, and they fit.

        Captured text stays in this node's home. So with a bucket, where every node has a home of
        its own, the workers run on this node.
        """
        config = replace(
            self.config, target=self.route.target, revision=self.target.source.revision
        )
        if config.stages.train.workers == 1 and not config.training.deepspeed:
            yield None
            return
        from draftloop.cluster import connection, placement, resources
        from draftloop.train.ray_train import RayWorkers

        with connection.connect(config.cluster, config.home, "retrain", False) as private:
            placement.check_nodes(config.cluster, config.locations, config.model_folders)
            [need] = resources.needs_of(config.stages, config.engine, ["train"], private)
            load = target_loader(config, "train")
            workers = RayWorkers(load, config.cluster, [need], self.route.store.shared)
            share_a_gpu = need.workers > 1 and need.each.gpus % 1
            # Replicas may hold the room for good, so waiting for it could stop all learning.
            if not (fit := not share_a_gpu and workers.have_room()):
                log.warning("There is no room for %s, so the retrain runs in one process.", need)
            yield workers if fit else None

    def _score(
        self, training_set: TrainingSet, candidate: Drafter, *others: Drafter | None
    ) -> list[Scores]:
        held_out, contenders = (training_set.recent, training_set.older), []
        for drafter in (candidate, *filter(None, others)):
            taps = (drafter if drafter.trainable else candidate).taps
            contenders.append(Contender(drafter, *(self.samples(x, taps) for x in held_out)))
        total, done = len(contenders) * sum(map(len, held_out)), count(1)
        with self._stages.counted("scoring", total) as update:

            def counted(samples: Iterable[Sample]) -> Iterator[Sample]:
                for sample in samples:
                    yield sample
                    update(next(done))

            return self._compare(
                *(Contender(x.drafter, counted(x.recent), counted(x.older)) for x in contenders)
            )

    def _compare(self, *contenders: Contender) -> list[Scores]:
        scorer = self._runtime.scorer(self.config.engine, self._courtesy.give_way)
        return scorer.compare(*contenders)

    def samples(
        self, entries: Sequence[Entry], taps: tuple[int, ...], branching: Sequence[Entry] = ()
    ) -> Samples:
        """Those traces' samples, rebuilding any that are not cached. Only some bring branches."""
        missing = []
        for file in dict.fromkeys(entry.file for entry in entries):
            if holds_samples(cached := self._samples_file(file, taps)):
                os.utime(cached)  # so that the cache drops others first
            else:
                missing.append(file)
        if missing:
            self._rebuild(missing, taps)
        places, wanted = (
            [(self._samples_file(entry.file, taps), entry.row) for entry in some]
            for some in (entries, branching)
        )
        return Samples(places, set(wanted))

    def _rebuild(self, files: Sequence[Path], taps: tuple[int, ...]) -> None:
        """Make the samples that the replicas did not hand over, or that the cache has dropped."""
        engine, extractor = self.config.engine, self.config.backend.extractor
        with (
            self._stages.counted("computing hidden states", len(files)) as update,
            closing(hidden_states(self.target, engine, extractor, taps)) as states,
        ):
            for done, file in enumerate(files, 1):
                rebuilt = []
                cut = states.context, self.target.source.image_token
                for sample in states.samples(within(x, *cut) for x in read_traces(file)):
                    rebuilt.append(sample)
                    self._courtesy.give_way()
                with self.traffic.lock():
                    if file.exists():  # it may have been forgotten meanwhile
                        write_samples(self._samples_file(file, taps), rebuilt)
                update(done)

    def _samples_file(self, traces: Path, taps: tuple[int, ...]) -> Path:
        """Where a trace file's samples are cached. With a bucket, that is in the workspace."""
        beside = samples_file(traces, taps)
        return self._folder / beside.name if self.route.store.shared else beside

    def acceptance_length(self, version: int, entries: Sequence[Entry]) -> float | None:
        """A version's tokens per step on those requests, between cycles. None if it is refused."""
        self._runtime = runtime_of(self.route, self.target)
        if (drafter := self._runtime.usable(version, self.route)) is None:
            return None
        with self._workspace() if self.route.store.shared else nullcontext():
            [scores] = self._compare(Contender(drafter, self.samples(entries, drafter.taps)))
        return tokens_per_step(scores.recent)

    def _record_lineage(self, training_set: TrainingSet, ancestor: str | None) -> str:
        """Store the lineage and return its key. A `forget` either comes first, or finds it."""
        records, key = Lineages(self.route.store.root), uuid.uuid4().hex
        traces = sources(key, training_set.training)
        with records.lock():
            kept = {entry.id for entry in self.entries()}
            if not traces.keys() <= kept or (ancestor and records.tainted(ancestor)):
                raise UserError(
                    "Some of what it learned from was deleted during training, so it is discarded."
                )
            records.write(key, Lineage(self.route.name, training_set.until, ancestor, traces))
        return key

    def _waiting(self, reason: str) -> Retrained:
        return Retrained(self.route.target, self.route.route, str(Decision("waiting", reason)))

    @contextmanager
    def _workspace(self) -> Iterator[None]:
        with ExitStack() as held:
            try:  # retention takes these for a moment, to see whether a retrain is running
                held.enter_context(self.traffic.retraining(1 + storage.lock_lingers(self._marker)))
                if self.route.store.shared:  # the folder is on this node, and so is its lock
                    work = make_folder(self.config.home, "work", self.route.name)
                    held.enter_context(storage.locked(work / RETRAIN_LOCK, 5))
            except Timeout:
                raise UserError(f"Another retrain is running for {self.route}.") from None
            close_abandoned_run(self.route.store, self._marker)
            storage.delete_folder(self._folder)  # a killed retrain's
            held.callback(shutil.rmtree, self._folder, ignore_errors=True)
            held.callback(self._marker.unlink, missing_ok=True)
            yield
