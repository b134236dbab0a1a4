"""A real vLLM on this machine's CPU."""

import json
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from draftloop.backends.upstream import Upstream
from draftloop.backends.vllm_process import VllmProcess

PYTHON = str(Path(__file__).parent / "cpu" / "python")
START_SECONDS = 500


class Server(NamedTuple):
    url: str
    key: str
    client: Upstream
    process: VllmProcess


def drafting(export, method="eagle3", tokens=3):
    """The arguments that make vLLM draft with an export."""
    config = {"method": method, "model": str(export), "num_speculative_tokens": tokens}
    return "--speculative-config", json.dumps(config)


@contextmanager
def running(model, *arguments, env=None):
    """It computes in float32 unless `arguments` say otherwise. Its log goes to stderr."""
    arguments = ["--dtype", "float32", *map(str, arguments)]
    with (
        VllmProcess(PYTHON, str(model), arguments, env) as process,
        process.wait_ready(START_SECONDS) as client,
    ):
        yield Server(process.url, process.key, client, process)
