"""Draw speed against quality, with a line through each rule's settings."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure


class Point(NamedTuple):
    name: str  # those that agree up to a colon share a line
    speedup: float
    quality: float
    low: float
    high: float


def draw(points: Iterable[Point], least: float, caption: str, path: Path) -> None:
    """`least` is the lowest quality that will do."""
    lines = defaultdict(list)
    for point in sorted(points, key=lambda point: point.speedup):
        lines[point.name.partition(":")[0]].append(point)
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, own in lines.items():
        bars = [[max(0, x.quality - x.low) for x in own], [max(0, x.high - x.quality) for x in own]]
        speedups, qualities = [x.speedup for x in own], [x.quality for x in own]
        axes.errorbar(speedups, qualities, bars, marker="o", capsize=3, label=name)
    axes.axhline(least, color="grey", linestyle="--", label="the least that will do")
    axes.set(xlabel="Speed-up over exact speculation", ylabel="Quality")
    axes.set_title(caption, fontsize="medium")
    axes.legend()
    figure.savefig(path)
