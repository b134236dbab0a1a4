"""From turns to figures. Every speed-up is over the first contestant's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from draftloop.bench.turns import Turn
from draftloop.engine.replay import Acceptance, acceptance_by_position

PERCENTILES = 50, 90, 99


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float  # decoding only
    end_to_end_tokens_per_second: float
    speedup: float
    tokens_per_step: float | None  # None if a server does not say


@dataclass(frozen=True)
class Row:
    name: str
    tokens_per_second: float
    end_to_end_tokens_per_second: float
    speedup: float
    tokens_per_step: float | None
    identical: bool
    concurrency: int
    first_token_ms: dict[str, float]  # by percentile
    per_token_ms: dict[str, float]
    prompt_reused: float | None  # a cached prefix shortens the time to the first token
    acceptance_by_position: list[float]
    step_shares: dict[str, float]
    repeats: list[Speed]
    categories: dict[str, Speed]


def summarise(turns: Mapping[str, list[Turn]]) -> list[Row]:
    baseline = next(iter(turns.values()))
    return [_row(name, own, baseline) for name, own in turns.items()]


def _row(name: str, turns: list[Turn], baseline: list[Turn]) -> Row:
    def by(key: str) -> dict[str, Speed]:
        def having(value: object, among: list[Turn]) -> list[Turn]:
            return [turn for turn in among if getattr(turn, key) == value]

        values = dict.fromkeys(getattr(turn, key) for turn in turns)
        return {value: speed(having(value, turns), having(value, baseline)) for value in values}

    answers = [answer for turn in turns for answer in turn.answers]
    gaps = [(x.last - x.first) / (x.tokens - 1) for x in answers if x.tokens > 1]
    runs = [Acceptance(x.tokens - 1, list(x.accepted)) for x in answers]
    reused = [x.reused for x in answers if x.reused is not None]
    decoding = sum(turn.decoding_seconds for turn in turns)
    parts = dict.fromkeys(part for turn in turns for part in turn.parts)
    return Row(
        name=name,
        **vars(speed(turns, baseline)),
        identical=[x.text for x in answers] == [x.text for turn in baseline for x in turn.answers],
        concurrency=max(len(turn.answers) for turn in turns),
        first_token_ms=_percentiles([answer.first for answer in answers]),
        per_token_ms=_percentiles(gaps),
        prompt_reused=float(np.mean(reused)) if reused else None,
        acceptance_by_position=acceptance_by_position(runs),
        step_shares={p: sum(turn.parts.get(p, 0) for turn in turns) / decoding for p in parts},
        repeats=list(by("repeat").values()),
        categories={category: own for category, own in by("category").items() if category},
    )


def speed(turns: Sequence[Turn], baseline: Sequence[Turn]) -> Speed:
    answers = [answer for turn in turns for answer in turn.answers]
    tokens, steps = sum(x.tokens for x in answers), sum(x.steps or 0 for x in answers)
    per_step = (tokens - len(answers)) / steps if steps else 1.0
    # Answers of one token, or that come in one chunk, show no decoding to compare.
    compared = _rate if _rate(turns) and _rate(baseline) else _rate_with_prefill
    return Speed(
        tokens_per_second=_rate(turns),
        end_to_end_tokens_per_second=_rate_with_prefill(turns),
        speedup=compared(turns) / compared(baseline),
        tokens_per_step=None if any(x.steps is None for x in answers) else per_step,
    )


def _rate(turns: Sequence[Turn]) -> float:
    seconds = sum(turn.decoding_seconds for turn in turns)
    return sum(turn.decoding_tokens for turn in turns) / seconds if seconds else 0.0


def _rate_with_prefill(turns: Sequence[Turn]) -> float:
    tokens = sum(answer.tokens for turn in turns for answer in turn.answers)
    return tokens / sum(turn.seconds for turn in turns)


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}": 1e3 * float(np.percentile(seconds, p)) for p in PERCENTILES if seconds}
