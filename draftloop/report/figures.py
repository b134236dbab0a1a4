"""The report's numbers, from the registry and the captured traffic."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from draftloop.config import target_name
from draftloop.data.traces import Trace
from draftloop.data.traffic import Traffic
from draftloop.registry.store import Store, model_name
from draftloop.registry.versions import Route, Version, find_routes

_MOST_POINTS, _LEAST_REQUESTS = 60, 8  # per chart, and per point


class Point(NamedTuple):
    time: float
    tokens_per_step: float
    speedup: float


class Event(NamedTuple):
    time: float | None  # unknown for a version with no `events`
    version: int
    stage: str
    reason: str


@dataclass(frozen=True)
class Live:
    requests: int
    tokens: int  # after each answer's first
    tokens_per_step: float
    speedup: float
    time_saved: float  # a share of plain decoding's
    acceptance_by_position: list[float]
    points: list[Point]


@dataclass(frozen=True)
class Section:
    target: str
    route: str
    versions: list[Version]
    events: list[Event]
    live: Live | None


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
            found.append(Section(route.target, slug, route.versions(), _events(route), live))
        elif live and asked and only_route in (None, slug):
            found.append(Section(model.replace("--", "/"), slug, [], [], live))
    return found


def live_figures(traces: Iterable[Trace]) -> Live | None:
    rows, runs = {}, Counter[int]()
    for trace in traces:
        if trace.accepted and trace.id not in rows:
            tokens, steps = len(trace.text) - trace.prompt_length - 1, len(trace.accepted)
            rows[trace.id] = trace.created, tokens, steps, trace.passes or steps
            runs.update(trace.accepted)
    if not rows:
        return None
    table = np.array(sorted(rows.values()))
    parts = np.array_split(table, np.clip(len(table) // _LEAST_REQUESTS, 1, _MOST_POINTS))
    whole, steps = _point(table), runs.total()
    return Live(
        requests=len(table),
        tokens=int(table[:, 1].sum()),
        tokens_per_step=whole.tokens_per_step,
        speedup=whole.speedup,
        time_saved=1 - 1 / whole.speedup,
        acceptance_by_position=[
            sum(count for run, count in runs.items() if run > at) / steps for at in range(max(runs))
        ],
        points=[_point(part) for part in parts],
    )


def _point(table: np.ndarray) -> Point:
    _, tokens, steps, passes = table.sum(0).tolist()
    return Point(float(table[-1, 0]), tokens / steps, tokens / passes)


def _events(route: Route) -> list[Event]:
    """The rollout events of all the route's versions, newest first."""
    events = []
    for version, facts in route.all_facts().items():
        stage, _, reason = facts.get("rollout", "").partition(": ")
        told = json.loads(facts.get("events", "[]")) or ([(None, stage, reason)] if stage else [])
        events += [Event(time, version, *rest) for time, *rest in told]
    return sorted(events, key=lambda event: (event.time or 0, event.version))[::-1]
