"""Whether a drafter would pay: answer a sample, train on parts of it, fit, and time the device."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from draftloop.backends.pool import Pool, concurrently
from draftloop.backends.upstream import Counters, NoDrafter, NoPlugin, UpstreamError
from draftloop.cluster.remote import delegate
from draftloop.config import Config, TrainingConfig
from draftloop.data.hidden_states import hidden_states
from draftloop.data.recorder import answer
from draftloop.data.samples import Samples, write_samples
from draftloop.data.traces import split_key
from draftloop.drafters.base import Drafter, Sample
from draftloop.engine.budget.buckets import SIZES
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.replay import Acceptance, tokens_per_step
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.pipelines.corpus import read_tasks
from draftloop.pipelines.evaluation import Contender, Scorer
from draftloop.pipelines.progress import counted, progress
from draftloop.pipelines.runtime import Runtime, ServerRuntime
from draftloop.pipelines.scaling_law import ScalingLaw
from draftloop.pipelines.speedup import best_speedup, engine_costs, improved, server_cost
from draftloop.pipelines.starter import starter_slot
from draftloop.pipelines.suppliers import Suppliers
from draftloop.pipelines.upstream_answers import AT_ONCE
from draftloop.registry.checkpoint import load_drafter
from draftloop.registry.resolve import open_target
from draftloop.registry.versions import Route
from draftloop.storage.scratch import scratch_folder
from draftloop.train.trainer import AUTO, Job, first_taps, settled, total_steps, train

PLAIN, PRESENT = "plain decoding", "the server's present drafter"
_ANSWERS_PER_BUDGET = 12  # on which the smaller budgets are scored
_TIMED_CONTEXT = 1024  # tokens, at most
_GROWTH = 0.25, 0.5, 1, 2  # times the prompts that were given


@dataclass(frozen=True)
class Outcome:
    """What a distillation from that many prompts should give, and take."""

    prompts: int
    minutes: float
    tokens_per_step: float
    low: float
    high: float


@dataclass(frozen=True)
class Estimated(Outcome):
    """The outcome for all the prompts that were given, and what it rests on."""

    speedup: dict[int, float]  # by concurrency
    baseline: str  # what the speed-up is over
    kind: str
    budget: int
    measured: dict[int, float]  # tokens per step, by the number of prompts that was trained on
    growth: list[Outcome]  # for fewer prompts, and for more


@dataclass(frozen=True)
class _Answers:
    training: Samples
    held_out: Samples
    seconds: float  # per prompt


@dataclass(frozen=True)
class _Trial:
    """One short training. Its drafter is packed, unless it was scored for a server."""

    drafter: Drafter
    scores: Sequence[Acceptance]
    step_seconds: float


def estimate(config: Config) -> Estimated:
    """Forecast what `distill` would give with the same settings. Nothing is kept or registered."""
    with progress("Estimating"):
        target, _ = open_target(config)
        with closing(Suppliers(config, target)) as suppliers:
            prompts, total = _sample_prompts(config, suppliers)
        return delegate(config, "evaluate", _estimate, prompts, total)


def _estimate(config: Config, prompts: list[list[int]], total: int) -> Estimated:
    target, route = open_target(config)
    with closing(Suppliers(config, target)) as suppliers, scratch_folder() as scratch:
        runtime, recipe = _plan(config, target, route, suppliers)
        before = _counters(suppliers.servers)
        answers = _answer(config, suppliers, prompts, first_taps(recipe, target), scratch)
        present = _present_length(suppliers.servers, before)

        scorer, scores = runtime.scorer(config.engine), {}
        for size in (len(answers.training) // share for share in (4, 2, 1)):
            job = Job(answers.training.part(slice(size)), recipe, scratch / str(size))
            trial = _try(replace(job, vocabulary=runtime.vocabulary), scorer, answers.held_out)
            scores[size] = trial.scores
        law = ScalingLaw(scores, scorer.budget.nodes + 1)

        def outcome(count: int) -> Outcome:
            trained = max(1, round(count * (1 - config.distill.held_out)))
            extras = trained * config.distill.extra_answers  # their time counts, but not their gain
            answering = (count + extras) * answers.seconds / config.stages.generate.workers
            steps = total_steps(range(trained + extras), recipe) / config.stages.train.workers
            return Outcome(count, (answering + steps * trial.step_seconds) / 60, *law.at(trained))

        expected = outcome(total)
        if present:  # a swap leaves the cost of the server's steps as it is
            speedup = dict.fromkeys(config.estimate.concurrency, expected.tokens_per_step / present)
        else:
            speedup = _speedups(config, suppliers, scorer, trial, answers, expected.tokens_per_step)
    counts = (round(total * times) for times in _GROWTH)
    return Estimated(
        **vars(expected),
        speedup=speedup,
        baseline=PRESENT if present else PLAIN,
        kind=recipe.kind,
        budget=scorer.budget.nodes,
        measured={size: tokens_per_step(own) for size, own in scores.items()},
        growth=[outcome(count) for count in counts if count >= len(prompts)],
    )


def _sample_prompts(config: Config, suppliers: Suppliers) -> tuple[list[list[int]], int]:
    """A sample from all over the file, and how many prompts the file has.

    The sample has the lowest split keys, so it begins with prompts that `distill` holds out too.
    """
    settings, wanted = replace(config.distill, keep_answers=False), config.estimate.prompts
    source, endpoint = suppliers.target.source, config.storage.endpoint
    tasks = read_tasks(
        settings, config.reading, source, suppliers.context, endpoint, suppliers.processor
    )
    sample: dict[float, list[int]] = {}
    total = 0
    with progress("Reading prompts") as update:
        for task in counted(tasks, update):
            total += 1
            sample[split_key(task.prompt)] = task.prompt
            if len(sample) > wanted:
                del sample[max(sample)]
    if len(sample) < wanted:
        remedy = "Raise --limit" if total == settings.limit else f"Add {wanted - len(sample)} more"
        raise UserError(
            f"{settings.prompts}: an estimate needs {wanted} different prompts, and got "
            f"{len(sample)}. {remedy}."
        )
    return [sample[key] for key in sorted(sample)], total


def _plan(
    config: Config, target: Target, route: Route, suppliers: Suppliers
) -> tuple[Runtime, TrainingConfig]:
    """What would run the drafter, and the recipe that suits it. No slot is recorded."""
    recipe, runtime, slot = config.training, Runtime(route, target), None
    if recipe.kind == AUTO or recipe.steps:
        raise UserError(
            "An estimate is for one kind, whose training grows with the prompts. So training.kind "
            f"cannot be {AUTO}, and training.steps cannot be set."
        )
    if suppliers.servers:
        with suppress(NoPlugin, NoDrafter):
            slot = suppliers.servers.clients[0].drafter()
        runtime = ServerRuntime(
            route, target, slot or starter_slot(recipe, target, suppliers.engine)
        )
    elif not config.backend.native:
        raise UserError("An estimate for vLLM times a server that is running. Pass --upstream URL.")
    recipe = runtime.recipe(recipe)
    suppliers.check_answers()
    suppliers.check_extractor(taps := first_taps(recipe, target))
    suppliers.check_prefill(taps)
    return runtime, settled(recipe, recipe.kind, target)


def _answer(
    config: Config,
    suppliers: Suppliers,
    prompts: list[list[int]],
    taps: tuple[int, ...],
    scratch: Path,
) -> _Answers:
    """Have the target answer, and keep the samples in `scratch`."""
    places, begun = {}, list[float]()
    with progress("Answering prompts", len(prompts)) as update:
        update(0)
        samples = _samples(config, suppliers, prompts, taps, lambda: begun.append(time.monotonic()))
        for index, sample in counted(samples, update):
            if len(sample.text) - sample.prompt_length > 1:  # one token leaves nothing to draft
                write_samples(path := scratch / f"{index}.safetensors", [sample])
                places[index] = path, 0
    seconds = (time.monotonic() - begun[0]) / len(prompts)
    if len(places) < len(prompts) / 2:
        raise UserError("Too few answers are longer than one token: there is nothing to draft.")
    usable = Samples([places[index] for index in sorted(places)])
    held = len(usable) * config.estimate.held_out // len(prompts)
    return _Answers(usable.part(slice(held, None)), usable.part(slice(held)), seconds)


def _samples(
    config: Config,
    suppliers: Suppliers,
    prompts: list[list[int]],
    taps: tuple[int, ...],
    begin: Callable[[], None],
) -> Iterator[tuple[int, Sample]]:
    """Each prompt's index and sample. `begin` is called once the weights are loaded."""
    target, servers, settings = suppliers.target, suppliers.servers, config.distill
    sampling = Sampling(max_tokens=settings.max_tokens, temperature=settings.temperature)
    if servers is None:
        engine = Engine(target, config.engine)
        target.check_logits()
        engine.warm_up(None)
        begin()
        yield from answer(engine, prompts, sampling, taps)
        return

    def text(prompt: list[int]) -> tuple[list[int], int]:
        return prompt + servers.call(lambda server: server.complete(prompt, sampling)), len(prompt)

    with (
        closing(hidden_states(target, config.engine, config.backend.extractor, taps)) as states,
        closing(concurrently(text, prompts, AT_ONCE * len(servers.clients))) as texts,
    ):
        begin()
        yield from enumerate(states.samples(texts))


