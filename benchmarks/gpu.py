"""Prove and measure the GPU path, from a bare checkout with no network, in under 8 minutes.

    python benchmarks/gpu.py            # on a GPU, with a random model of Llama-3.1-8B's shape
    python benchmarks/gpu.py --toy      # every part on a CPU, where the times mean nothing

Each part runs in a process of its own, so a crash or a hang hides no other part. The exit status
is 1 if a part failed or the bits differ. A missed speed target does not change it.
"""

import argparse
import importlib
import json
import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

# Each part, and the seconds that are kept for it. What one leaves unused goes to the next.
PARTS = {"kernels": 170, "bits": 70, "decoding": 110, "training": 95, "host": 25}


def run_part(name: str, toy: bool, seconds: float) -> dict[str, Any]:
    """The part's figures, or else its `error`. Its own output goes to stderr."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "figures.json"
        command = [sys.executable, __file__, "--into", str(result), name, *["--toy"] * toy]
        try:
            status = subprocess.run(command, stdout=sys.stderr, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            return {"error": f"it did not finish in {seconds:.0f} s"}
        if status:
            return {"error": f"its process ended with status {status}"}
        return json.loads(result.read_text())


def measure_here(name: str, toy: bool, result: Path) -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    logging.basicConfig(format="%(message)s")
    importlib.import_module("draftloop")  # before torch, since it sets up OpenMP
    if not (toy or name == "host" or importlib.import_module("torch").cuda.is_available()):
        sys.exit("error: this machine has no CUDA device. --toy runs every part on a CPU.")
    figures = importlib.import_module(f"gpu_parts.{name}").measure(toy)
    result.write_text(json.dumps(figures))


def show(name: str, figures: dict[str, Any]) -> str:
    lines = [f"\n{name}"]
    for label, value in figures.items():
        if isinstance(value, list):
            lines += [f"  {label}:", *(f"    {line}" for line in value)]
        else:
            lines.append(f"  {label}: {f'{value:.4g}' if isinstance(value, float) else value}")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(PARTS)}. All by default.")
    parser.add_argument("--toy", action="store_true", help="Run tiny models on the CPU.")
    parser.add_argument("--json", action="store_true", help="Print one JSON value on stdout.")
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part '{unknown[0]}'. The parts are {', '.join(PARTS)}.")
    if args.into:
        measure_here(args.parts[0], args.toy, args.into)
        return 0

    names, report = args.parts or list(PARTS), {}
    deadline = time.monotonic() + sum(PARTS.values())
    for at, name in enumerate(names):
        left = deadline - time.monotonic() - sum(PARTS[later] for later in names[at + 1 :])
        report[name] = run_part(name, args.toy, left)
        if not args.json:
            print(show(name, report[name]), flush=True)
    if args.json:
        print(json.dumps(report, indent=2))
    return int(any("error" in x or x.get("bits proved") is False for x in report.values()))


if __name__ == "__main__":
    sys.exit(main())
