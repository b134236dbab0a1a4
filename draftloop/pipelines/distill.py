"""From prompts to a registered drafter: generate, train, score, gate, register."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import Timeout
from ray.train import TrainingFailedError

from draftloop import storage
from draftloop.cluster import connection
from draftloop.cluster.placement import await_room, check_nodes, check_room
from draftloop.cluster.remote import delegate, target_loader
from draftloop.cluster.resources import Need, needs_of
from draftloop.config import Config, DistillConfig, StagesConfig, TrainingConfig
from draftloop.data.samples import Samples, Texts, split, trim_cache
from draftloop.drafters.base import Metrics, Narrowed
from draftloop.engine.replay import acceptance_by_position, tokens_per_step
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.pipelines import own_drafts
from draftloop.pipelines.corpus import Corpus, digest, prepare, read_tasks
from draftloop.pipelines.first_version import distilling_for, next_step, planned_slot
from draftloop.pipelines.generate import generate, store_samples
from draftloop.pipelines.kind_selection import KindScore, candidates, rank_kinds
from draftloop.pipelines.progress import counted, progress
from draftloop.pipelines.runtime import Runtime
from draftloop.pipelines.suppliers import Suppliers
from draftloop.pipelines.upstream_answers import answer_on_servers
from draftloop.pipelines.verdict import (
    Verdict,
    log_scores,
    score_and_gate,
    undo_training,
    usable_champion,
)
from draftloop.registry.chains import chain_facts
from draftloop.registry.checkpoint import target_facts
from draftloop.registry.outage import patiently
from draftloop.registry.resolve import open_target
from draftloop.registry.runs import Run, open_run
from draftloop.registry.versions import Route
from draftloop.storage.home import make_folder, make_home
from draftloop.train.hidden_states import Streamed, hidden_state_workers
from draftloop.train.ray_train import RayWorkers
from draftloop.train.trainer import AUTO, Job, drafter_kind, first_taps, settled, total_steps, train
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
    next_step: str | None = None  # that makes the user's servers draft with a new champion


@dataclass(frozen=True)
class Generated:
    target: str
    route: str
    prompts: int
    folder: str  # of the traces


class _Plan(NamedTuple):
    config: Config  # with the recipe that suits the runtime
    runtime: Runtime
    corpus: Corpus
    suppliers: Suppliers


def distill(config: Config, promote: bool = True) -> Distilled:
    with progress("Distilling"), _prepared(config, trains=True) as plan:
        config, runtime, corpus, suppliers = plan
        target, route = runtime.target, runtime.route
        attempt = _attempt(config.training, config.stages, route, corpus)
        parameters = _parameters(config.distill, config.training, target, corpus)
        name = f"distill-{config.training.kind}"
        with open_run(route, name, parameters, attempt / "run_id") as run:
            with _connected(config, "distill") as private:
                stages = ["train", "taps"] if config.streams_taps else ["train"]
                *answering, learning = _needs(config, private, *_first_phases(config), stages)
                workers = RayWorkers(target_loader(config, "train"), config.cluster, learning)

                _answer(config, corpus, suppliers, answering[0])
                if suppliers.apart and not config.streams_taps:
                    load, extractor = target_loader(config, "taps"), config.backend.extractor
                    store_samples(load, extractor, config.cluster, corpus, *answering[-1])
                with _samples(config, corpus, learning) as (training, held_out, scored):
                    recipe, speeds = config.training, {}
                    if recipe.kind == AUTO:
                        inputs = recipe, target, (training, held_out), corpus.taps, workers
                        speeds = _kind_speeds(partial(rank_kinds, *inputs), attempt, run)
                    recipe = settled(recipe, next(iter(speeds), recipe.kind), target)
                    samples = Narrowed(training, first_taps(recipe, target), corpus.taps)
                    job = Job(samples, recipe, attempt / "train", vocabulary=runtime.vocabulary)
                    candidate = _train(target, job, workers, run)
                    if count := config.distill.own_drafts:
                        done = total_steps(samples, recipe)
                        job = own_drafts.last_epoch(target, job, candidate, count)
                        candidate = _train(target, job, workers, run, done)
            patiently("Scoring", route.champion)  # here, since a worker's warnings are not shown
            evidence = candidate, scored, corpus.taps, planned_slot(runtime)
            verdict = delegate(config, "evaluate", score_and_gate, *evidence)
            log_scores(run, verdict)
            with progress("Registering"), storage.fetched(candidate) as folder:
                if verdict.as_published:
                    undo_training(folder, target)
                facts = _facts(recipe.kind, target, parameters) | runtime.add_export(folder)
                register = partial(_register, folder, verdict, route, run.id, facts, promote)
                result = patiently("Registration", register)
        storage.delete_folder(attempt)  # until now, a stopped run finds its version again
        trim_cache(config.home / "lessons" / route.name, config.distill.lesson_cache_gib * 2**30)
    step = next_step(runtime, result.version) if result.champion else None
    return replace(result, audition=speeds, next_step=step)


def generate_only(config: Config) -> Generated:
    """The first stage. A later `distill` with the same prompts and settings finds the answers."""
    with progress("Generating"), _prepared(config, trains=False) as plan:
        config, runtime, corpus, suppliers = plan
        route = runtime.route
        if suppliers.servers:
            _answer(config, corpus, suppliers, [])
        else:
            with _connected(config, "generate") as private:
                _answer(config, corpus, suppliers, *_needs(config, private, ["generate"]))
    return Generated(route.target, route.route, corpus.prompts, str(corpus.shards[0].traces.parent))


def _answer(config: Config, corpus: Corpus, suppliers: Suppliers, needs: list[Need]) -> None:
    if servers := suppliers.servers:
        source, workers = suppliers.target.source, config.stages.generate.workers
        answer_on_servers(servers, source, corpus, suppliers.context, workers)
    else:
        corpus = corpus.without_samples() if suppliers.apart else corpus
        generate(target_loader(config, "generate"), config.cluster, corpus, *needs)


def _first_phases(config: Config) -> list[list[str]]:
    """The stages that may need Ray workers before training, one after the other."""
    if config.backend.upstreams:
        return [["taps"]]
    return [["generate"], ["taps"]] if config.backend.extractor else [["generate"]]


@contextmanager
def _connected(config: Config, purpose: str) -> Iterator[bool]:
    ray = connection.connect(config.cluster, config.home, purpose, config.streams_taps)
    with ExitStack() as connected:
        with progress("Connecting to Ray"):
            private = connected.enter_context(ray)
        yield private


@contextmanager
def _prepared(config: Config, trains: bool) -> Iterator[_Plan]:
    """Check every setting, server and prompt, and hold the route's lock for the block."""
    drafter_kind(config.training)
    read_deepspeed_config(config.training)
    if (workers := config.stages.train.workers) > config.training.batch_size:
        raise UserError(f"training.batch_size: it must give a sample to each of {workers} workers.")
    storage.check(config.storage)
    target, route = open_target(config)
    _ = route.store.client  # one that has never answered is not waited for: its URI may be wrong
    # Workers run in other folders, and by then the hub's name may stand for other weights.
    config = replace(config, target=route.target, revision=target.source.revision)
    if config.backend.extractor:  # its clients compute nothing but the final norm
        clients = replace(config.stages.taps, gpus=config.stages.taps.gpus or 0)
        config = replace(config, stages=replace(config.stages, taps=clients))
    with _workspace(route) as scratch, closing(Suppliers(config, target)) as suppliers:
        runtime = patiently("Planning", distilling_for, config, route, target, suppliers.engine)
        kinds = candidates(recipe := runtime.recipe(config.training), target)
        if recipe.kind == AUTO:
            recipe = replace(recipe, candidates=tuple(kinds))
        own_drafts.check(config := replace(config, training=recipe), target)
        taps = tuple(sorted({tap for own in kinds.values() for tap in own}))
        # The gate needs the champion's taps too, which should not come to light after training.
        champion = None
        if trains and suppliers.apart:
            _, champion = patiently("Planning", usable_champion, runtime)
        needed = tuple(sorted({*taps, *(champion.taps if champion else ())}))
        if trains:
            suppliers.check_extractor(needed)
        corpus = _corpus(config, target, route, taps, scratch, suppliers)
        if corpus.without_samples().pending():
            suppliers.check_answers()
        if trains and (config.streams_taps or corpus.pending() or needed != taps):
            suppliers.check_prefill(needed)
        if not config.storage.uri and (trains or not suppliers.apart):
            _check_disk(config.home, corpus)
        yield _Plan(config, runtime, corpus, suppliers)


