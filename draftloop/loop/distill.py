"""From prompts to a registered drafter: generate, train, gate, register."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from draftloop import cluster
from draftloop.config import Config
from draftloop.data.lessons import Lessons, split, trim_cache
from draftloop.data.recorder import reread
from draftloop.drafters.base import Drafter, Metrics
from draftloop.engine.budget import nodes_per_request
from draftloop.engine.engine import Engine
from draftloop.engine.replay import Acceptance, acceptance_by_position, replay, tokens_per_step
from draftloop.errors import UserError
from draftloop.files import make_home
from draftloop.loop.corpus import Corpus, digest, prepare
from draftloop.loop.gate import gate
from draftloop.loop.generate import generate
from draftloop.models.target import Target
from draftloop.progress import console, progress
from draftloop.registry.checkpoint import load_drafter
from draftloop.registry.resolve import load_version, open_target
from draftloop.registry.runs import Run, open_run
from draftloop.registry.versions import Route, Unreachable
from draftloop.train.ray_train import train
from draftloop.train.trainer import drafter_kind, total_steps

_MOST_SCORED = 256  # held-out answers; more would add time, not knowledge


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


def distill(config: Config, promote: bool = True) -> Distilled:
    kind, options = drafter_kind(config.training)
    target, route = open_target(config)
    config = config.model_copy(update={"target": route.target})  # workers run in other folders
    with _workspace(config, route) as (folder, scratch):
        corpus = prepare(config, target, route.name, kind.taps_for(target.shape, options), scratch)
        _check_disk(config, corpus)
        recipe = config.training.model_dump(exclude={"checkpoint_seconds"})
        attempt = folder / digest(corpus.digest, corpus.held_out_key, recipe, options.model_dump())
        parameters = _parameters(config, target, corpus, options)
        with open_run(route, f"distill-{kind.kind}", parameters, attempt / "run_id") as run:
            with cluster.connect(config.home, "distill"):
                generate(config, corpus)
                training, held_out = _split(corpus)
                candidate = _train(config, training, attempt / "train", run)
            result = _register(config, target, route, run, candidate, held_out, corpus, promote)
        shutil.rmtree(attempt)
        trim_cache(corpus.shards[0].lessons.parent, config.distill.lesson_cache_gib * 2**30)
    return result


@contextmanager
def _workspace(config: Config, route: Route) -> Iterator[tuple[Path, Path]]:
    """The folder that outlives an interrupted run, and one that does not."""
    folder = make_home(config.home) / "work" / route.name
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another distill is running for {route}. Let it finish.") from None
    with lock, tempfile.TemporaryDirectory(dir=folder) as scratch:
        yield folder, Path(scratch)


def _check_disk(config: Config, corpus: Corpus) -> None:
    free = shutil.disk_usage(config.home).free
    if corpus.missing_bytes > free:
        raise UserError(
            f"{config.home}: lessons need up to {corpus.missing_bytes / 2**30:.1f} GiB, and "
            f"{free / 2**30:.1f} are free. Lower --limit or --max-tokens, or use another --home."
        )


def _parameters(config: Config, target: Target, corpus: Corpus, options: Any) -> dict[str, Any]:
    groups = {
        "target": {"name": target.source.name, "fingerprint": target.source.fingerprint},
        "data": {"prompts": corpus.size, "digest": corpus.digest},
        "distill": config.distill.model_dump(),
        "training": config.training.model_dump(exclude={"options"}),
        "training.options": options.model_dump() | {"taps": corpus.taps},
    }
    return {f"{name}.{key}": value for name in groups for key, value in groups[name].items()}


def _split(corpus: Corpus) -> tuple[Lessons, Lessons]:
    training, held_out = split(((s.traces, s.lessons) for s in corpus.shards), corpus.held_out_key)
    if not (training and held_out):
        raise UserError("Too few answers are longer than one token: there is nothing to draft.")
    return training, held_out


def _train(config: Config, lessons: Lessons, folder: Path, run: Run) -> Path:
    with progress("Training", total_steps(lessons, config.training)) as update:

        def on_step(step: int, metrics: Metrics) -> None:
            run.log(metrics, step)
            update(step)

        return train(config, lessons, folder, on_step)


def _register(
    config: Config,
    target: Target,
    route: Route,
    run: Run,
    folder: Path,
    held_out: Lessons,
    corpus: Corpus,
    promote: bool,
) -> Distilled:
    budget = nodes_per_request(target.kernels.cheap_rows, 1, config.engine.budget or None)

    def score(drafter: Drafter, title: str) -> list[Acceptance]:
        drafter.pack(target.kernels)
        lessons = islice(held_out, _MOST_SCORED)
        if drafter.taps == corpus.taps:
            taught = iter(lessons)
        else:
            engine = Engine(target, config.engine)
            taught = (reread(engine, x.text, x.prompt_length, drafter.taps) for x in lessons)
        answers = []
        with progress(title, min(len(held_out), _MOST_SCORED)) as update:
            for lesson in taught:
                answers.append(replay(drafter, lesson, budget))
                update(len(answers))
        return answers

    candidate, champion = load_drafter(folder, target), _usable_champion(route, target)
    answers = score(candidate, "Scoring")
    decision = gate(answers, score(champion, "Scoring the champion") if champion else None)
    speed, by_position = tokens_per_step(answers), acceptance_by_position(answers)
    run.log({"tokens_per_step": speed, "budget": budget, "held_out_answers": len(answers)})
    for position, rate in enumerate(by_position, 1):
        run.log({"acceptance_by_position": rate}, position)

    facts = {
        "kind": candidate.kind,
        "target_fingerprint": target.source.fingerprint,
        "data": config.distill.prompts,
        "data_digest": corpus.digest,
        "tokens_per_step": speed,
        "budget": budget,
        "compared_with": champion and champion.version,
        "decision": decision,
    }
    version, crowned = route.register(folder, run.id, facts), promote and decision.passed
    if crowned:
        route.promote(version)
    return Distilled(
        route.target, route.route, version, candidate.kind, crowned, str(decision), speed,
        by_position, run.id,
    )  # fmt: skip


def _usable_champion(route: Route, target: Target) -> Drafter | None:
    version = route.champion()
    try:
        return None if version is None else load_version(version, target, route)
    except Unreachable:
        raise
    except UserError as error:
        console.print(f"The champion is not compared. {error}")
        return None
