"""Long prompts: what a repeated prefix saves, and how memory grows with the context.

    python benchmarks/context.py --target MODEL --prompts test.jsonl --home HOME

Prompts are run together into one long text. Memory is each request's peak resident size above that
of the warmed-up engine, in a process of its own. Linux only.
"""

import argparse
import json
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from draftloop.config import Config, given, load_config
from draftloop.data.prompts import read_prompts
from draftloop.drafters.base import Drafter
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.registry.resolve import open_target, resolve_drafter

PREFIX, ENDING = 1000, 24
ANSWER = Sampling(max_tokens=32, ignore_eos=True)


def prepare(config: Config, prompts: str) -> tuple[Engine, Drafter | None, list[int]]:
    target, route = open_target(config)
    engine, drafter = Engine(target, config.engine), resolve_drafter("champion", target, route)
    engine.warm_up(drafter)
    records = read_prompts(prompts, None)
    return engine, drafter, [t for r in records for t in r.encode(target.source, 1, engine.context)]


def prefix_reuse(config: Config, prompts: str) -> dict[str, float]:
    """The same prefix twice, with different endings. Medians of three prefixes."""
    engine, drafter, text = prepare(config, prompts)
    firsts: list[list[float]] = [[], []]
    seconds: list[list[float]] = [[], []]
    for start in range(0, 3 * PREFIX, PREFIX):
        for again in (0, 1):
            ending = text[-ENDING * (1 + again) :][:ENDING]
            request = engine.request(text[start : start + PREFIX] + ending, ANSWER, drafter)
            engine.add(request)
            began, times = time.perf_counter(), []
            while engine.busy:
                if engine.step():
                    times.append(time.perf_counter() - began)
            firsts[again].append(times[0])
            seconds[again].append(times[1])
    cold, warm = map(statistics.median, firsts)
    return {
        "first_token_cold": cold,
        "first_token_repeated": warm,
        "ratio": cold / warm,
        "second_token_repeated": statistics.median(seconds[1]),
    }


def megabytes(name: str) -> float:
    found = re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) / 1e3 if found else float("nan")


def memory(config: Config, prompts: str, context: int) -> dict[str, float]:
    engine, drafter, text = prepare(config, prompts)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading
    before = megabytes("VmRSS")
    [request] = engine.run([engine.request(text[: context - 32], ANSWER, drafter)])
    return {
        "context": len(request.text),
        "engine_mb": before,
        "peak_mb": megabytes("VmHWM") - before,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--home")
    args = parser.parse_args()
    config = load_config([], given({"target": args.target, "home": args.home}))
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        print(json.dumps(fresh.submit(prefix_reuse, config, args.prompts).result()), flush=True)
        for context in (400, 2000, 4000):
            print(json.dumps(fresh.submit(memory, config, args.prompts, context).result()))


if __name__ == "__main__":
    main()
