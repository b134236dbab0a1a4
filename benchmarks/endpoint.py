"""A real `draftloop serve`, and a client for it, for the benchmarks that measure from outside."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import openai
from filelock import FileLock, Timeout
from prometheus_client.parser import text_string_to_metric_families

from draftloop.data.prompts import Prompt
from draftloop.serve.ports import free_port

DRAFTLOOP = sys.executable, "-m", "draftloop"


class Client:
    def __init__(self, port: int, model: str) -> None:
        direct = openai.DefaultHttpxClient(trust_env=False)
        address = f"http://127.0.0.1:{port}/v1"
        self.api = openai.OpenAI(base_url=address, api_key="-", http_client=direct, max_retries=0)
        self._model, self._http, self._port = model, direct, port

    def metric(self, name: str) -> float:
        families = text_string_to_metric_families(
            self._http.get(f"http://127.0.0.1:{self._port}/metrics").text
        )
        return sum(x.value for family in families for x in family.samples if x.name == name)

    def ask(self, prompt: Prompt, store: bool, max_tokens: int = 128, **options: Any) -> Any:
        messages: Any = prompt.messages
        return self.api.chat.completions.create(
            model=self._model,
            messages=messages,
            temperature=0,
            max_tokens=max_tokens,
            store=store,
            **options,
        )

    def crowd(self, prompts: Sequence[Prompt], streams: int, **options: Any) -> list[Any]:
        with ThreadPoolExecutor(streams) as pool:
            return list(pool.map(partial(self.ask, **options), prompts))


def started(command: Sequence[str], checkout: Path | None = None) -> subprocess.Popen[bytes]:
    """Run a command, with the draftloop of that checkout if one is given."""
    variables = {"PYTHONPATH": str(checkout)} if checkout else {}
    return subprocess.Popen(command, cwd=checkout, env=os.environ | variables)


@contextmanager
def serving(target: str, home: Path, *flags: str, checkout: Path | None = None) -> Iterator[Client]:
    port = free_port()
    command = [*DRAFTLOOP, "serve", "--target", target, "--home", str(home), "--port", str(port)]
    server, client = started([*command, *flags], checkout), Client(port, target)
    try:
        while True:
            if server.poll() is not None:
                sys.exit("The server did not start.")
            with suppress(openai.APIError):
                client.api.models.list()
                break
            time.sleep(0.1)
        yield client
    finally:
        server.terminate()
        server.wait()


def retraining(home: Path) -> bool:
    try:
        for path in home.glob("work/*/retrain.lock"):
            FileLock(path).acquire(blocking=False).lock.release()
    except Timeout:
        return True
    return False
