"""draftloop serves a language model and makes it faster, without changing its output."""

import os
from typing import TYPE_CHECKING, Any

from draftloop.api import bench, distill, estimate, generate_traces, ingest, promote, retrain
from draftloop.errors import UserError

if TYPE_CHECKING:
    from draftloop.llm import LLM

__all__ = [
    "LLM",
    "UserError",
    "bench",
    "distill",
    "estimate",
    "generate_traces",
    "ingest",
    "promote",
    "retrain",
]

# By default an idle OpenMP thread spins for milliseconds. Two processes on the same cores, such as
# serve and distill, then slow each other tenfold. OpenMP reads this once, when torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # also read once, at import


def __getattr__(name: str) -> Any:
    """`LLM` brings torch with it, so it is imported when it is first used."""
    if name != "LLM":
        raise AttributeError(f"module 'draftloop' has no attribute '{name}'")
    from draftloop.llm import LLM

    return LLM