def _corpus(
    config: Config,
    target: Target,
    route: Route,
    taps: tuple[int, ...],
    scratch: Path,
    suppliers: Suppliers,
) -> Corpus:
    settings = config.distill
    tasks = read_tasks(
        settings,
        config.reading,
        target.source,
        suppliers.context,
        config.storage.endpoint,
        suppliers.processor,
    )
    cache = None if config.streams_taps else config.home / "lessons" / route.name
    with progress("Reading prompts") as update:
        return prepare(counted(tasks, update), settings, target, route, taps, cache, scratch)


def _attempt(recipe: TrainingConfig, stages: StagesConfig, route: Route, corpus: Corpus) -> Path:
    """The run's folder, named by all that decides its result, so that the same command resumes."""
    parts = recipe.deepspeed and stages.train.workers  # of a ZeRO checkpoint
    deciding = _without(recipe, "checkpoint_seconds"), parts
    return _work(route) / digest(corpus.digest, corpus.held_out_key, deciding)


def _needs(config: Config, private: bool, *phases: list[str]) -> list[list[Need]]:
    """Each phase's resources, checked now, so that none is refused after hours of another."""
    check_nodes(config.cluster, config.locations, config.model_folders)
    checked = [*phases, ["evaluate"]] if config.delegates else phases
    needs = [needs_of(config.stages, config.engine, stages, private) for stages in checked]
    for together in needs:
        check_room(config.cluster, together)
        if together[0].stage == "train" and together[0].workers > 1 and together[0].each.gpus % 1:
            raise UserError(f"{together[0]}: several workers need a whole GPU each.")
    return needs[: len(phases)]


