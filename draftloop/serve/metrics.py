"""One replica's Prometheus metrics, under vLLM's names, and their sum over replicas."""

import time
from collections import Counter as Tally
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.metrics_core import Metric

from draftloop.backends.answer import Answer
from draftloop.drafters.base import MOST_ROUTES

Snapshot = list[list[Any]]  # per family: name, help, type, and samples of name, labels and value

_SECONDS = (*(m * 10**e for e in (-3, -2, -1, 0, 1, 2) for m in (1, 2.5, 5, 7.5)), 1000)
_TOKENS = tuple(m * 10**e for e in range(6) for m in (1, 2, 5))
_POSITIONS = 16
RUNNING = "vllm:num_requests_running", "In the batch."
WAITING = "vllm:num_requests_waiting", "Queued."
KV_USAGE = "vllm:kv_cache_usage_perc", "KV in use, from 0 to 1."  # averaged over replicas
REGISTRY_ERRORS = "draftloop:registry_errors", "Replicas that cannot follow the registry."


class Metrics:
    def __init__(self, model: str, scrape: Callable[[], Snapshot] = list) -> None:
        """`scrape` gives a back end's own series, which take the place of ours."""
        self._scrape = scrape
        self._registry, self._model, self._routes = CollectorRegistry(), model, set[str]()
        count, seconds = self._counter, self._histogram
        self._prompt = count("vllm:prompt_tokens", "Prompt tokens.")()
        self._generated = count("vllm:generation_tokens", "Tokens written.")()
        self._queried = count("vllm:prefix_cache_queries", "Prompt tokens looked up.")()
        self._hits = count("vllm:prefix_cache_hits", "Prompt tokens found cached.")()
        self._finished = count("vllm:request_success", "Answers finished.", "finished_reason")
        self._drafts = count("vllm:spec_decode_num_drafts", "Steps that verified drafts.")()
        self._drafted = count("vllm:spec_decode_num_draft_tokens", "Drafts verified.")()
        self._accepted = count("vllm:spec_decode_num_accepted_tokens", "Drafts accepted.")()
        self._at = count("vllm:spec_decode_num_accepted_tokens_per_pos", "By depth.", "position")
        by = "route", "drafter", "version"
        self._by_version = [
            count(f"draftloop:{name}", meaning, *by)
            for name, meaning in (
                ("steps", "Target passes after the prefill."),
                ("step_tokens", "Tokens that those passes gave."),
                ("drafted_tokens", "Drafts verified."),
                ("accepted_tokens", "Drafts accepted."),
            )
        ]
        self.swaps = count("draftloop:swaps", "Changes of a route's champion.")()
        self.dropped_captures = count("draftloop:dropped_captures", "Traces not written.")()
        self._refused = count("draftloop:refused_requests", "By HTTP status.", "status")
        self.cancelled = count("draftloop:cancelled_requests", "Answers hung up on.")()
        self.first_token = seconds("vllm:time_to_first_token_seconds", "Until the first token.")
        self.between_chunks = seconds("vllm:inter_token_latency_seconds", "Between chunks.")
        self._per_token = seconds("vllm:request_time_per_output_token_seconds", "After the first.")
        self._whole = seconds("vllm:e2e_request_latency_seconds", "From arrival to the end.")
        self._phases = [
            seconds(f"vllm:request_{phase}_time_seconds", "One phase of a request.")
            for phase in ("queue", "prefill", "decode")
        ]
        self._lengths = [
            self._histogram(f"vllm:request_{part}_tokens", "Per request.", _TOKENS)
            for part in ("prompt", "generation")
        ]
        self.gauge("draftloop:replicas", "Replicas that report.", lambda: 1)
        for status in 429, 500:  # a rate needs a zero to rise from
            self._refused(str(status))

    def _counter(self, name: str, meaning: str, *labels: str) -> Any:
        counter = Counter(name, meaning, ["model_name", *labels], registry=self._registry)
        return lambda *values: counter.labels(self._model, *values)

    def _histogram(self, name: str, meaning: str, buckets: Iterable[float] = _SECONDS) -> Histogram:
        family = Histogram(
            name, meaning, ["model_name"], buckets=tuple(buckets), registry=self._registry
        )
        return family.labels(self._model)

    def gauge(self, name: str, meaning: str, read: Any) -> None:
        family = Gauge(name, meaning, ["model_name"], registry=self._registry)
        family.labels(self._model).set_function(read)

    def refused(self, status: int) -> None:
        self._refused(str(status)).inc()

    def finished(
        self, answer: Answer, arrived: float, started: float | None, first_token: float | None
    ) -> None:
        """Count a finished answer. The times are from `time.perf_counter`, where they are known."""
        now, written = time.perf_counter(), answer.length
        self._finished(str(answer.finish_reason)).inc()
        if not answer.choice:
            self._prompt.inc(answer.prompt_length)
            self._queried.inc(answer.prompt_length)
            self._hits.inc(answer.reused)
        self._generated.inc(written)
        self._whole.observe(now - arrived)
        moments = arrived, started, first_token, now
        for histogram, start, end in zip(self._phases, moments, moments[1:], strict=False):
            if start is not None and end is not None:
                histogram.observe(max(0.0, end - start))
        for histogram, length in zip(self._lengths, (answer.prompt_length, written), strict=True):
            histogram.observe(length)
        if written > 1 and first_token is not None:
            self._per_token.observe((now - first_token) / (written - 1))
        if answer.accepted is not None:
            self._speculation(answer, answer.accepted)

    def _speculation(self, answer: Answer, runs: list[int]) -> None:
        accepted = sum(runs)
        self._drafts.inc(answer.drafted_steps)
        self._drafted.inc(answer.drafted)
        self._accepted.inc(accepted)
        for position in range(0 if answer.averaged else min(_POSITIONS, max(runs, default=0))):
            self._at(str(position)).inc(sum(run > position for run in runs))
        if len(self._routes) < MOST_ROUTES:
            self._routes.add(answer.origin.route)
        route = answer.origin.route if answer.origin.route in self._routes else "(other)"
        amounts = len(runs), max(0, answer.length - 1), answer.drafted, accepted
        for counter, amount in zip(self._by_version, amounts, strict=True):
            counter(route, answer.drafter, str(answer.version or "")).inc(amount)

    def snapshot(self) -> Snapshot:
        families = *snapshot_of(self._registry.collect()), *self._scrape()
        return list({family[0]: family for family in families}.values())