def _counters(servers: Pool | None) -> Counters | None:
    """The first server's counters. Only one with no drafter in sight may go without them."""
    if servers is None:
        return None
    try:
        return servers.clients[0].counters()
    except UpstreamError:
        with suppress(NoPlugin, NoDrafter):
            servers.clients[0].drafter()
            raise
        return None


def _present_length(servers: Pool | None, before: Counters | None) -> float | None:
    """The first server's tokens per step since `before`, or None if it has not drafted."""
    after = _counters(servers)
    added = after and before and after.since(before)
    return added.tokens_per_step if added else None


def _try(job: Job, scorer: Scorer, held_out: Samples) -> _Trial:
    size, ends = len(job.samples), list[float]()
    with progress(f"Training on {size} prompts", total_steps(job.samples, job.recipe)) as update:

        def on_step(step: int, metrics: object) -> None:
            ends.append(time.monotonic())
            update(step)

        began = time.monotonic()
        drafter = load_drafter(train(scorer.target, job, on_step), scorer.target)
    with progress("Scoring", len(held_out)) as update:
        [scores] = scorer.compare(Contender(drafter, counted(held_out, update)))
    return _Trial(drafter, scores.recent, (ends[-1] - began) / len(ends))


def _speedups(
    config: Config,
    suppliers: Suppliers,
    scorer: Scorer,
    trial: _Trial,
    answers: _Answers,
    expected: float,
) -> dict[int, float]:
    """The speed-up over plain decoding at each concurrency, at `expected` tokens per step."""
    nodes, concurrencies, speedups = scorer.budget.nodes, config.estimate.concurrency, {}
    midway = [x.text[: (x.prompt_length + len(x.text)) // 2] for x in answers.held_out]
    length = statistics.median_low(map(len, midway))
    prompt = next(text for text in midway if len(text) == length)[-_TIMED_CONTEXT:]
    if suppliers.servers is None:
        lengths = improved(_lengths_by_budget(scorer, trial, answers.held_out), expected)
    with progress("Timing each concurrency", len(concurrencies)) as update:
        for streams in counted(concurrencies, update):
            if suppliers.servers:
                server, layers = suppliers.servers.clients[0], scorer.target.shape.layers
                speedups[streams] = expected / server_cost(server, prompt, nodes, streams, layers)
            else:
                costs = engine_costs(trial.drafter, config.engine, prompt, list(lengths), streams)
                speedups[streams] = best_speedup(lengths, costs)
    return speedups


def _lengths_by_budget(scorer: Scorer, trial: _Trial, held_out: Samples) -> dict[int, float]:
    """The acceptance length at the scorer's budget, and at the smaller ones that load leads to."""
    largest, few = scorer.budget.nodes, held_out.part(slice(_ANSWERS_PER_BUDGET))
    lengths = {largest: tokens_per_step(trial.scores[: len(few)])}
    smaller = [] if scorer.engine.budget else [n for n in SIZES if n % 2 and n < largest]
    with progress("Scoring smaller budgets", len(smaller)) as update:
        for nodes in counted(smaller, update):
            own = replace(scorer, engine=replace(scorer.engine, budget=nodes))
            lengths[nodes] = tokens_per_step(own.replay(trial.drafter, few))
    return lengths