@contextmanager
def _samples(
    config: Config, corpus: Corpus, needs: list[Need]
) -> Iterator[tuple[Any, Any, Samples | Texts]]:
    """Yields the samples to train on, those held out, and those again in a form that lasts."""
    await_room(config.cluster, needs)
    traces = (shard.traces for shard in corpus.shards)
    training, held_out = split(traces, corpus.held_out_key, config.training.validation)
    if not (training and held_out):
        raise UserError("Too few answers are longer than one token: there is nothing to draft.")
    if config.streams_taps:
        load, extractor = target_loader(config, "taps"), config.backend.extractor
        with hidden_state_workers(load, extractor, config.cluster, corpus.taps, *needs) as workers:
            yield Streamed(training, workers), Streamed(held_out, workers), held_out
    else:
        files = {shard.traces: shard.samples for shard in corpus.shards if shard.samples}
        yield training.stored(files), held_out.stored(files), held_out.stored(files)


def _kind_speeds(rank: Callable[[], list[KindScore]], attempt: Path, run: Run) -> dict[str, float]:
    """Each kind's speed, fastest first. They are recorded, so that a resumed run keeps its kind."""
    if not (record := attempt / "audition.json").exists():
        scores = rank()
        for score in scores:
            figures = {"tokens_per_second": score.tokens_per_second} | _without(score, "kind")
            name = score.kind.replace("+", "_")
            run.log({f"audition.{name}.{key}": value for key, value in figures.items()})
        storage.write_text(record, json.dumps({x.kind: x.tokens_per_second for x in scores}))
    return json.loads(record.read_text())


