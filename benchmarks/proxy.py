"""What the proxy costs, against a fake vLLM: directly, through our ASGI application, and `serve`.

    python -m benchmarks.proxy

Every request is captured. `added_ms` is the median time to the first token, less the direct one.
`chunks_per_core_second` divides the chunks of many streams by the CPU time of all the proxy's
processes, which for `serve` includes Ray's.
"""

import argparse
import asyncio
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import psutil
import yaml

from draftloop.config import load_config
from draftloop.serve.ports import free_port

PROMPT = "The quick brown fox jumps over the lazy dog. " * 12  # the fake makes a token of each byte
STEP_SECONDS = 0.05  # between a stream's chunks, each of which has two tokens


class Way(NamedTuple):
    url: str
    process: psutil.Process


async def stream(http: aiohttp.ClientSession, way: Way, tokens: int) -> tuple[float, int]:
    """The seconds to the first token, and the number of chunks."""
    body = {"prompt": PROMPT, "max_tokens": tokens, "stream": True}
    start = time.perf_counter()
    async with http.post(f"{way.url}/v1/completions", json=body, raise_for_status=True) as reply:
        text = await reply.content.readline()
        first = time.perf_counter() - start
        text += await reply.content.read()
    if not text.endswith(b"data: [DONE]\n\n"):
        sys.exit(f"A stream from {way.url} broke off.")
    return first, text.count(b"\n\n") - 1


def cpu_seconds(process: psutil.Process) -> float:
    total = 0.0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(member.cpu_times()[:2])
    return total


async def measure(ways: dict[str, Way], args: argparse.Namespace) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        for way in ways.values():
            await ready(http, way)
        firsts: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(args.requests):
            for name, way in ways.items():
                firsts[name].append(1000 * (await stream(http, way, 3))[0])
        for name, way in ways.items():
            cpu, start = cpu_seconds(way.process), time.perf_counter()
            crowd = (stream(http, way, 2 * args.chunks - 1) for _ in range(args.streams))
            chunks = sum(count for _, count in await asyncio.gather(*crowd))
            seconds, cpu = time.perf_counter() - start, cpu_seconds(way.process) - cpu
            row: dict[str, Any] = {
                "first_token_ms": np.median(firsts[name]),
                "first_token_p90_ms": np.percentile(firsts[name], 90),
                "streams": args.streams,
                "chunks_per_second": chunks / seconds,
            }
            if name != "direct":
                row["added_ms"] = row["first_token_ms"] - np.median(firsts["direct"])
                row["chunks_per_core_second"] = chunks / max(cpu, 0.01)
            print(json.dumps({"way": name} | {k: round(x, 2) for k, x in row.items()}), flush=True)


async def ready(http: aiohttp.ClientSession, way: Way) -> None:
    while way.process.status() != psutil.STATUS_ZOMBIE:
        with suppress(aiohttp.ClientError):
            await asyncio.gather(*(stream(http, way, 1) for _ in range(8)))
            return
        await asyncio.sleep(0.5)
    sys.exit(f"The server of {way.url} did not start.")


@contextmanager
def started(*arguments: object) -> Iterator[Way]:
    port = free_port()
    command = [sys.executable, "-m", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            yield Way(f"http://127.0.0.1:{port}", psutil.Process(process.pid))
        finally:
            process.send_signal(signal.SIGTERM)


def serve_without_ray(file: Path, port: int) -> None:
    import uvicorn

    from draftloop.serve.proxy.api import build_proxy_api
    from draftloop.serve.proxy.service import Proxy

    no_replicas: Any = None
    api = build_proxy_api(Proxy(load_config([file])), no_replicas)
    uvicorn.run(api, port=port, log_level="error")


def compare(folder: Path, args: argparse.Namespace) -> None:
    from draftloop.pipelines.starter import starting_arguments

    target = str(import_module("tests.tiny").write_target(folder / "tiny"))
    settings: dict[str, Any] = {"target": target, "home": str(folder / "home")}
    drafting = starting_arguments(load_config([], settings), folder / "starter")
    with ExitStack() as running:
        fake = "tests.fake_upstream", "serve", target, "--delay", STEP_SECONDS, *drafting
        ways = {"direct": running.enter_context(started(*fake))}
        asyncio.run(await_one(ways["direct"]))
        settings |= {"backend": {"upstreams": [ways["direct"].url]}, "serve": {"capture": True}}
        (file := folder / "config.yaml").write_text(yaml.safe_dump(settings))
        ways["asgi"] = running.enter_context(started("benchmarks.proxy", "--config", file))
        if not args.no_ray:
            ways["serve"] = running.enter_context(started("draftloop", "serve", "--config", file))
        asyncio.run(measure(ways, args))


async def await_one(way: Way) -> None:
    async with aiohttp.ClientSession() as http:
        await ready(http, way)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=60, help="One at a time, for each way.")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--chunks", type=int, default=100, help="In each stream.")
    parser.add_argument("--no-ray", action="store_true", help="Leave out the serve command.")
    parser.add_argument("--config", type=Path, help=argparse.SUPPRESS)  # these run the `asgi` way
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    if (args := parser.parse_args()).config:
        return serve_without_ray(args.config, args.port)
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), args)


if __name__ == "__main__":
    main()
