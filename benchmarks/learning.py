"""Replay one kind of traffic, then another, then both, against `serve --learn` in an empty home.

    python benchmarks/learning.py --target MODEL --data FOLDER --home NEW --plot learning.svg

FOLDER holds math.jsonl, sql.jsonl and their `_test` files. Traffic comes in bursts of 5 requests, a
second apart, and pauses while a retrain runs. Few run at once, since a trial waits under heavy
load. The server has the default settings, but writes traces and polls every second, so that a lag
counts as requests and not as time. Each new champion is measured on test prompts, one at a time,
with `"store": false`. The frozen drafter is the champion at the end of the first phase.

With `--work`, a work folder of family.py, the first phase is not served. That folder's answers,
in one file or in several that follow each other, are stored as traffic. Any that it lacks are
generated. One retrain makes the first champion from them.

The last line has SQL's tokens per step after `--mark` of its requests, how many of them it took to
pass `--goal`, and math's lowest score since the first phase, as a share of its best until then.
"""

import argparse
import json
import time
import uuid
from itertools import accumulate
from pathlib import Path
from typing import Any

from endpoint import Client, retraining, serving
from family import Bench

import draftloop
from draftloop.config import load_config, parse_assignment
from draftloop.data.prompts import Prompt, read_prompts
from draftloop.data.samples import Samples
from draftloop.data.traces import Trace
from draftloop.data.traffic import Traffic
from draftloop.drafters.base import Narrowed
from draftloop.registry.resolve import open_target
from draftloop.train.trainer import first_taps

BURST, PAUSE, FILE = 5, 1.0, 32
CLOCKS = "capture.flush_seconds=1", "learn.poll_seconds=1", "serve.poll_seconds=1"
KINDS = "math", "sql"


class Run:
    def __init__(
        self, client: Client, home: Path, tests: dict[str, list[Prompt]], streams: int
    ) -> None:
        self.points: list[dict[str, Any]] = []
        self.sent = 0
        self._client, self._home, self._tests, self._streams = client, home, tests, streams

    def measure(self, kind: str) -> float:
        """Tokens per step. It is taken again only if the champion has changed."""
        version = self._client.ask(self._tests[kind][0], False, 1).speculation["version"]
        known = [p for p in self.points if (p["kind"], p["version"]) == (kind, version)]
        if known:
            value = known[-1]["tokens_per_step"]
        else:
            replies = self._client.crowd(self._tests[kind], 1, store=False)
            if any(reply.speculation["version"] != version for reply in replies):
                return self.measure(kind)  # the champion changed meanwhile
            tokens = sum(reply.usage.completion_tokens - 1 for reply in replies)
            value = round(tokens / sum(reply.speculation["steps"] for reply in replies), 3)
        point = {"requests": self.sent, "kind": kind, "version": version, "tokens_per_step": value}
        self.points.append(point)
        if not known:
            print(json.dumps(point), flush=True)
        return float(value)

    def phase(self, prompts: list[Prompt], kinds: tuple[str, ...]) -> None:
        for start in range(0, len(prompts), BURST):
            burst = prompts[start : start + BURST]
            self.sent += len(self._client.crowd(burst, self._streams, store=True))
            time.sleep(PAUSE)
            if retraining(self._home):
                print(json.dumps({"requests": self.sent, "retraining": True}), flush=True)
                while retraining(self._home):
                    time.sleep(1)
                time.sleep(3 * PAUSE)  # for the replica to load a challenger
            for kind in kinds:
                self.measure(kind)


def first_answers(bench: Bench, prompts: Path, count: int) -> Samples:
    """The answers to the first `count` prompts, from as many of the folder's files as it takes."""
    args, answers = bench.args, Samples([])
    while (skip := len(answers)) < count:
        stored = args.work.glob(f"{prompts.stem}-{skip}-*.lessons")
        sizes = (int(file.stem.rpartition("-")[2]) for file in stored)
        args.skip, args.limit = skip, max(sizes, default=count - skip)
        if not (more := bench.samples(str(prompts))):
            raise SystemExit(f"{prompts} has fewer than {count} prompts.")
        answers = Samples(answers.places + more.places)
    if (held := answers[0].taps.shape[1]) != len(bench.taps):
        raise SystemExit(f"{args.work} holds {held} taps, and the kinds now take {bench.taps}.")
    return answers.part(slice(count))


