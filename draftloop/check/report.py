"""Run every check, and print what was found."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import torch
import transformers

from draftloop.check.proofs import Failed, Proofs, Skipped
from draftloop.check.random_models import (
    LLAMA_8B,
    RandomSource,
    largest_that_fits,
    write_small_llama,
)
from draftloop.check.timing import Timings, time_passes
from draftloop.drafters.base import Drafter
from draftloop.engine.config import EngineConfig
from draftloop.errors import UserError
from draftloop.models.memory import free_bytes
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.storage.scratch import scratch_folder


@dataclass(frozen=True)
class Result:
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    detail: str


def check_and_print(
    config: EngineConfig, target: Target | None, drafter: Drafter | None, as_json: bool
) -> int:
    """With no target, on random ones. Returns the exit status."""
    transformers.logging.disable_progress_bar()

    def say(line: str) -> None:
        if not as_json:
            print(line, flush=True)

    with scratch_folder() as folder:
        checked = target or Target(_small_source(folder), config)
        checked.load()
        device, results = checked.device, []
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        say(f"{checked.source.name} on {name}, torch {torch.__version__}\n")
        for title, proof in Proofs(checked, config, drafter).all().items():
            results.append(result := _run(title, proof))
            say(f"{result.outcome:8}{title}: {result.detail}")
        large = target is None and device.type == "cuda"
        timings = time_passes(large_target(config, device) if large else checked)

    say(_table(timings))
    passed = all(result.outcome != "failed" for result in results)
    if as_json:
        report = {"passed": passed, "device": name, "checks": results, "timings": timings}
        print(json.dumps(report, indent=2, default=asdict))
    return 0 if passed else 1


def _small_source(folder: Path) -> Source:
    source = Source(str(write_small_llama(folder)))
    source.name = "a small random Llama"
    return source


def large_target(config: EngineConfig, device: torch.device) -> Target:
    shape = largest_that_fits(LLAMA_8B, free_bytes(device))
    name = f"Llama-3.1-8B's shape, with {shape.layers} of its {LLAMA_8B.layers} layers"
    return Target(RandomSource(name, shape, device), config)


def _run(name: str, proof: Callable[[], str]) -> Result:
    try:
        return Result(name, "passed", proof())
    except Skipped as reason:
        return Result(name, "skipped", str(reason))
    except (Failed, UserError) as fault:
        return Result(name, "failed", str(fault))
    except Exception as error:  # the other checks may still tell where the fault is
        return Result(name, "failed", repr(error))


def _table(timings: Timings) -> str:
    lines = [
        f"\nOne pass of {timings.model}, after {timings.context} tokens.",
        f"Reading its {timings.weight_bytes / 1e9:.3g} GB at the measured "
        f"{timings.bytes_per_second / 1e9:.0f} GB/s takes {timings.limit_ms:.2f} ms: "
        "the memory limit.\n",
        "rows        ms   x 1 row   x limit",
    ]
    for rows, ms in timings.pass_ms.items():
        lines.append(
            f"{rows:4}{ms:10.2f}{ms / timings.pass_ms[1]:10.2f}{ms / timings.limit_ms:10.2f}"
        )
    return "\n".join(lines)
