"""A benchmark's rows: each system's throughput, latency and speed-up over the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from draftloop.bench.interleave import BatchResult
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


def summarise(batches: Mapping[str, list[BatchResult]]) -> list[Row]:
    baseline = next(iter(batches.values()))
    return [_row(name, own, baseline) for name, own in batches.items()]


def _row(name: str, batches: list[BatchResult], baseline: list[BatchResult]) -> Row:
    def by(key: str) -> dict[str, Speed]:
        def having(value: object, among: list[BatchResult]) -> list[BatchResult]:
            return [batch for batch in among if getattr(batch, key) == value]

        values = dict.fromkeys(getattr(batch, key) for batch in batches)
        return {value: speed(having(value, batches), having(value, baseline)) for value in values}

    answers = [answer for batch in batches for answer in batch.answers]
    expected = [answer.text for batch in baseline for answer in batch.answers]
    gaps = [(x.last - x.first) / (x.tokens - 1) for x in answers if x.tokens > 1]
    runs = [Acceptance(x.tokens - 1, list(x.accepted)) for x in answers]
    reused = [x.reused for x in answers if x.reused is not None]
    decoding = sum(batch.decoding_seconds for batch in batches)
    parts = dict.fromkeys(part for batch in batches for part in batch.parts)
    return Row(
        name=name,
        **vars(speed(batches, baseline)),
        identical=[x.text for x in answers] == expected,
        concurrency=max(len(batch.answers) for batch in batches),
        first_token_ms=_percentiles([answer.first for answer in answers]),
        per_token_ms=_percentiles(gaps),
        prompt_reused=float(np.mean(reused)) if reused else None,
        acceptance_by_position=acceptance_by_position(runs),
        step_shares={p: sum(x.parts.get(p, 0) for x in batches) / decoding for p in parts},
        repeats=list(by("repeat").values()),
        categories={category: own for category, own in by("category").items() if category},
    )


def speed(batches: Sequence[BatchResult], baseline: Sequence[BatchResult]) -> Speed:
    answers = [answer for batch in batches for answer in batch.answers]
    tokens, steps = sum(x.tokens for x in answers), sum(x.steps or 0 for x in answers)
    per_step = (tokens - len(answers)) / steps if steps else 1.0
    # Answers of one token, or that come in one chunk, show no decoding to compare.
    compared = _rate if _rate(batches) and _rate(baseline) else _rate_with_prefill
    return Speed(
        tokens_per_second=_rate(batches),
        end_to_end_tokens_per_second=_rate_with_prefill(batches),
        speedup=compared(batches) / compared(baseline),
        tokens_per_step=None if any(x.steps is None for x in answers) else per_step,
    )


def _rate(batches: Sequence[BatchResult]) -> float:
    seconds = sum(batch.decoding_seconds for batch in batches)
    return sum(batch.decoding_tokens for batch in batches) / seconds if seconds else 0.0


def _rate_with_prefill(batches: Sequence[BatchResult]) -> float:
    tokens = sum(answer.tokens for batch in batches for answer in batch.answers)
    return tokens / sum(batch.seconds for batch in batches)


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}": 1e3 * float(np.percentile(seconds, p)) for p in PERCENTILES if seconds}
