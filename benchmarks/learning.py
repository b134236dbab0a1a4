"""Replay one kind of traffic, then another, then both, against `serve --learn` in an empty home.

    python benchmarks/learning.py --target MODEL --data FOLDER --home NEW --plot learning.svg

FOLDER holds math.jsonl, sql.jsonl and their `_test` files. Traffic comes in bursts of 50 requests,
16 at a time, and pauses while a retrain runs. Each new champion is measured on test prompts, one
at a time, with `"store": false`. The frozen drafter is the champion at the end of the first phase.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from endpoint import Client, retraining, serving

from draftloop.data.prompts import Prompt, read_prompts

BURST, STREAMS = 50, 16
KINDS = "math", "sql"


class Run:
    def __init__(self, client: Client, home: Path, tests: dict[str, list[Prompt]]) -> None:
        self.points: list[dict[str, Any]] = []
        self.sent = 0
        self._client, self._home, self._tests = client, home, tests

    def measure(self, kind: str) -> float:
        """Tokens per step. It is taken again only if the champion has changed."""
        version = self._client.ask(self._tests[kind][0], False, 1).speculation["version"]
        known = [p for p in self.points if (p["kind"], p["version"]) == (kind, version)]
        if known:
            value = known[-1]["tokens_per_step"]
        else:
            replies = self._client.crowd(self._tests[kind], 1, store=False)
            tokens = sum(reply.usage.completion_tokens - 1 for reply in replies)
            value = round(tokens / sum(reply.speculation["steps"] for reply in replies), 3)
        point = {"requests": self.sent, "kind": kind, "version": version, "tokens_per_step": value}
        self.points.append(point)
        if not known:
            print(json.dumps(point), flush=True)
        return float(value)

    def phase(self, prompts: list[Prompt], kinds: tuple[str, ...]) -> None:
        for start in range(0, len(prompts), BURST):
            self.sent += len(
                self._client.crowd(prompts[start : start + BURST], STREAMS, store=True)
            )
            while retraining(self._home):
                time.sleep(1)
            for kind in kinds:
                self.measure(kind)


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib import figure, rcParams

    rcParams["svg.fonttype"] = "none"
    page = figure.Figure((8, 3.6), layout="constrained")
    axes, borders = page.subplots(), report["phases"]
    for kind, colour, begins in ("math", "C0", 0), ("sql", "C1", borders[0]):
        shown = [p for p in report["points"] if p["kind"] == kind and p["requests"] >= begins]
        xs, ys = ([point[key] for point in shown] for key in ("requests", "tokens_per_step"))
        axes.step(xs, ys, colour, where="post", linewidth=2, label=f"{kind}: learning")
        frozen, lookup = report["frozen"][kind], report["lookup"][kind]
        axes.hlines(
            frozen, borders[0], borders[2], colour, "dashed", label=f"{kind}: frozen", linewidth=1
        )
        axes.hlines(
            lookup, begins, borders[2], colour, "dotted", label=f"{kind}: lookup", linewidth=1
        )
    for start, end, name in zip([0, *borders], borders, ("math", "SQL", "both"), strict=False):
        axes.axvline(end, color="0.8", linewidth=1)
        axes.text((start + end) / 2, 1.02, name, ha="center", transform=axes.get_xaxis_transform())
    axes.set(
        xlabel="Requests served",
        ylabel="Tokens per step, on test prompts",
        xlim=(0, borders[2]),
        ylim=(1, None),
    )
    axes.spines[["top", "right"]].set_visible(False)
    page.legend(loc="outside right center", frameon=False)
    page.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--home", type=Path, required=True)
    parser.add_argument("--plot", type=Path, required=True)
    parser.add_argument("--requests", type=int, nargs=3, default=[1000, 600, 300])
    parser.add_argument("--tests", type=int, default=20, help="prompts of each kind")
    args = parser.parse_args()
    if args.home.exists():
        parser.error("--home must be new")

    first, second, both = args.requests
    math, sql = (
        list(read_prompts(str(args.data / f"{k}.jsonl"), sum(args.requests))) for k in KINDS
    )
    tests = {k: list(read_prompts(str(args.data / f"{k}_test.jsonl"), args.tests)) for k in KINDS}
    mix = [prompt for pair in zip(math[first:], sql[second:], strict=False) for prompt in pair]
    with serving(args.target, args.home, "--learn") as client:
        run = Run(client, args.home, tests)
        lookup = {kind: run.measure(kind) for kind in KINDS}
        run.phase(math[:first], ("math",))
        frozen = {kind: run.measure(kind) for kind in KINDS}
        run.phase(sql[:second], ("sql",))
        run.measure("math")
        run.phase(mix[:both], KINDS)
    borders = [first, first + second, first + second + both]
    report = {"phases": borders, "lookup": lookup, "frozen": frozen, "points": run.points}
    args.plot.with_suffix(".json").write_text(json.dumps(report))
    plot(report, args.plot)


if __name__ == "__main__":
    main()
