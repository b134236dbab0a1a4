"""What a contestant is asked, what it reports, and the order in which they go."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from draftloop.data.prompts import Prompt
from draftloop.engine.options import Sampling


@dataclass(frozen=True)
class Case:
    prompt: Prompt
    tokens: list[int]  # empty if only servers are asked
    sampling: Sampling
    category: str = ""


@dataclass(frozen=True)
class Answer:
    text: str | tuple[int, ...]  # its tokens, where those are known
    tokens: int
    first: float  # seconds from the turn's start
    last: float
    steps: int | None = None  # after the prefill, if that is known
    accepted: Sequence[int] = ()  # drafts kept, per step
    reused: float | None = None  # the share of its prompt that was cached


@dataclass
class Turn:
    """Some cases, all sent at once. *Decoding* is the time in which no prompt is being read."""

    answers: list[Answer] = field(default_factory=list)
    seconds: float = 0.0
    decoding_tokens: float = 0.0
    decoding_seconds: float = 0.0
    parts: dict[str, float] = field(default_factory=dict)  # of `decoding_seconds`
    category: str = ""
    repeat: int = 0


class Contestant(Protocol):
    def __call__(self, cases: Sequence[Case], repeat: int) -> Turn: ...


def batches(cases: Sequence[Case], size: int) -> list[list[Case]]:
    """No batch mixes categories."""
    sorted_out = defaultdict(list)
    for case in cases:
        sorted_out[case.category].append(case)
    return [own[at : at + size] for own in sorted_out.values() for at in range(0, len(own), size)]


def take_turns(
    contestants: Mapping[str, Contestant],
    cases: Sequence[Case],
    concurrency: int = 1,
    repeats: int = 1,
    on_done: Callable[[int], object] = lambda cases: None,
) -> dict[str, list[Turn]]:
    """All answer a batch before the next, and a different one goes first each time. So the
    machine's slow spells are spread evenly over them."""
    names = list(contestants)
    turns: dict[str, list[Turn]] = {name: [] for name in names}
    for repeat in range(repeats):
        for batch in batches(cases, concurrency):
            for name in names:
                turn = contestants[name](batch, repeat)
                turn.category, turn.repeat = batch[0].category, repeat
                turns[name].append(turn)
            names = names[1:] + names[:1]
            on_done(len(batch))
    return turns
