"""From prompts to a registered drafter: generate, train, gate, register."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import Timeout

from draftloop import storage
from draftloop.cluster import connection
from draftloop.cluster.placement import await_room, check_nodes, check_room
from draftloop.cluster.remote import delegate
from draftloop.cluster.resources import Need, needs_of
from draftloop.config import Config
from draftloop.data.samples import Samples, Texts, split, trim_cache
from draftloop.drafters.base import Drafter, Metrics, Narrowed
from draftloop.engine.replay import Acceptance, acceptance_by_position, tokens_per_step
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.pipelines.corpus import Corpus, digest, prepare
from draftloop.pipelines.evaluation import Scorer
from draftloop.pipelines.gate import Decision, gate
from draftloop.pipelines.generate import generate
from draftloop.pipelines.kind_selection import Trial, audition, candidates
from draftloop.pipelines.progress import progress
from draftloop.registry.checkpoint import load_drafter
from draftloop.registry.outage import patiently
from draftloop.registry.resolve import open_target, usable_version
from draftloop.registry.runs import Run, open_run
from draftloop.registry.versions import Route
from draftloop.storage.home import make_folder, make_home, remove_partial_files, replacing
from draftloop.train.hidden_states import Streamed, hidden_state_workers
from draftloop.train.ray_train import train
from draftloop.train.trainer import AUTO, drafter_kind, settled, total_steps
from draftloop.train.zero import read_deepspeed_config


@dataclass(frozen=True)
class Distilled:
    target: str
    route: str
    version: int
    kind: str
    champion: bool
    decision: str
    tokens_per_step: float
    acceptance_by_position: list[float]
    run_id: str
    audition: dict[str, float] = field(default_factory=dict)  # expected tokens per second, by kind


@dataclass(frozen=True)
class Verdict:
    answers: list[Acceptance]  # the candidate's
    budget: int
    rival: int | None  # the champion at the time
    decision: Decision

    @property
    def scores(self) -> dict[str, float]:
        return {"tokens_per_step": tokens_per_step(self.answers), "budget": self.budget}


@dataclass(frozen=True)
class Generated:
    target: str
    route: str
    prompts: int
    folder: str  # of the traces


def distill(config: Config, promote: bool = True) -> Distilled:
    with _prepared(config) as (config, target, route, corpus):
        parts = config.training.deepspeed and config.stages.train.workers  # of a ZeRO checkpoint
        recipe = _without(config.training, "checkpoint_seconds"), parts
        attempt = _work(route) / digest(corpus.digest, corpus.held_out_key, recipe)
        parameters = _parameters(config, target, corpus)
        name = f"distill-{config.training.kind}"
        with open_run(route, name, parameters, attempt / "run_id") as run:
            with connection.connect(
                config.cluster, config.home, "distill", config.streams_taps
            ) as private:
                training_stages = ["train", "taps"] if config.streams_taps else ["train"]
                answering, learning = _needs(config, private, ["generate"], training_stages)
                _generate(config, corpus, answering)
                await_room(config.cluster, learning)
                with _samples(config, corpus, learning) as (training, held_out, scored):
                    kinds, views = candidates(config.training, target), (training, held_out)
                    hold = partial(audition, config, target, kinds, views, corpus.taps, learning[0])
                    speeds = _audition(hold, attempt, run) if config.training.kind == AUTO else {}
                    kind = next(iter(speeds or kinds))
                    config = replace(config, training=settled(config.training, kind, target))
                    samples = Narrowed(training, kinds[kind], corpus.taps)
                    candidate = _train(config, samples, attempt / "train", learning, run)
            patiently("Scoring", route.champion)  # here, since a worker's warnings are not shown
            verdict = delegate(config, "evaluate", _judge, candidate, scored, corpus.taps)
            parameters["training.kind"] = kind
            _log_scores(run, verdict)
            with storage.fetched(candidate) as folder:
                register = partial(_register, folder, verdict, route, run.id, parameters, promote)
                result = patiently("Registration", register)
        storage.delete_folder(attempt)  # until now, a stopped run finds its version again
        trim_cache(config.home / "lessons" / route.name, config.distill.lesson_cache_gib * 2**30)
    return replace(result, audition=speeds)


def generate_only(config: Config) -> Generated:
    """The first stage. A later `distill` with the same prompts and settings finds the answers."""
    with _prepared(config) as (config, _, route, corpus):
        with connection.connect(
            config.cluster, config.home, "generate", config.streams_taps
        ) as private:
            _generate(config, corpus, *_needs(config, private, ["generate"]))
        return Generated(
            route.target, route.route, corpus.size, str(corpus.shards[0].traces.parent)
        )


@contextmanager
def _prepared(config: Config) -> Iterator[tuple[Config, Target, Route, Corpus]]:
    """Every setting and prompt checked, and the route's lock held."""
    _check_recipe(config)
    storage.check(config.storage)
    target, route = open_target(config)
    # Workers run in other folders, and by then the hub's name may stand for other weights.
    config = replace(config, target=route.target, revision=target.source.revision)
    kinds = candidates(config.training, target)
    if config.training.kind == AUTO:
        config = replace(config, training=replace(config.training, candidates=tuple(kinds)))
    taps = tuple(sorted({tap for own in kinds.values() for tap in own}))
    with _workspace(route) as scratch:
        corpus = prepare(config, target, route.name, taps, scratch)
        _check_disk(config, corpus)
        yield config, target, route, corpus


