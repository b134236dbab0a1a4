"""Mixed streams through swaps, damaged versions, hang-ups and scaling, and then a killed replica.

    python benchmarks/drill.py --target MODEL --prompts test.jsonl --home NEW --drafters DIR DIR

The load is light, then heavy, then light, so that replicas go from 1 to 2 to 1. Exits 1 if a
request fails before the kill, a greedy text changes, the kill cuts one short with no error, or the
first replica grows by over 5% in the second half.
"""

import argparse
import json
import random
import shutil
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass
from itertools import cycle, groupby
from pathlib import Path
from typing import Any

import psutil
from endpoint import Client, serving

from draftloop.config import Config
from draftloop.data.prompts import Prompt, read_prompts
from draftloop.registry.runs import open_run
from draftloop.registry.store import Store
from draftloop.registry.versions import Route

CLIENTS, TOKENS = 6, 32
SETTINGS = "target_requests=2", "upscale_seconds=5", "downscale_seconds=20", "poll_seconds=1"
STYLES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "seeded": {"temperature": 0.8, "seed": 1},
    "json": {"response_format": {"type": "json_object"}},
    "hang-up": {},
}


@dataclass(frozen=True)
class Outcome:
    began: float
    ended: float
    result: str  # ok, hang-up, changed, error, or cut short
    version: int | None = None


class Traffic:
    def __init__(self, client: Client, prompts: list[Prompt]) -> None:
        self.outcomes: list[Outcome] = []
        self.active, self._client, self._prompts = 1, client, prompts
        self._plain = {
            (at, style): self._text(at, style, speculation=False)[0]
            for at in range(len(prompts))
            for style in STYLES
        }
        self._threads = [threading.Thread(target=self._run, args=[n]) for n in range(CLIENTS)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self.active = 0
        for thread in self._threads:
            thread.join()

    def _text(self, at: int, style: str, speculation: bool = True) -> tuple[str | None, int | None]:
        """The text is None if the stream did not reach its last chunk."""
        body = STYLES[style] | {
            "speculation": speculation,
            "stream_options": {"include_usage": True},
        }
        text = ""
        with self._client.ask(
            self._prompts[at], False, TOKENS, stream=True, extra_body=body
        ) as chunks:
            for chunk in chunks:
                if not chunk.choices:
                    return text, chunk.speculation["version"]
                if style == "hang-up":
                    break
                text += chunk.choices[0].delta.content or ""
        return None, None

    def _run(self, number: int) -> None:
        chooser = random.Random(number)
        while self.active:
            if number >= self.active:
                time.sleep(0.2)
                continue
            key, began, version = chooser.choice(list(self._plain)), time.monotonic(), None
            try:
                text, version = self._text(*key)
                result = (
                    "ok" if text == self._plain[key] else "cut short" if text is None else "changed"
                )
            except Exception:  # the client lets errors of its HTTP library through
                result = "error"
            result = "hang-up" if (key[1], result) == ("hang-up", "ok") else result
            self.outcomes.append(Outcome(began, time.monotonic(), result, version))


def register(route: Route, folders: list[Path]) -> tuple[list[int], list[int]]:
    """Sound versions, and copies of the first that are truncated, zeroed and full of NaN."""
    weights = (folders[0] / "model.safetensors").read_bytes()
    kept = weights[: len(weights) // 2]
    versions, scratch = [], route.store.home / "damaged"
    spoiled = [kept, *(kept.ljust(len(weights), fill) for fill in (b"\0", b"\xff"))]
    sources: list[Path | bytes] = [*folders, *spoiled]
    for source in sources:
        if isinstance(source, bytes):
            shutil.copytree(folders[0], scratch, dirs_exist_ok=True)
            (scratch / "model.safetensors").write_bytes(source)
        with open_run(route, "drill", {}, marker := route.store.home / "run_id") as run:
            marker.unlink()
            versions.append(
                route.register(scratch if isinstance(source, bytes) else source, run.id, {})
            )
    return versions[: len(folders)], versions[len(folders) :]


def replicas() -> list[psutil.Process]:
    """The server's own, oldest first."""
    family = psutil.process_iter(["cmdline"])
    ours = set(psutil.Process().children(recursive=True))
    found = [p for p in family if p in ours and ":replica" in " ".join(p.info["cmdline"] or ())]
    return sorted(found, key=psutil.Process.create_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--home", type=Path, required=True)
    parser.add_argument("--drafters", type=Path, nargs="+", required=True)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--swaps", type=int, default=50)
    args = parser.parse_args()
    route = Route(Store(Config(home=args.home.resolve()).locations), args.target, "default")
    sound, damaged = map(cycle, register(route, args.drafters))
    flags = "--replicas", "1:2", *(f"--set=serve.{setting}" for setting in SETTINGS)
    with serving(args.target, args.home, *flags) as client:
        traffic, counts, memory = Traffic(client, list(read_prompts(args.prompts, 3))), [], []
        try:
            pause, [first] = 60 * args.minutes / args.swaps, replicas()
            for swap in range(args.swaps):
                traffic.active = CLIENTS if 0.1 <= swap / args.swaps < 0.5 else 1
                route.promote(next(damaged if swap % 5 == 4 else sound))
                time.sleep(pause / 3)
                if swap % 5 == 4:
                    route.promote(next(sound))
                time.sleep(2 * pause / 3)
                counts.append(len(replicas()))
                if swap % 5 == 4 and first.is_running():
                    memory.append(round(first.memory_info().rss / 1e6))
            swaps = client.metric("draftloop:swaps_total")
            traffic.active = CLIENTS
            while client.metric("draftloop:replicas") < 2:
                time.sleep(1)
            time.sleep(15)
            killed = time.monotonic()
            replicas()[-1].kill()
            time.sleep(20)
        finally:
            traffic.stop()
    before = Counter(x.result for x in traffic.outcomes if x.ended < killed)
    during = Counter(x.result for x in traffic.outcomes if x.began < killed <= x.ended)
    after = Counter(x.result for x in traffic.outcomes if x.began >= killed)
    report = {
        "requests": before,
        "versions_served": sorted({x.version or 0 for x in traffic.outcomes} - {0}),
        "swaps_over_all_replicas": swaps,
        "replicas": [count for count, _ in groupby(counts)],
        "first_replica_mb": memory,
        "under_way_at_the_kill": during,
        "after_the_kill": after,
    }
    print(json.dumps(report))
    faults = {*before, *after, *(during.keys() - {"error"})} - {"ok", "hang-up"}
    sys.exit(bool(faults) or memory[-1] > 1.05 * memory[len(memory) // 2])


if __name__ == "__main__":
    main()
