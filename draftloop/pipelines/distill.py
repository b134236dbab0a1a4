"""From prompts to a registered drafter: generate, train, score, gate, register."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import Timeout
from ray.train import TrainingFailedError

from draftloop import storage
from draftloop.cluster import connection
from draftloop.cluster.placement import await_room, check_nodes, check_room
from draftloop.cluster.remote import delegate, target_loader
from draftloop.cluster.resources import Need, needs_of
from draftloop.config import Config, DistillConfig, StagesConfig, TrainingConfig
from draftloop.data.hidden_states import hidden_states
from draftloop.data.samples import Samples, Texts, split, trim_cache
from draftloop.drafters.base import Drafter, Metrics, Narrowed, Sample
from draftloop.engine.replay import Acceptance, acceptance_by_position, tokens_per_step
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.pipelines.corpus import Corpus, digest, prepare, read_tasks
from draftloop.pipelines.evaluation import Contender, Scorer
from draftloop.pipelines.gate import ANY_GAIN, Decision, gate
from draftloop.pipelines.generate import generate, store_samples
from draftloop.pipelines.kind_selection import KindScore, candidates, rank_kinds
from draftloop.pipelines.progress import progress
from draftloop.pipelines.suppliers import Suppliers
from draftloop.pipelines.upstream_answers import answer_on_servers
from draftloop.registry.checkpoint import load_drafter
from draftloop.registry.outage import patiently
from draftloop.registry.resolve import open_target, usable_version
from draftloop.registry.runs import Run, open_run
from draftloop.registry.versions import Route
from draftloop.storage.home import make_folder, make_home
from draftloop.train.hidden_states import Streamed, hidden_state_workers
from draftloop.train.ray_train import RayWorkers
from draftloop.train.trainer import AUTO, Job, drafter_kind, first_taps, settled, total_steps, train
from draftloop.train.zero import read_deepspeed_config

_MOST_SCORED = 256  # held-out answers: more would add time, not knowledge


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
    answers: Sequence[Acceptance]  # the candidate's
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
    with _prepared(config, trains=True) as (config, target, route, corpus, suppliers):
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
                    job = Job(samples, recipe, attempt / "train")
                    candidate = _train(target, job, workers, run)
            patiently("Scoring", route.champion)  # here, since a worker's warnings are not shown
            verdict = delegate(config, "evaluate", _score_and_gate, candidate, scored, corpus.taps)
            _log_scores(run, verdict)
            parameters["training.kind"] = recipe.kind
            with storage.fetched(candidate) as folder:
                register = partial(_register, folder, verdict, route, run.id, parameters, promote)
                result = patiently("Registration", register)
        storage.delete_folder(attempt)  # until now, a stopped run finds its version again
        trim_cache(config.home / "lessons" / route.name, config.distill.lesson_cache_gib * 2**30)
    return replace(result, audition=speeds)


def generate_only(config: Config) -> Generated:
    """The first stage. A later `distill` with the same prompts and settings finds the answers."""
    with _prepared(config, trains=False) as (config, _, route, corpus, suppliers):
        if suppliers.servers:
            _answer(config, corpus, suppliers, [])
        else:
            with _connected(config, "generate") as private:
                _answer(config, corpus, suppliers, *_needs(config, private, ["generate"]))
    return Generated(route.target, route.route, corpus.size, str(corpus.shards[0].traces.parent))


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


def _connected(config: Config, purpose: str) -> AbstractContextManager[bool]:
    return connection.connect(config.cluster, config.home, purpose, config.streams_taps)


@contextmanager
def _prepared(
    config: Config, trains: bool
) -> Iterator[tuple[Config, Target, Route, Corpus, Suppliers]]:
    """Check every setting, server and prompt, and hold the route's lock for the block."""
    drafter_kind(config.training)
    read_deepspeed_config(config.training)
    if (workers := config.stages.train.workers) > config.training.batch_size:
        raise UserError(f"training.batch_size: it must give a sample to each of {workers} workers.")
    storage.check(config.storage)
    target, route = open_target(config)
    # Workers run in other folders, and by then the hub's name may stand for other weights.
    config = replace(config, target=route.target, revision=target.source.revision)
    kinds = candidates(config.training, target)
    if config.training.kind == AUTO:
        config = replace(config, training=replace(config.training, candidates=tuple(kinds)))
    taps = tuple(sorted({tap for own in kinds.values() for tap in own}))
    if config.backend.extractor:  # its clients compute nothing but the final norm
        clients = replace(config.stages.taps, gpus=config.stages.taps.gpus or 0)
        config = replace(config, stages=replace(config.stages, taps=clients))
    with _workspace(route) as scratch, closing(Suppliers(config, target)) as suppliers:
        scored = _champions_taps(target, route) if trains and suppliers.apart else ()
        if trains:
            suppliers.check_extractor(sorted({*taps, *scored}))
        corpus = _corpus(config, suppliers, route, taps, scratch)
        if corpus.without_samples().pending():
            suppliers.check_answers()
        if trains and (config.streams_taps or corpus.pending() or not {*scored} <= {*taps}):
            suppliers.check_prefill(sorted({*taps, *scored}))
        if not config.storage.uri:
            _check_disk(config.home, corpus)
        yield config, target, route, corpus, suppliers


