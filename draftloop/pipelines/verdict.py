"""A distilled drafter's scores on held-out answers, and the gate's decision."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from draftloop import storage
from draftloop.backends.slot import DrafterSlot
from draftloop.config import Config
from draftloop.data.hidden_states import hidden_states
from draftloop.data.samples import Samples, Texts
from draftloop.drafters.base import Drafter, Narrowed, Sample
from draftloop.engine.replay import Acceptance, acceptance_by_position, tokens_per_step
from draftloop.models.target import Target
from draftloop.pipelines.chains import first_answers, score_chains
from draftloop.pipelines.evaluation import Contender
from draftloop.pipelines.first_version import runtime_for
from draftloop.pipelines.gate import ANY_GAIN, Decision, gate
from draftloop.pipelines.progress import counted, progress
from draftloop.pipelines.runtime import Runtime
from draftloop.registry.chains import Chain
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.registry.outage import patiently
from draftloop.registry.resolve import open_target
from draftloop.registry.runs import Run

log = logging.getLogger(__name__)

_MOST_SCORED = 256  # held-out answers: more would add time, not knowledge


@dataclass(frozen=True)
class Verdict:
    answers: Sequence[Acceptance]  # the candidate's
    budget: int
    rival: int | None  # the champion at the time
    decision: Decision
    as_published: bool = False  # training made it worse, so the scores are those of its start
    chains: dict[str, Chain] = field(default_factory=dict)  # of its exports, by format

    @property
    def scores(self) -> dict[str, float]:
        return {"tokens_per_step": tokens_per_step(self.answers), "budget": self.budget}


def score_and_gate(
    config: Config,
    candidate: Path,
    held_out: Samples | Texts,
    taps: tuple[int, ...],
    planned: DrafterSlot | None,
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
            yield from counted(source, update)

    with storage.fetched(candidate) as folder:
        drafter, unpacked = (load_drafter(folder, target) for _ in range(2))
        # From another copy, since scoring packs any part that the two would share.
        published = load_drafter(folder, target).as_published()
    runtime = patiently("Scoring", runtime_for, route, target, planned)
    rival, champion = patiently("Scoring", usable_champion, runtime)
    first = first_answers(rest := samples(drafter.taps, "Scoring"))
    contenders = [Contender(drafter, chain(first, rest))]
    if published is not None:
        contenders.append(
            Contender(published, samples(drafter.taps, "Scoring the published model"))
        )
    if champion is not None:
        contenders.append(Contender(champion, samples(champion.taps, "Scoring the champion")))
    scorer = runtime.scorer(config.engine)
    ours, *theirs = scorer.compare(*contenders)
    start = ours if published is None else theirs.pop(0)
    if worse := tokens_per_step(ours.recent) < tokens_per_step(start.recent):
        ours = start
    decision = gate(ours, theirs[0] if theirs else None, ANY_GAIN)
    with progress("Scoring its exports"):
        chains = {} if worse else score_chains(unpacked, first, ours.recent)
    return Verdict(ours.recent, scorer.budget.nodes, rival, decision, worse, chains)


def undo_training(folder: Path, target: Target) -> None:
    """Replace a checkpoint by the published model that it was distilled from."""
    log.warning("Training made the drafter worse, so the published model is registered instead.")
    published = load_drafter(folder, target).as_published()
    assert published is not None
    save_drafter(published, folder)


def usable_champion(runtime: Runtime) -> tuple[int | None, Drafter | None]:
    version = runtime.route.champion()
    return version, None if version is None else runtime.usable(version, runtime.route)


def log_scores(run: Run, verdict: Verdict) -> None:
    run.log(verdict.scores | {"held_out_answers": len(verdict.answers)})
    for position, rate in enumerate(acceptance_by_position(verdict.answers), 1):
        run.log({"acceptance_by_position": rate}, position)
