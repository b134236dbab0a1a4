"""Chooses the length of chain for a version's exports, and scores them at that length."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from draftloop.backends.slot import METHODS, PLUGIN_FORMAT
from draftloop.drafters.base import Drafter, Sample
from draftloop.engine.config import EngineConfig
from draftloop.engine.replay import Acceptance, acceptance_by_position, tokens_per_step
from draftloop.pipelines.evaluation import ChainScorer, Contender
from draftloop.registry.chains import FORMATS, Chain
from draftloop.registry.portable import LAYOUTS
from draftloop.registry.portable.fitting import can_copy, exported_part

log = logging.getLogger(__name__)

DRAFT_COST = 0.07  # assumed for drafting and verifying one more token, in steps with no drafts
_LONGEST = 8
_MOST_ANSWERS, _MOST_TOKENS = 32, 16384  # that are scored, and so held in memory


def best_length(rates: Sequence[float]) -> int:
    """The chain with the most tokens for its cost, given the acceptance at each position."""
    speeds = [(1 + x) / (1 + DRAFT_COST * n) for n, x in enumerate(accumulate(rates), 1)]
    return 1 + speeds.index(max(speeds)) if speeds else 1


def first_answers(samples: Iterator[Sample]) -> list[Sample]:
    """Take from the held-out samples those on which chains are scored."""
    first = list[Sample]()
    for sample in samples:
        first.append(sample)
        if len(first) == _MOST_ANSWERS or sum(len(x.text) for x in first) >= _MOST_TOKENS:
            break
    return first


def score_chains(
    drafter: Drafter,
    samples: Sequence[Sample],
    original: Sequence[Acceptance],
    pause: Callable[[], None] = lambda: None,
) -> dict[str, Chain]:
    """The chain of each format that holds an unpacked drafter. There are none if scoring fails.

    `original` is how the gate scored it, on answers that begin with those samples.
    """
    try:
        return _chains(drafter, samples, original, pause)
    except Exception as error:  # they are only advice, and the version is not yet registered
        log.warning("The version's exports could not be scored: %r", error)
        return {}


def _chains(
    drafter: Drafter,
    samples: Sequence[Sample],
    original: Sequence[Acceptance],
    pause: Callable[[], None],
) -> dict[str, Chain]:
    own = exported_part(drafter)
    if own is None or own.kind not in METHODS or own.taps != drafter.taps:
        return {}
    try:
        written = LAYOUTS[own.kind].write(own, "vllm")
    except ValueError:
        return {}
    if written.method not in METHODS:
        return {}
    longest = _LONGEST if own.kind == "eagle3" else written.drafts  # a block cannot grow
    chains, gated = {}, tokens_per_step(original[: len(samples)])
    for name in FORMATS if can_copy(own) else FORMATS[:1]:
        copies = name == PLUGIN_FORMAT
        scorer = ChainScorer(own.target, EngineConfig(), pause, length=longest, copies=copies)
        [long] = scorer.compare(Contender(own, samples[::2]))
        length = best_length(acceptance_by_position(long.recent))
        [chosen] = replace(scorer, length=length).compare(Contender(own, samples))
        chains[name] = Chain(length, tokens_per_step(chosen.recent), gated)
    return chains