def _check_recipe(config: Config) -> None:
    drafter_kind(config.training)
    read_deepspeed_config(config.training)
    if (workers := config.stages.train.workers) > config.training.batch_size:
        raise UserError(f"training.batch_size: it must give a sample to each of {workers} workers.")


def _needs(config: Config, private: bool, *phases: list[str]) -> list[list[Need]]:
    """For each phase, so that a later one cannot be refused after hours of an earlier one."""
    check_nodes(config.cluster, config.locations, config.model_folders)
    needs = [needs_of(config.stages, config.engine, stages, private) for stages in phases]
    for together in needs + (
        [needs_of(config.stages, config.engine, ["evaluate"], private)] if config.delegates else []
    ):
        check_room(config.cluster, together)
        if together[0].stage == "train" and together[0].workers > 1 and together[0].each.gpus % 1:
            raise UserError(f"{together[0]}: several workers need a whole GPU each.")
    return needs


def _generate(config: Config, corpus: Corpus, needs: list[Need]) -> None:
    if not all(shard.ready for shard in corpus.shards):
        await_room(config.cluster, needs)
    generate(config, corpus, *needs)


@contextmanager
def _samples(
    config: Config, corpus: Corpus, needs: list[Need]
) -> Iterator[tuple[Any, Any, Samples | Texts]]:
    """Those for training, those held out, and the latter in a form that outlasts the block."""
    training, held_out = split((shard.traces for shard in corpus.shards), corpus.held_out_key)
    if not (training and held_out):
        raise UserError("Too few answers are longer than one token: there is nothing to draft.")
    if config.streams_taps:
        with hidden_state_workers(config, corpus.taps, *needs) as tutors:
            yield Streamed(training, tutors), Streamed(held_out, tutors), held_out
    else:
        files = {shard.traces: shard.samples for shard in corpus.shards if shard.samples}
        yield training.stored(files), held_out.stored(files), held_out.stored(files)


def _audition(hold: Callable[[], list[Trial]], attempt: Path, run: Run) -> dict[str, float]:
    """Each kind's expected speed, the best first. A resumed run stays with its choice."""
    if not (record := attempt / "audition.json").exists():
        trials = hold()
        for trial in trials:
            figures = {"tokens_per_second": trial.tokens_per_second} | _without(trial, "kind")
            name = trial.kind.replace("+", "_")
            run.log({f"audition.{name}.{key}": value for key, value in figures.items()})
        with replacing(record) as scratch:
            scratch.write_text(json.dumps({x.kind: x.tokens_per_second for x in trials}))
    return json.loads(record.read_text())


def _work(route: Route) -> Path:
    """The folder that outlives an interrupted run."""
    return make_folder(route.store.root, "work", route.name)


@contextmanager
def _workspace(route: Route) -> Iterator[Path]:
    """Yields a folder that does not."""
    lock, scratch = _work(route) / "lock", _work(route) / "tasks"
    with ExitStack() as held:
        try:
            held.enter_context(storage.locked(lock, storage.lock_lingers(lock)))
        except Timeout:
            raise UserError(f"Another distill is running for {route}. Let it finish.") from None
        held.callback(storage.delete_folder, scratch)
        for kind in ("traces", "lessons"):
            remove_partial_files(route.store.root / kind / route.name)
        yield scratch


