"""What serving pays for learning: throughput with capture, and time per token during a retrain.

    python benchmarks/learning_cost.py --target MODEL --prompts train.jsonl --home HOME

HOME is one that `learning.py` has left. Bursts with and without `store` take turns on the same
prompts. Then one stream is timed before, during and after a `draftloop retrain` beside it.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from endpoint import DRAFTLOOP, Client, retraining, serving

from draftloop.data.prompts import Prompt, read_prompts

BURST = 32  # as many as one file holds


def capture_cost(client: Client, prompts: list[Prompt]) -> dict[str, float]:
    ratios = []
    for turn, start in enumerate(range(0, len(prompts), BURST)):
        seconds = {}
        for store in (True, False) if turn % 2 else (False, True):
            began = time.perf_counter()
            client.crowd(prompts[start : start + BURST], 16, store=store, max_tokens=48)
            seconds[store] = time.perf_counter() - began
        ratios.append(seconds[False] / seconds[True])
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    return {"throughput_with_capture": statistics.geometric_mean(ratios), "standard_error": error}


def token_times(client: Client, prompts: Iterator[Prompt], count: int) -> list[float]:
    times = []
    for _ in range(count):
        stream = client.ask(
            next(prompts), False, 64, stream=True, stream_options={"include_usage": True}
        )
        chunks, arrivals = zip(*((chunk, time.perf_counter()) for chunk in stream), strict=True)
        times.append((arrivals[-1] - arrivals[0]) / max(1, chunks[-1].usage.completion_tokens - 1))
    return times


def retrain_cost(
    client: Client, prompts: list[Prompt], target: str, home: Path
) -> dict[str, float]:
    turns = cycle(prompts)
    alone = token_times(client, turns, len(prompts))
    command = [*DRAFTLOOP, "retrain", "--target", target, "--home", str(home)]
    with subprocess.Popen([*command, "--set", "learn.epochs=20"]) as trainer:
        while trainer.poll() is None and not retraining(home):
            time.sleep(1)
        time.sleep(5)
        beside = token_times(client, turns, 2 * len(prompts))
        if not retraining(home):
            raise SystemExit("The retrain did not last through the measurement.")
        trainer.terminate()
    alone += token_times(client, turns, len(prompts))
    ours, theirs = statistics.median(beside), statistics.median(alone)
    return {"ms_alone": 1e3 * theirs, "ms_during_retrain": 1e3 * ours, "ratio": ours / theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--home", type=Path, required=True)
    parser.add_argument("--bursts", type=int, default=12)
    args = parser.parse_args()
    prompts = list(read_prompts(args.prompts, None))[-args.bursts * BURST :]
    with serving(args.target, args.home, "--capture") as client:
        print(json.dumps(capture_cost(client, prompts)), flush=True)
        print(json.dumps(retrain_cost(client, prompts[:12], args.target, args.home)))


if __name__ == "__main__":
    main()
