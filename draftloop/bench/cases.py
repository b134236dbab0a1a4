"""Which prompts a bench asks."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from draftloop.bench.interleave import Case
from draftloop.config import BenchConfig, ReadingConfig
from draftloop.data.prompts import Prompt, read_as
from draftloop.engine.options import Sampling
from draftloop.errors import UserError

# Spec-Bench's file keeps MT-Bench's own categories, and its tables report them as one.
_MT_BENCH = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}
_SPEC_BENCH = _MT_BENCH | {"translation", "summarization", "qa", "math_reasoning", "rag"}


def read_cases(
    settings: BenchConfig,
    reading: ReadingConfig,
    endpoint: str | None,
    encode: Callable[[Prompt], list[int]],
) -> list[Case]:
    """Read the prompts. Each gets a seed, so that sampled answers can be compared too."""
    sampling = Sampling(max_tokens=settings.max_tokens, temperature=settings.temperature)
    cases: Iterable[Case] = read_as(
        lambda prompt: Case(prompt, encode(prompt), sampling),
        settings.prompts,
        None if settings.by_category else settings.limit,
        reading,
        endpoint=endpoint,
    )
    if settings.by_category:
        cases = _from_each_category(list(cases), settings.limit)
    return [replace(case, sampling=replace(sampling, seed=at)) for at, case in enumerate(cases)]


def _from_each_category(cases: list[Case], limit: int) -> list[Case]:
    """Take `limit` evenly spaced cases of each category, since a file is often sorted."""
    merged = {case.prompt.category for case in cases} == _SPEC_BENCH
    groups = defaultdict(list)
    for case in cases:
        if (name := case.prompt.category) is None:
            raise UserError(f"{case.prompt.origin}: --by-category needs a field named category.")
        name = "mt_bench" if merged and name in _MT_BENCH else name
        groups[name].append(replace(case, category=name))
    counts = [(own, min(limit, len(own))) for own in groups.values()]
    return [own[at * len(own) // count] for own, count in counts for at in range(count)]