def _champions_taps(target: Target, route: Route) -> tuple[int, ...]:
    """The gate needs these too, and their lack should not come to light after training."""
    _, champion = _champion(target, route)
    return champion.taps if champion else ()


def _corpus(
    config: Config, suppliers: Suppliers, route: Route, taps: tuple[int, ...], scratch: Path
) -> Corpus:
    settings, target, context = config.distill, suppliers.target, suppliers.context
    tasks = read_tasks(settings, config.reading, target.source, context, config.storage.endpoint)
    cache = None if config.streams_taps else config.home / "lessons" / route.name
    return prepare(tasks, settings, target, route, taps, cache, scratch)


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
    training, held_out = split((shard.traces for shard in corpus.shards), corpus.held_out_key)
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
        "data": {"prompts": corpus.size, "digest": corpus.digest},
        "distill": asdict(settings),
        "training": _without(recipe, "options"),
        "training.options": options | {"taps": corpus.taps},
    }
    return {f"{name}.{key}": value for name in groups for key, value in groups[name].items()}


def _without(settings: Any, key: str) -> dict[str, Any]:
    return {name: value for name, value in asdict(settings).items() if name != key}


def _train(target: Target, job: Job, workers: RayWorkers, run: Run) -> Path:
    with progress("Training", total_steps(job.samples, job.recipe)) as update:

        def on_step(step: int, metrics: Metrics) -> None:
            run.log(metrics, step)
            update(step)

        try:
            return train(target, job, on_step, workers)
        except TrainingFailedError as error:
            error.add_note(f"Run again to resume. To train afresh instead, delete {job.folder}.")
            raise


def _score_and_gate(
    config: Config, candidate: Path, held_out: Samples | Texts, taps: tuple[int, ...]
) -> Verdict:
    target, route = open_target(config)

    def samples(wanted: tuple[int, ...], title: str) -> Iterator[Sample]:
        with ExitStack() as opened:
            update = opened.enter_context(progress(title, min(len(held_out), _MOST_SCORED)))
            if isinstance(held_out, Samples) and set(wanted) <= set(taps):
                source: Iterator[Sample] = islice(Narrowed(held_out, wanted, taps), _MOST_SCORED)
            else:
                states = hidden_states(target, config.engine, config.backend.extractor, wanted)
                texts = ((x.text, x.prompt_length) for x in held_out)
                source = opened.enter_context(closing(states)).samples(islice(texts, _MOST_SCORED))
            for done, sample in enumerate(source, 1):
                yield sample
                update(done)

    with storage.fetched(candidate) as folder:
        drafter = load_drafter(folder, target)
    rival, champion = patiently("Scoring", _champion, target, route)
    contenders = [Contender(drafter, samples(drafter.taps, "Scoring"))]
    if champion is not None:
        contenders.append(Contender(champion, samples(champion.taps, "Scoring the champion")))
    scorer = Scorer(target, config.engine)
    ours, *theirs = scorer.compare(*contenders)
    decision = gate(ours, theirs[0] if theirs else None, ANY_GAIN)
    return Verdict(ours.recent, scorer.budget.nodes, rival, decision)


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
    """Register the candidate, and promote it if it passed. Safe to repeat after any failure."""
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