def snapshot_of(families: Iterable[Metric]) -> Snapshot:
    return [
        [x.name, x.documentation, x.type, [s[:3] for s in x.samples if "_created" not in s.name]]
        for x in families
    ]


def added_up(live: list[Snapshot], retired: Iterable[Snapshot] = ()) -> Snapshot:
    """Sum replicas' metrics. A retired replica's counters stay, so that none ever falls."""
    families: dict[tuple[str, str, str], Tally[Any]] = {}
    counts = ([family for family in snapshot if family[2] != "gauge"] for snapshot in retired)
    for snapshot in (*live, *counts):
        for name, meaning, kind, samples in snapshot:
            sums = families.setdefault((name, meaning, kind), Tally())
            among = len(live) if name == KV_USAGE[0] else 1
            for sample, labels, value in samples:
                sums[sample, tuple(labels.items())] += value / among
    return [
        [*family, [(sample, dict(labels), value) for (sample, labels), value in sums.items()]]
        for family, sums in families.items()
    ]


def exposition(snapshot: Snapshot, route: str | None = None) -> bytes:
    """Prometheus's text format. With `route`, no other route's series."""

    class Collector:
        def collect(self) -> Iterator[Metric]:
            for name, meaning, kind, samples in snapshot:
                family = Metric(name, meaning, kind)
                for sample, labels, value in samples:
                    if route is None or labels.get("route", route) == route:
                        family.add_sample(sample, labels, value)
                yield family

    return generate_latest(Collector())