def _check_disk(config: Config, corpus: Corpus) -> None:
    free = shutil.disk_usage(make_home(config.home)).free
    if not config.storage.uri and corpus.missing_bytes > free:
        raise UserError(
            f"{config.home}: samples need up to {corpus.missing_bytes / 2**30:.1f} GiB, and "
            f"{free / 2**30:.1f} are free. Lower --limit, or set training.stream_taps."
        )


def _parameters(config: Config, target: Target, corpus: Corpus) -> dict[str, Any]:
    options = {} if config.training.kind == AUTO else asdict(drafter_kind(config.training)[1])
    groups: dict[str, dict[str, Any]] = {
        "target": {
            "name": target.source.name,
            "revision": target.source.revision,
            "fingerprint": target.source.fingerprint,
        },
        "data": {"prompts": corpus.size, "digest": corpus.digest},
        "distill": asdict(config.distill),
        "training": _without(config.training, "options"),
        "training.options": options | {"taps": corpus.taps},
    }
    return {f"{name}.{key}": value for name in groups for key, value in groups[name].items()}


def _without(settings: Any, key: str) -> dict[str, Any]:
    return {name: value for name, value in asdict(settings).items() if name != key}


def _train(config: Config, samples: Narrowed, folder: Path, needs: list[Need], run: Run) -> Path:
    with progress("Training", total_steps(samples, config.training)) as update:

        def on_step(step: int, metrics: Metrics) -> None:
            run.log(metrics, step)
            update(step)

        return train(config, samples, folder, needs, on_step)


def _judge(
    config: Config, candidate: Path, held_out: Samples | Texts, taps: tuple[int, ...]
) -> Verdict:
    target, route = open_target(config)
    scorer = Scorer(target, config.engine, held_out, taps)
    with storage.fetched(candidate) as folder:
        drafter = load_drafter(folder, target)
    rival, champion = patiently("Scoring", _champion, scorer.target, route)
    costs = drafter.step_cost(), 0.0 if champion is None else champion.step_cost()
    answers = scorer.score(drafter, "Scoring")
    theirs = None if champion is None else scorer.score(champion, "Scoring the champion")
    return Verdict(answers, scorer.budget.nodes, rival, gate(answers, theirs, costs))


def _champion(target: Target, route: Route) -> tuple[int | None, Drafter | None]:
    version = route.champion()
    return version, None if version is None else usable_version(version, target, route)


def _log_scores(run: Run, verdict: Verdict) -> None:
    run.log(verdict.scores | {"held_out_answers": len(verdict.answers)})
    for position, rate in enumerate(acceptance_by_position(verdict.answers), 1):
        run.log({"acceptance_by_position": rate}, position)


def _register(
    candidate: Path,
    verdict: Verdict,
    route: Route,
    run_id: str,
    parameters: dict[str, Any],
    promote: bool,
) -> Distilled:
    """Safe to repeat after a failure at any point: a run has one version."""
    facts = {
        "kind": parameters["training.kind"],
        "target_fingerprint": parameters["target.fingerprint"],
        "target_revision": parameters["target.revision"],
        "data": parameters["distill.prompts"],
        "data_digest": parameters["data.digest"],
        "compared_with": verdict.rival,
        "decision": verdict.decision,
    }
    with route.store.writing():
        version = route.register(candidate, run_id, facts | verdict.scores)
        # If an operator moved the alias meanwhile, that champion was never compared, and it stays.
        if promote and verdict.decision.passed and route.champion() in (verdict.rival, version):
            route.promote(version)
            route.record(version, "promoted", f"it was distilled, and {verdict.decision}")
        crowned, stored = route.champion() == version, route.facts(version)
    return Distilled(
        target=route.target,
        route=route.route,
        version=version,
        kind=facts["kind"],
        champion=crowned,
        decision=stored["decision"],
        tokens_per_step=tokens_per_step(verdict.answers),
        acceptance_by_position=acceptance_by_position(verdict.answers),
        run_id=run_id,
    )
