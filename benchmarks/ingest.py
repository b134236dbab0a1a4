"""Measure the peak memory and the speed of `draftloop ingest` on a large log, and on one record.

    nice -n 19 python benchmarks/ingest.py --target HuggingFaceTB/SmolLM2-135M-Instruct --gb 1

The log is made of LiteLLM records, each with random words for a prompt and an answer. Most of its
bytes are the answers' logprobs, which are parsed but not tokenized. `--top-logprobs 0` gives a log
that is mostly text, and is much slower per byte.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

WORDS = "the tide turns at six and a ferry waits outside until its berth is free again".split()  # noqa: SIM905


def records(target: str, top_logprobs: int) -> Iterator[str]:
    chooser, start = random.Random(0), time.time() - 86400
    top = [{"token": f" {x}", "logprob": -1.234567, "bytes": [*f" {x}".encode()]} for x in WORDS]
    for number in range(sys.maxsize):
        asked, said = (chooser.choices(WORDS, k=count) for count in (120, 60))
        choice: dict[str, object] = {"message": {"role": "assistant", "content": " ".join(said)}}
        if top_logprobs:
            listed = [top[WORDS.index(x)] | {"top_logprobs": top[:top_logprobs]} for x in said]
            choice["logprobs"] = {"content": listed}
        record = {
            "status": "success",
            "model": f"hosted_vllm/{target}",
            "startTime": start + number / 100,
            "end_user": f"user-{number % 1000}",
            "messages": [{"role": "user", "content": " ".join(asked)}],
            "response": {"id": f"chatcmpl-{number}", "choices": [choice]},
        }
        yield json.dumps(record) + "\n"


def measure(target: str, size: float, top_logprobs: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        log, home = Path(folder, "log.jsonl"), Path(folder, "home")
        with log.open("w") as file:
            for line in records(target, top_logprobs):
                file.write(line)
                if (size := size - len(line)) <= 0:
                    break
        command = ["ingest", str(log), "--target", target, "--home", str(home), "--json"]
        with subprocess.Popen(
            [sys.executable, "-m", "draftloop", *command], stdout=subprocess.PIPE
        ) as process:
            assert process.stdout is not None
            traces = json.load(process.stdout)["traces"]
            usage = os.wait4(process.pid, 0)[2]
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        stored = sum(file.stat().st_size for file in home.rglob("*") if file.is_file())
        print(
            f"log {log.stat().st_size / 1e6:.0f} MB, {traces} traces,",
            f"stored {stored / 1e6:.1f} MB, peak RSS {peak / 1e6:.0f} MB,",
            f"CPU {usage.ru_utime + usage.ru_stime:.0f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--gb", type=float, default=1.0)
    parser.add_argument("--top-logprobs", type=int, default=10)
    options = parser.parse_args()
    for size in 1, options.gb * 1e9:
        measure(options.target, size, options.top_logprobs)


if __name__ == "__main__":
    main()