def learn_offline(args: argparse.Namespace, count: int) -> None:
    """Store the work folder's first math answers as traffic, and promote what a retrain makes."""
    bench = Bench(argparse.Namespace(**vars(args), max_tokens=128))
    settings = dict(map(parse_assignment, args.set))
    config = load_config([], {"home": args.home, "target": args.target, **settings})
    target, route = open_target(config)
    stored = first_answers(bench, args.data / "math.jsonl", count)
    traffic, taps = Traffic(route.store.root, route.name), first_taps(config.training, target)
    for start in range(0, count, FILE):
        samples = list(Narrowed(stored.part(slice(start, start + FILE)), taps, bench.taps))
        traces = [
            Trace(
                x.text, x.prompt_length, "{}", route.route, created=time.time(), id=uuid.uuid4().hex
            )
            for x in samples
        ]
        traffic.add(target.source.fingerprint, traces, samples, taps)
    result = draftloop.retrain(args.target, home=args.home, settings=settings)
    if result.version is None:
        raise SystemExit(f"No first champion was trained: {result.decision}")
    draftloop.promote(result.version, args.target, home=args.home)


def summary(points: list[dict[str, Any]], shift: int, mark: int, goal: float) -> dict[str, Any]:
    math, sql = (
        [(p["requests"] - shift, p["tokens_per_step"]) for p in points if p["kind"] == kind]
        for kind in KINDS
    )
    bests = accumulate((x for _, x in math), max)
    kept = min(x / best for (sent, x), best in zip(math, bests, strict=True) if sent >= 0)
    return {
        f"sql_after_{mark}": [x for sent, x in sql if sent <= mark][-1],
        f"sql_requests_to_{goal}": next((sent for sent, x in sql if sent >= 0 and x > goal), None),
        "math_share_of_best": round(kept, 3),
    }


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib import figure, rcParams

    rcParams["svg.fonttype"] = "none"
    page = figure.Figure((8, 3.6), layout="constrained")
    axes, borders = page.subplots(), report["phases"]
    for kind, colour, begins in ("math", "C0", 0), ("sql", "C1", borders[0]):
        shown = [p for p in report["points"] if p["kind"] == kind and p["requests"] >= begins]
        xs, ys = ([point[key] for point in shown] for key in ("requests", "tokens_per_step"))
        axes.step(xs, ys, colour, where="post", linewidth=2, label=f"{kind}: learning")
        frozen, lookup = report["frozen"][kind], report["lookup"].get(kind)
        axes.hlines(
            frozen, borders[0], borders[2], colour, "dashed", label=f"{kind}: frozen", linewidth=1
        )
        if lookup:
            axes.hlines(
                lookup, begins, borders[2], colour, "dotted", label=f"{kind}: lookup", linewidth=1
            )
    origin = report["points"][0]["requests"]
    for start, end, name in zip([origin, *borders], borders, ("math", "SQL", "both"), strict=False):
        axes.axvline(end, color="0.8", linewidth=1)
        if start < end:
            axes.text(
                (start + end) / 2, 1.02, name, ha="center", transform=axes.get_xaxis_transform()
            )
    axes.set(
        xlabel="Requests served",
        ylabel="Tokens per step, on test prompts",
        xlim=(origin, borders[2]),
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
    parser.add_argument("--streams", type=int, default=2)
    parser.add_argument("--work", type=Path)
    parser.add_argument("--mark", type=int, default=125)
    parser.add_argument("--goal", type=float, default=2.8)
    parser.add_argument("--set", action="append", default=[], help="key=value")
    args = parser.parse_args()
    if args.home.exists():
        parser.error("--home must be new")
    args.plot.parent.mkdir(parents=True, exist_ok=True)

    first, second, both = args.requests
    math, sql = (
        list(read_prompts(str(args.data / f"{k}.jsonl"), sum(args.requests))) for k in KINDS
    )
    tests = {k: list(read_prompts(str(args.data / f"{k}_test.jsonl"), args.tests)) for k in KINDS}
    mix = [prompt for pair in zip(math[first:], sql[second:], strict=False) for prompt in pair]
    if args.work:
        learn_offline(args, first)
    flags = [part for setting in (*CLOCKS, *args.set) for part in ("--set", setting)]
    with serving(args.target, args.home, "--learn", *flags) as client:
        run, lookup = Run(client, args.home, tests, args.streams), {}
        if args.work:
            run.sent = first
        else:
            lookup = {kind: run.measure(kind) for kind in KINDS}
            run.phase(math[:first], ("math",))
        frozen = {kind: run.measure(kind) for kind in KINDS}
        run.phase(sql[:second], KINDS)
        run.phase(mix[:both], KINDS)
    borders = [first, first + second, first + second + both]
    report = {"phases": borders, "lookup": lookup, "frozen": frozen, "points": run.points}
    args.plot.with_suffix(".json").write_text(json.dumps(report))
    print(json.dumps(summary(run.points, first, args.mark, args.goal)))
    plot(report, args.plot)


if __name__ == "__main__":
    main()
