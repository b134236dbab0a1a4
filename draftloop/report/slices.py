"""The figures of a slice of the traffic, and what explains its speed, as pure functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

from draftloop.data.traces import Trace

GAINS, POOR, OFF, CROWDED, COSTLY = (
    "It gains",
    "A poor drafter",
    "Drafting was switched off under load",
    "Little to gain under load",
    "Drafting costs what it saves",
)
UNDER_LOAD = OFF, CROWDED
ONE_STREAM = "1"
# Each band of concurrency, by its upper end. A request's is a mean over its steps.
BANDS = {1.5: ONE_STREAM, 4.5: "2 to 4", 16.5: "5 to 16", float("inf"): "over 16"}

_GAIN = 1.1  # the least speed-up that counts
_POOR = 1 / 3  # of the steps that drafted. A drafter is poor if fewer kept a token
_FEWEST_DRAFTED = 20  # steps, below which that share says little
_OFF = 0.5  # of all steps. If fewer drafted, drafting was mostly off


class Served(NamedTuple):
    """A request's counts, without its text."""

    created: float
    version: int | None
    tokens: int  # after the first
    steps: int
    passes: float
    drafted_steps: int | None
    kept_steps: int  # that accepted a draft token
    concurrency: float | None

    @classmethod
    def of(cls, trace: Trace) -> Self:
        steps = len(trace.accepted)
        return cls(
            trace.created,
            trace.drafter_version,
            len(trace.text) - trace.prompt_length - 1,
            steps,
            trace.passes or steps,
            trace.drafted_steps,
            sum(map(bool, trace.accepted)),
            trace.concurrency,
        )

    @property
    def band(self) -> str | None:
        if self.concurrency is None:
            return None
        return next(name for most, name in BANDS.items() if self.concurrency < most)


@dataclass(frozen=True)
class Slice:
    """Some requests' figures. One that their traces do not record is None."""

    start: float
    end: float
    requests: int
    tokens_per_step: float
    speedup: float
    concurrency: float | None
    drafted: float | None  # the share of steps that verified a draft
    kept: float | None  # the share of those that accepted a token
    finding: str | None


def slice_of(requests: Sequence[Served]) -> Slice:
    """The figures of one or more requests, which are oldest first."""
    tokens, told = (
        sum(x.tokens for x in requests),
        [x for x in requests if x.drafted_steps is not None],
    )
    speedup = tokens / sum(x.passes for x in requests)
    drafting = sum(x.drafted_steps or 0 for x in told)
    drafted = drafting / sum(x.steps for x in told) if told else None
    kept = sum(x.kept_steps for x in told) / drafting if drafting >= _FEWEST_DRAFTED else None
    loads = [x.concurrency for x in requests if x.concurrency is not None]
    concurrency = fmean(loads) if loads else None
    return Slice(
        start=requests[0].created,
        end=requests[-1].created,
        requests=len(requests),
        tokens_per_step=tokens / sum(x.steps for x in requests),
        speedup=speedup,
        concurrency=concurrency,
        drafted=drafted,
        kept=kept,
        finding=_finding(speedup, concurrency, drafted, kept),
    )


def _finding(
    speedup: float, concurrency: float | None, drafted: float | None, kept: float | None
) -> str | None:
    """Why the speed is what it is. The engine rests a poor drafter too, so resting says nothing."""
    if speedup >= _GAIN:
        return GAINS
    if concurrency is None or drafted is None:
        return POOR if kept is not None and kept < _POOR else None
    if concurrency < min(BANDS):
        return None if kept is None else POOR if kept < _POOR else COSTLY
    cause = OFF if drafted < _OFF else CROWDED
    # Under load a step drafts one token or so, which even a good drafter often misses.
    return POOR if kept is not None and kept < _POOR / 2 else cause
