"""The quality gate: measure relaxed rules beside exact speculation, and record which may serve."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from draftloop.bench.bound import least_prompts, loss_bound
from draftloop.bench.interleave import Case, run_interleaved
from draftloop.bench.local import Local
from draftloop.bench.rows import speed
from draftloop.cluster.remote import delegate
from draftloop.config import Config, QualityConfig
from draftloop.drafters.base import Drafter
from draftloop.engine.engine import Engine
from draftloop.engine.relaxed.base import RelaxedRule, check_drafter
from draftloop.engine.relaxed.learned import LearnedRule
from draftloop.engine.relaxed.settings import Setting
from draftloop.errors import UserError
from draftloop.pipelines.answer_checks import Check
from draftloop.pipelines.progress import counted, progress
from draftloop.pipelines.questions import Question, answers_to, read_questions
from draftloop.registry.gated import load_rule
from draftloop.registry.resolve import open_target, resolve_drafter
from draftloop.registry.verdicts import Verdict, drafter_key, record, target_key

EXACT = "exact"


@dataclass(frozen=True)
class Scored:
    """One rule's answers. Each list has an entry for each question, in their order."""

    scores: list[float]
    tokens: list[int]
    steps: list[int]
    relaxed: list[int]


@dataclass(frozen=True)
class QualityRow:
    name: str
    quality: float  # the mean score
    loss: float  # against exact speculation, on the same prompts
    bound: float  # on the loss
    passed: bool
    speedup: float  # the time to decode an exact answer, over that of one of its own
    tokens_per_second: float
    tokens_per_step: float
    tokens: float  # in an answer
    relaxed: float  # the share of them that the target would not have written


@dataclass(frozen=True)
class Gated:
    prompts: int
    most_loss: float
    confidence: float
    rows: list[QualityRow]  # exact speculation first
    fastest: str  # of those that passed


def gate(config: Config, rules: Sequence[str]) -> Gated:
    """Measure each rule, and store its verdict, in place of any earlier one."""
    settings = config.quality
    if not config.backend.native:
        raise UserError("--acceptance: vLLM and SGLang cannot apply a relaxed rule.")
    if settings.most_loss is None:
        raise UserError("--most-loss: say how much quality may be lost, such as 0.02 for 2 points.")
    tries = len({Setting.parse(rule) for rule in rules})
    questions = read_questions(config, open_target(config)[0], Check(settings.check))
    if len(questions) < (least := least_prompts(settings.most_loss, settings.confidence, tries)):
        raise UserError(
            f"{settings.prompts}: on {len(questions)} prompts, not even a rule that changes "
            f"nothing could show a loss within {settings.most_loss:g}. Give at least {least}, and "
            "many more for a rule that changes answers."
        )
    return delegate(config, "evaluate", _gate, list(rules), questions)


def _gate(config: Config, texts: list[str], questions: list[Question]) -> Gated:
    settings, (target, route) = config.quality, open_target(config)
    _ = route.store.client  # so that one that is down is found before the measuring
    drafter = check_drafter(resolve_drafter(config.drafter, target, route))
    rules = {str(x): x for x in (load_rule(Setting.parse(text), target, route) for text in texts)}
    for rule in rules.values():
        _check_unseen(rule, questions)
    engine, check = Engine(target, config.engine), Check(settings.check)
    at_once = config.bench.concurrencies[0]
    timed = questions[: settings.timed * at_once]
    speeds = timings(engine, drafter, {EXACT: None, **rules}, timed, at_once)
    scored = {EXACT: score(engine, drafter, None, questions, check)}
    if (quality := fmean(scored[EXACT].scores)) <= (settings.most_loss or 0):
        raise UserError(
            f"The exact answers score only {quality:.3f}, so any rule would pass. See that --check "
            "suits the answers, and that --max-tokens lets them end."
        )
    scored |= {name: score(engine, drafter, x, questions, check) for name, x in rules.items()}
    result = decide(scored, speeds, settings)
    with route.store.writing():
        for row in result.rows[1:]:
            verdict = Verdict(
                target=target_key(target.source, config.engine),
                drafter=drafter_key(drafter),
                rule=row.name,
                temperature=0.0 if questions[0].sampling.greedy else settings.temperature,
                digest=rules[row.name].digest,
                passed=row.passed,
                check=check.name,
                prompts=result.prompts,
                loss=row.loss,
                bound=row.bound,
                most_loss=result.most_loss,
                confidence=result.confidence,
                created=time.time(),
            )
            record(route, verdict)
    return result


