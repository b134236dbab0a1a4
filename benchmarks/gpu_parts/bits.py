"""Whether tokens and logprobs keep their bits under drafts, batches and chunks, in the engine."""

from typing import Any

from draftloop.drafters.base import Drafter
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from gpu_parts.model import (
    answer,
    engine_for,
    graphs_switched_off,
    prompts,
    random_eagle3,
    random_target,
    script_acceptance,
)

_OPTIONS: list[dict[str, Any]] = [
    {},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "logit_bias": {7: 2.0}},
    {"temperature": 0.8, "top_p": 0.9, "seed": 1},
    {"temperature": 1.2, "top_k": 20, "min_p": 0.02, "presence_penalty": 0.5, "seed": 2},
]
_COPIES = 4  # of each request, in a batch


def measure(toy: bool) -> dict[str, Any]:
    target, (length, tokens) = random_target(toy), (20, 12) if toy else (500, 64)
    streams = _COPIES * len(_OPTIONS)
    samplings = [Sampling(max_tokens=tokens, logprobs=5, **options) for options in _OPTIONS]
    jobs = list(zip(prompts(target, len(samplings), length), samplings, strict=True))
    engine = engine_for(target, streams, length + tokens, budget=15)
    plain = [answer(engine, *job) for job in jobs]

    def same(engine: Engine, drafter: Drafter | None, at_once: int) -> tuple[bool, int]:
        """Whether all answers are plain decoding's, and how many drafts were accepted."""
        requests = [engine.request(*job, drafter) for job in jobs * (_COPIES if at_once > 1 else 1)]
        list(engine.run(requests, at_once))
        pairs = zip(requests, plain * _COPIES, strict=False)
        equal = all(x.logprobs == y.logprobs and not x.drafter_failed for x, y in pairs)
        return equal, sum(sum(request.accepted) for request in requests)

    drafter = random_eagle3(target)
    found = {f"in a batch of {streams}": same(engine, None, streams)[0]}
    found["with a random eagle3"] = same(engine, drafter, streams)[0]
    engine.scheduler.prefill_rows = length // 3
    script_acceptance(engine, [request.text for request in plain])
    for way, at_once in ("alone", 1), ("in a batch", streams):
        equal, accepted = same(engine, drafter, at_once)
        found[f"with chunks and accepted drafts, {way}"] = equal and accepted > 0
    figures = {"model": target.source.name, "graphs switched off": graphs_switched_off(engine)}
    figures["not exact because"] = target.inexact_because or "it is exact"
    proofs = {f"same tokens and logprobs {way}": equal for way, equal in found.items()}
    # The reference kernels promise no bits, and a CPU without Numba has no others.
    return (
        figures
        | proofs
        | {"bits proved": None if toy and target.inexact_because else all(found.values())}
    )
