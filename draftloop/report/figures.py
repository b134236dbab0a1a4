"""The report's numbers, from the registry and the captured traffic."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from math import inf
from typing import Literal, NamedTuple

from draftloop.config import target_name
from draftloop.data.traces import Trace
from draftloop.data.traffic import Traffic
from draftloop.registry.runs import run_times
from draftloop.registry.store import Store, model_name
from draftloop.registry.versions import Event, Route, Version, find_routes
from draftloop.report.slices import ONE_STREAM, UNDER_LOAD, Served, Slice, slice_of

_MOST_POINTS, _LEAST_REQUESTS = 60, 8  # per chart, and per point
PAUSE = 0.1  # of the whole time. With no request for longer, the chart's lines break


class Point(NamedTuple):
    time: float
    tokens_per_step: float
    speedup: float


@dataclass(frozen=True)
class Period:
    kind: Literal["retrain", "trial", "load"]
    start: float
    end: float | None  # None while it lasts


@dataclass(frozen=True)
class AtLoad:
    """One drafter's requests in one band of concurrency."""

    version: int | None  # None for a drafter with no version, such as lookup
    streams: str | None  # None if the traces do not say
    figures: Slice


@dataclass(frozen=True)
class Live:
    requests: int
    tokens: int  # after each answer's first
    tokens_per_step: float
    speedup: float
    time_saved: float  # a share of plain decoding's
    acceptance_by_position: list[float]
    points: list[Point]
    stretches: list[Slice]  # of time: one for each point
    by_load: list[AtLoad]


@dataclass(frozen=True)
class Section:
    target: str
    route: str
    versions: list[Version]
    events: list[Event]
    live: Live | None
    periods: list[Period]
    one_stream: AtLoad | None = None


def sections(store: Store, target: str | None, only_route: str | None) -> list[Section]:
    """A section for each route that has versions or captured traffic."""
    found = []
    routes = {route.name: route for route in find_routes(store, target, only_route)}
    folders = {traffic.folder.name: traffic for traffic in Traffic.all(store.root)}
    for name in sorted({*routes, *folders}):
        live = live_figures(folders[name].traces()) if name in folders else None
        model, _, slug = name.rpartition(".")
        asked = target is None or name == model_name(target_name(target), slug)
        if route := routes.get(name):
            found.append(_section(route, live))
        elif live and asked and only_route in (None, slug):
            found.append(
                _with_traffic(Section(model.replace("--", "/"), slug, [], [], live, []), None)
            )
    return found


def live_figures(traces: Iterable[Trace]) -> Live | None:
    by_id, runs = {}, Counter[int]()
    for trace in traces:
        if trace.accepted and trace.id not in by_id:
            by_id[trace.id] = Served.of(trace)
            runs.update(trace.accepted)
    if not by_id:
        return None
    served = sorted(by_id.values(), key=lambda request: request.created)
    stretches = [slice_of(served[start:end]) for start, end in pairwise(_cuts(served))]
    whole, steps = slice_of(served), runs.total()
    return Live(
        requests=len(served),
        tokens=sum(request.tokens for request in served),
        tokens_per_step=whole.tokens_per_step,
        speedup=whole.speedup,
        time_saved=1 - 1 / whole.speedup,
        acceptance_by_position=[
            sum(count for run, count in runs.items() if run > at) / steps for at in range(max(runs))
        ],
        points=[Point(x.end, x.tokens_per_step, x.speedup) for x in stretches],
        stretches=stretches,
        by_load=_by_load(served),
    )


def _cuts(served: Sequence[Served]) -> list[int]:
    """Where to divide the requests into the chart's points. No point reaches across a pause."""
    pause = PAUSE * (served[-1].created - served[0].created)
    resumed = [at for at, (a, b) in enumerate(pairwise(served), 1) if b.created - a.created > pause]
    size, cuts = max(_LEAST_REQUESTS, len(served) / _MOST_POINTS), [0]
    for start, end in pairwise([0, *resumed, len(served)]):
        parts = max(1, int((end - start) / size))
        cuts += [start + (end - start) * part // parts for part in range(1, parts + 1)]
    return cuts


def _by_load(served: Sequence[Served]) -> list[AtLoad]:
    """The newest version first, and its lightest load first."""
    groups: dict[tuple[int | None, str | None], list[Served]] = defaultdict(list)
    for request in served:
        groups[request.version, request.band].append(request)
    rows = [AtLoad(*key, slice_of(requests)) for key, requests in groups.items()]
    return sorted(rows, key=lambda row: (-(row.version or 0), row.figures.concurrency or inf))


def _section(route: Route, live: Live | None) -> Section:
    events, champion = route.events(), route.champion()
    periods = [Period("retrain", *span) for span in run_times(route, "retrain")] + _trials(events)
    return _with_traffic(
        Section(route.target, route.route, route.versions(), events, live, periods), champion
    )


def _with_traffic(section: Section, champion: int | None) -> Section:
    """Add the periods under load, and what one stream gains, by preference with the champion."""
    if section.live is None:
        return section
    periods = list(section.periods)
    for loaded, group in groupby(section.live.stretches, lambda x: x.finding in UNDER_LOAD):
        if loaded:
            own = list(group)
            periods.append(Period("load", own[0].start, own[-1].end))
    alone = [row for row in section.live.by_load if row.streams == ONE_STREAM]
    one_stream = min(alone, key=lambda row: row.version != champion, default=None)
    return replace(section, periods=sorted(periods, key=lambda x: x.start), one_stream=one_stream)


def _trials(events: Sequence[Event]) -> list[Period]:
    """Each canary, up to its version's next move. `events` are newest first."""
    trials, ends = [], dict[int, float | None]()
    for event in events:
        if event.stage == "canary" and event.time:
            trials.append(Period("trial", event.time, ends.get(event.version)))
        ends[event.version] = event.time
    return trials
