"""Send the same batches to each system under test in rotation, and collect their timings."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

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
    first: float  # seconds from the batch's start
    last: float
    steps: int | None = None  # after the prefill, if that is known
    accepted: Sequence[int] = ()  # draft tokens accepted, per step
    reused: float | None = None  # the share of its prompt that was cached
    version: int | None = None  # of the drafter, if a server says


@dataclass
class BatchResult:
    """The answers to cases that were sent at once. *Decoding* is the time with no prefill."""

    answers: list[Answer] = field(default_factory=list)
    seconds: float = 0.0
    decoding_tokens: float = 0.0
    decoding_seconds: float = 0.0
    parts: dict[str, float] = field(default_factory=dict)  # of `decoding_seconds`
    category: str = ""
    repeat: int = 0


# A system under test, in this process or a server. It is given a batch and its repeat's number.
System = Callable[[Sequence[Case], int], BatchResult]


def batches(cases: Sequence[Case], size: int) -> list[list[Case]]:
    """Split the cases into batches of at most `size`, each of one category."""
    sorted_out = defaultdict(list)
    for case in cases:
        sorted_out[case.category].append(case)
    return [own[at : at + size] for own in sorted_out.values() for at in range(0, len(own), size)]


def run_interleaved(
    systems: Mapping[str, System],
    cases: Sequence[Case],
    concurrency: int = 1,
    repeats: int = 1,
    on_done: Callable[[int], object] = lambda cases: None,
) -> dict[str, list[BatchResult]]:
    """Every system answers a batch before any gets the next, and a different one goes first each
    time. So the machine's slow spells are spread evenly over them."""
    names = list(systems)
    results: dict[str, list[BatchResult]] = {name: [] for name in names}
    for repeat in range(repeats):
        for batch in batches(cases, concurrency):
            for name in names:
                result = systems[name](batch, repeat)
                result.category, result.repeat = batch[0].category, repeat
                results[name].append(result)
            names = names[1:] + names[:1]
            on_done(len(batch))
    return results
