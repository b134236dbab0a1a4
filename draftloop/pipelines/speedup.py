"""What a step with drafts costs beside a plain one, in our engine or on the user's server."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from draftloop.backends.pool import concurrently
from draftloop.backends.upstream import Upstream
from draftloop.drafters.base import Drafter
from draftloop.engine.capacity import MOST_NODES, page_bytes
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.errors import UserError
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.models.cache.pages import pages_for

_STEPS = 7  # that are timed, for each budget
_SETTLING = 2  # steps before those, in which the drafter reads the prompt
_SERVER_TOKENS, _SERVER_ROUNDS = 16, 2
_LAYERS_PER_DRAFT = 2  # a drafter's layer and its head, counted in layers of the target


def best_speedup(lengths: Mapping[int, float], costs: Mapping[int, float]) -> float:
    """The speed-up at the best of the budgets. The engine stops drafting if none of them pays."""
    return max([1.0, *(lengths[nodes] / cost for nodes, cost in costs.items())])


def improved(lengths: Mapping[int, float], expected: float) -> dict[int, float]:
    """The acceptance length at each budget, once that at the largest has become `expected`.

    Each budget is taken as a chain, and a draft's chance of rejection falls alike in all.
    """
    largest = max(lengths)
    misses = {nodes: _miss_rate(length, nodes) for nodes, length in lengths.items()}
    factor = _miss_rate(expected, largest) / max(misses[largest], 1e-9)
    found = {nodes: float(_length(min(1, factor * miss), nodes)) for nodes, miss in misses.items()}
    return found | {largest: expected}


def _length(miss: float | np.ndarray, nodes: int) -> np.ndarray:
    return np.polyval(np.ones(nodes + 1), 1 - miss)


def _miss_rate(length: float, nodes: int) -> float:
    misses = np.linspace(1, 0, 1001)
    return float(np.interp(length, _length(misses, nodes), misses))


def engine_costs(
    drafter: Drafter, config: EngineConfig, prompt: list[int], budgets: Sequence[int], streams: int
) -> dict[int, float]:
    """The time of a step at each budget, divided by that of a plain step.

    Every stream continues `prompt`, so that it is prefilled once. The budgets take turns, so that
    a slow spell of the machine hits all of them. One that a pass has no rows for is left out.
    """
    budgets = [nodes for nodes in budgets if nodes * streams <= MOST_NODES]
    target, engines = drafter.target, {}
    for nodes in 0, *budgets:
        tokens = min((_SETTLING + _STEPS + 2) * (nodes + 1), target.shape.context // 2)
        text = prompt[-(target.shape.context - tokens) :]
        pages = pages_for(len(text)) + streams * (pages_for(tokens + nodes) + 2)
        settings = replace(
            config,
            budget=nodes,
            max_requests=streams,
            prefill_rows=len(text) + streams * PAGE_SIZE,
            kv_gib=(pages + 1) * page_bytes(target) / 2**30,
            prefix_gib=None,
        )
        engines[nodes] = engine = Engine(target, settings)
        sampling = Sampling(max_tokens=tokens, ignore_eos=True)
        for _ in range(streams):
            engine.add(engine.request(text, sampling, drafter if nodes else None))
    times: dict[int, list[float]] = {nodes: [] for nodes in engines}
    while engines:
        for nodes, engine in list(engines.items()):
            if len(engine.step()) == streams:
                times[nodes].append(sum(engine.step_seconds.values()))
            if len(times[nodes]) == _SETTLING + _STEPS or not engine.busy:
                for request in [*engine.scheduler.running, *engine.scheduler.waiting]:
                    engine.cancel(request)
                del engines[nodes]
    if not all(times.values()):
        raise UserError(f"--concurrency {streams}: so many requests do not fit on this device.")
    plain, *others = (statistics.median(own[_SETTLING:] or own) for own in times.values())
    return {nodes: seconds / plain for nodes, seconds in zip(budgets, others, strict=True)}


def server_cost(
    server: Upstream, prompt: list[int], chain: int, streams: int, layers: int
) -> float:
    """The time of a step with a chain of drafts, divided by that of a plain step.

    The server has no drafter to time. So verifying is timed as a plain step of as many rows, and
    drafting is counted as a share of the target's `layers`.
    """
    plain, verifying = (_step_seconds(server, prompt, n) for n in (streams, streams * (chain + 1)))
    return max(1.0, verifying / plain) + chain * _LAYERS_PER_DRAFT / layers


def _step_seconds(server: Upstream, prompt: list[int], streams: int) -> float:
    def seconds(tokens: int) -> float:
        start, how = time.perf_counter(), Sampling(max_tokens=tokens, ignore_eos=True)
        list(concurrently(lambda _: server.complete(prompt, how), range(streams), streams))
        return time.perf_counter() - start

    rounds = [(seconds(1), seconds(1 + _SERVER_TOKENS)) for _ in range(_SERVER_ROUNDS)]
    first, whole = map(min, zip(*rounds, strict=True))
    return (whole - first if whole > first else whole) / _SERVER_TOKENS
