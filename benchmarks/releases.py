"""How long `serve` and `distill` take in this checkout, beside an earlier one.

    git worktree add ../release 65023b9
    python benchmarks/releases.py serve ../release --target MODEL --work DIR
    python benchmarks/releases.py distill ../release --target MODEL --work DIR \\
        --prompts /data/sql.jsonl --limit 1500 --max-tokens 128

Other flags go to the command, and need absolute paths. The two homes are DIR/new and DIR/old.
`serve` is timed until its first answer. The two take turns, after a start that warms their caches.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

from endpoint import DRAFTLOOP, serving, started

from draftloop.data.prompts import Prompt

GREETING = Prompt(messages=[{"role": "user", "content": "Hello."}], origin="")


def serve(target: str, home: Path, checkout: Path, flags: list[str]) -> float:
    start = time.perf_counter()
    with serving(target, home, *flags, checkout=checkout) as client:
        client.ask(GREETING, store=False, max_tokens=1)
        return time.perf_counter() - start


def distill(target: str, home: Path, checkout: Path, flags: list[str]) -> float:
    if (home / "traces").exists():
        sys.exit(f"{home} has answers already, which would be reused. Give another --work.")
    start = time.perf_counter()
    command = [*DRAFTLOOP, "distill", "--target", target, "--home", str(home), *flags]
    if started(command, checkout).wait():
        sys.exit(f"The distill of {checkout} failed.")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["serve", "distill"])
    parser.add_argument("earlier", type=Path, help="a checkout")
    parser.add_argument("--target", required=True)
    parser.add_argument("--work", type=Path, required=True)
    args, flags = parser.parse_known_args()
    checkouts = {"new": Path(__file__).resolve().parents[1], "old": args.earlier.resolve()}
    command, uncounted, rounds = (serve, 1, 3) if args.command == "serve" else (distill, 0, 1)
    seconds: dict[str, list[float]] = {name: [] for name in checkouts}
    for _ in range(uncounted + rounds):
        for name, checkout in checkouts.items():
            seconds[name].append(command(args.target, args.work.resolve() / name, checkout, flags))
    new, old = (statistics.median(own[uncounted:]) for own in seconds.values())
    print(json.dumps({"new": round(new, 1), "old": round(old, 1), "ratio": round(new / old, 2)}))


if __name__ == "__main__":
    main()
