"""A system under test in this process: an engine, with or without a drafter."""

import time
import uuid
from collections import defaultdict
from collections.abc import Sequence

from draftloop.bench.interleave import Answer, BatchResult, Case
from draftloop.drafters.base import Drafter, Origin
from draftloop.engine.engine import Engine
from draftloop.engine.relaxed.base import RelaxedRule
from draftloop.engine.request import Request


class Local:
    def __init__(
        self,
        engine: Engine,
        drafter: Drafter | None,
        route: str | None = None,
        rule: RelaxedRule | None = None,
    ) -> None:
        """By default each repeat has a route of its own, so that it finds no cached prefix, and
        no earlier answer that a drafter could copy."""
        self._engine, self._drafter, self._rule = engine, drafter, rule
        self._route, self._id = route, uuid.uuid4().hex
        engine.warm_up(drafter)

    def __call__(self, cases: Sequence[Case], repeat: int) -> BatchResult:
        engine, origin = self._engine, Origin(self._route or f"{self._id}-{repeat}")
        requests = [
            engine.request(x.tokens, x.sampling, self._drafter, origin=origin, rule=self._rule)
            for x in cases
        ]
        for request in requests:
            engine.add(request)
        result = BatchResult(parts=defaultdict(float))
        first: dict[Request, float] = {}
        last: dict[Request, float] = {}
        while engine.busy:
            decoding = all(request.decoding or request.finish_reason for request in requests)
            before, start = sum(len(request.text) for request in requests), time.perf_counter()
            advanced = engine.step()
            seconds = time.perf_counter() - start
            result.seconds += seconds
            for request in advanced:
                first.setdefault(request, result.seconds)
                last[request] = result.seconds
            if decoding:
                result.decoding_seconds += seconds
                result.decoding_tokens += sum(len(request.text) for request in requests) - before
                for part, spent in engine.step_seconds.items():
                    result.parts[part] += spent
                result.parts["other"] += seconds - sum(engine.step_seconds.values())
        result.answers = [
            Answer(
                tuple(r.answer),
                len(r.answer),
                first[r],
                last[r],
                r.steps,
                r.accepted,
                r.reused / r.prompt_length,
            )
            for r in requests
        ]
        return result