def _check_unseen(rule: RelaxedRule, questions: list[Question]) -> None:
    known = rule.head.prompts if isinstance(rule, LearnedRule) and rule.head else ()
    if seen := [question for question in questions if question.key in known]:
        raise UserError(
            f"{rule} learned from {len(seen)} of these prompts, such as {seen[0].prompt.origin}, "
            "so they would flatter it. Gate it on others."
        )


def timings(
    engine: Engine,
    drafter: Drafter | None,
    rules: Mapping[str, RelaxedRule | None],
    questions: Sequence[Question],
    concurrency: int = 1,
) -> dict[str, float]:
    """Each rule's tokens per second in decoding, taken in turns on the same prompts."""
    systems = {name: Local(engine, drafter, rule=rule) for name, rule in rules.items()}
    cases, done = [Case(x.prompt, x.tokens, x.sampling) for x in questions], [0]
    with progress("Timing", len(cases)) as update:
        if EXACT in systems:  # its budget has to learn the costs, and a rule has nothing to learn
            systems[EXACT](cases[:concurrency], -1)

        def on_done(count: int) -> None:
            done.append(count)
            update(sum(done))

        results = run_interleaved(systems, cases, concurrency, on_done=on_done)
    rates = {name: speed(own, own) for name, own in results.items()}
    return {n: x.tokens_per_second or x.end_to_end_tokens_per_second for n, x in rates.items()}


def score(
    engine: Engine,
    drafter: Drafter | None,
    rule: RelaxedRule | None,
    questions: Sequence[Question],
    check: Check,
) -> Scored:
    found = {}
    with progress(f"Answering with {rule or EXACT}", len(questions)) as update:
        for question, request in counted(answers_to(questions, engine, drafter, rule), update):
            own = check(question.prompt, request.answer_text(), question.reference)
            found[question.key] = own, len(request.answer), request.steps, request.relaxed
    return Scored(*map(list, zip(*(found[question.key] for question in questions), strict=True)))


def decide(
    scored: Mapping[str, Scored], speeds: Mapping[str, float], settings: QualityConfig
) -> Gated:
    """Pass each rule whose bound is within `most_loss`. The bounds hold for all rules at once."""
    assert settings.most_loss is not None
    exact, rows = scored[EXACT], []
    for name, own in scored.items():
        losses = [old - new for old, new in zip(exact.scores, own.scores, strict=True)]
        bound = 0.0 if name == EXACT else loss_bound(losses, settings.confidence, len(scored) - 1)
        row = QualityRow(
            name=name,
            quality=fmean(own.scores),
            loss=fmean(losses),
            bound=bound,
            passed=bound <= settings.most_loss,
            speedup=speeds[name] / speeds[EXACT] * sum(exact.tokens) / sum(own.tokens),
            tokens_per_second=speeds[name],
            tokens_per_step=(sum(own.tokens) - len(own.tokens)) / max(1, sum(own.steps)),
            tokens=fmean(own.tokens),
            relaxed=sum(own.relaxed) / sum(own.tokens),
        )
        rows.append(row)
    # One that kept no other token can seem faster only by the timing's noise.
    useful = (row for row in rows if row.name == EXACT or (row.passed and row.relaxed))
    fastest = max(useful, key=lambda row: row.speedup).name
    return Gated(len(exact.scores), settings.most_loss, settings.confidence, rows, fastest)
