"""The report as HTML. Jinja escapes every value but the charts, which hold no user's text."""

import io
import time
from datetime import UTC, datetime
from math import inf, nan
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from matplotlib import dates, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from draftloop.registry.versions import Event
from draftloop.report.figures import PAUSE, Live, Period, Section
from draftloop.report.slices import Slice

_BLUE, _GREEN, _RED, _GREY = "#2563eb", "#15803d", "#b91c1c", "#6b7280"
_PERIODS = {
    "load": ("Under load", "#e5e7eb"),
    "retrain": ("Retrain", "#fef3c7"),
    "trial": ("Trial", "#dcfce7"),
}
_MARKS = {"promoted": _GREEN, "rolled back": _RED}
_STYLE: Any = {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}


def render(sections: list[Section]) -> str:
    loader = FileSystemLoader(Path(__file__).parent)
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    jinja.filters["moment"] = lambda seconds: f"{_moment(seconds):%Y-%m-%d %H:%M}"
    jinja.filters["share"] = lambda share: "" if share is None else f"{share:.0%}"
    page = jinja.get_template("page.html")
    return page.render(sections=sections, charts=_charts, now=time.time())


@rc_context(_STYLE)
def _charts(live: Live, events: list[Event], periods: list[Period]) -> Markup:
    figure = Figure((10, 4), layout="constrained")
    axes = figure.subplot_mosaic("HP;LP", width_ratios=(3, 1), height_ratios=(3, 1))
    history, load, positions = axes["H"], axes["L"], axes["P"]
    history.sharex(load)
    first, last = live.stretches[0].start, live.stretches[-1].end
    _plot(history, live.stretches, "tokens_per_step", color=_BLUE, label="Tokens per step")
    _plot(history, live.stretches, "speedup", color="#ea580c", label="Speed over plain decoding")
    _plot(load, live.stretches, "concurrency", color=_GREY)
    history.axhline(1, color=_GREY, linewidth=0.6)
    for kind, (label, colour) in _PERIODS.items():
        shown = [x for x in periods if x.kind == kind and (x.end or inf) >= first]
        for at, period in enumerate(shown):
            span = _day(max(first, period.start)), _day(period.end or max(last, period.start))
            history.axvspan(*span, color=colour, linewidth=0, label=None if at else label)
            load.axvspan(*span, color=colour, linewidth=0)
    for event in events:
        if event.stage in _MARKS and event.time and event.time >= first:
            day, colour = _day(event.time), _MARKS[event.stage]
            history.axvline(day, color=colour, linestyle=":")
            place = history.get_xaxis_transform()
            history.text(day, 0.93, f"v{event.version} ", color=colour, ha="right", transform=place)
    load.xaxis.set_major_locator(locator := dates.AutoDateLocator(tz=UTC))
    load.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, tz=UTC))
    load.set(ylabel="Streams", ylim=(0, 1.2 * max(x.concurrency or 1 for x in live.stretches)))
    highest = max(max(x.tokens_per_step, x.speedup) for x in live.stretches)
    history.set(ylim=(0, 1.2 * highest), title="Over time, in UTC")
    history.tick_params(labelbottom=False)
    figure.legend(frameon=False, loc="outside lower left", ncols=5)

    shares = live.acceptance_by_position
    positions.bar(range(1, len(shares) + 1), shares, color=_BLUE)
    positions.set(title="Steps that kept draft n", ylim=(0, 1))
    positions.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    positions.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    figure.savefig(drawn := io.StringIO(), format="svg")
    return Markup("<svg" + drawn.getvalue().partition("<svg")[2])


def _plot(axes: Axes, stretches: list[Slice], figure: str, **style: Any) -> None:
    """Plot one figure of each stretch. The line breaks where no request came for long."""
    pause = PAUSE * (stretches[-1].end - stretches[0].start)
    days, values, end = [], [], stretches[0].start
    for stretch in stretches:
        if stretch.start - end > pause:
            days.append(_day(end))
            values.append(nan)
        days.append(_day(end := stretch.end))
        values.append(getattr(stretch, figure) or nan)
    axes.plot(days, values, ".-", **style)


def _day(seconds: float) -> float:
    return float(dates.date2num(_moment(seconds)))


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