def _work(route: Route) -> Path:
    """The folder that outlives an interrupted run."""
    return make_folder(route.store.root, "work", route.name)


@contextmanager
def _workspace(route: Route) -> Iterator[Path]:
    """Hold the route's lock, and yield a scratch folder that ends with the block."""
    lock, scratch = _work(route) / "lock", _work(route) / "tasks"
    with ExitStack() as held:
        try:
            held.enter_context(storage.locked(lock, storage.lock_lingers(lock)))
        except Timeout:
            raise UserError(f"Another distill is running for {route}. Let it finish.") from None
        held.callback(storage.delete_folder, scratch)
        for kind in ("traces", "lessons"):
            storage.remove_partial_files(route.store.root / kind / route.name)
        yield scratch


def _check_disk(home: Path, corpus: Corpus) -> None:
    free = shutil.disk_usage(make_home(home)).free
    if corpus.missing_bytes > free:
        raise UserError(
            f"{home}: training samples need up to {corpus.missing_bytes / 2**30:.1f} GiB, and "
            f"{free / 2**30:.1f} are free. Lower --limit, or set training.stream_taps."
        )


def _parameters(
    settings: DistillConfig, recipe: TrainingConfig, target: Target, corpus: Corpus
) -> dict[str, Any]:
    options = {} if recipe.kind == AUTO else asdict(drafter_kind(recipe)[1])
    groups: dict[str, dict[str, Any]] = {
        "target": {
            "name": target.source.name,
            "revision": target.source.revision,
            "fingerprint": target.source.fingerprint,
        },
        "data": {"prompts": corpus.prompts, "digest": corpus.digest},
        "distill": asdict(settings),
        "training": _without(recipe, "options"),
        "training.options": options | {"taps": corpus.taps},
    }
    return {f"{name}.{key}": value for name in groups for key, value in groups[name].items()}


def _without(settings: Any, key: str) -> dict[str, Any]:
    return {name: value for name, value in asdict(settings).items() if name != key}


def _train(target: Target, job: Job, workers: RayWorkers, run: Run, done: int = 0) -> Path:
    with progress("Training", total_steps(job.samples, job.recipe)) as update:

        def on_step(step: int, metrics: Metrics) -> None:
            run.log(metrics, done + step)
            update(step)

        try:
            return train(target, job, on_step, workers)
        except TrainingFailedError as error:
            error.add_note(f"Run again to resume. To train afresh instead, delete {job.folder}.")
            raise


def _facts(kind: str, target: Target, parameters: dict[str, Any]) -> dict[str, Any]:
    """The new version's tags that do not depend on its scores."""
    return {
        "kind": kind,
        **target_facts(target.source),
        "target_revision": target.source.revision,
        "data": parameters["distill.prompts"],
        "data_digest": parameters["data.digest"],
    }


def _register(
    candidate: Path,
    verdict: Verdict,
    route: Route,
    run_id: str,
    facts: dict[str, Any],
    promote: bool,
) -> Distilled:
    """Register the candidate, and promote it if it passed. Safe to repeat after any failure."""
    facts = facts | {"compared_with": verdict.rival, "decision": verdict.decision}
    facts |= chain_facts(verdict.chains)
    with route.store.writing():
        version = route.register(candidate, run_id, facts | verdict.scores)
        # If an operator moved the alias meanwhile, that champion was never compared, and it stays.
        if promote and verdict.decision.passed and route.champion() in (verdict.rival, version):
            route.promote(version)
            route.record(version, "promoted", f"it was distilled, and {verdict.decision}")
        serves, stored = route.champion() == version, route.facts(version)
    return Distilled(
        target=route.target,
        route=route.route,
        version=version,
        kind=facts["kind"],
        champion=serves,
        decision=stored["decision"],
        tokens_per_step=tokens_per_step(verdict.answers),
        acceptance_by_position=acceptance_by_position(verdict.answers),
        run_id=run_id,
    )
