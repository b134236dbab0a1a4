"""Run every check, time a forward pass against the memory-bandwidth bound, and print both."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Literal

import torch
import transformers

from draftloop.check.proofs import Failed, Proofs, Skipped
from draftloop.check.random_models import large_source, write_small_llama
from draftloop.drafters.base import Drafter
from draftloop.engine.config import EngineConfig
from draftloop.engine.timing import pass_seconds, seconds
from draftloop.errors import UserError
from draftloop.kernels.reference import Kernels
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.storage.scratch import scratch_folder

ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_CONTEXT = 256


@dataclass(frozen=True)
class Result:
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    detail: str


def check_and_print(
    config: EngineConfig, target: Target | None, drafter: Drafter | None, as_json: bool
) -> int:
    """Check the target, or random ones if there is none, and return the exit status."""
    transformers.logging.disable_progress_bar()

    def say(line: str) -> None:
        if not as_json:
            print(line, flush=True)

    with scratch_folder() as folder:
        checked = target or Target(Source(str(write_small_llama(folder))), config)
        if target is None:
            checked.source.name = "a small random Llama"
        checked.load()
        device, results = checked.device, []
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        say(f"{checked.source.name} on {name}, torch {torch.__version__}\n")
        for title, proof in Proofs(checked, config, drafter).all().items():
            results.append(result := _run(title, proof))
            say(f"{result.outcome:8}{title}: {result.detail}")
        large = target is None and device.type == "cuda"
        timings = time_passes(Target(large_source(device), config) if large else checked)

    say(_table(timings))
    passed = all(result.outcome != "failed" for result in results)
    if as_json:
        report = {"passed": passed, "device": name, "checks": results, "timings": timings}
        print(json.dumps(report, indent=2, default=asdict))
    return 0 if passed else 1


def _run(name: str, proof: Callable[[], str]) -> Result:
    try:
        return Result(name, "passed", proof())
    except Skipped as reason:
        return Result(name, "skipped", str(reason))
    except (Failed, UserError) as fault:
        return Result(name, "failed", str(fault))
    except Exception as error:  # the other checks may still tell where the fault is
        return Result(name, "failed", repr(error))


@dataclass(frozen=True)
class Timings:
    model: str
    context: int
    weight_bytes: int  # that one pass reads
    bytes_per_second: float
    limit_ms: float
    pass_ms: dict[int, float]  # by rows


@torch.no_grad()
def time_passes(target: Target) -> Timings:
    context = min(_CONTEXT, target.shape.context // 2)
    pass_ms = {rows: 1e3 * time for rows, time in pass_seconds(target, ROWS, context).items()}
    weight_bytes, bandwidth = target.pass_bytes, memory_bandwidth(target.kernels)
    limit_ms = 1e3 * weight_bytes / bandwidth
    return Timings(target.source.name, context, weight_bytes, bandwidth, limit_ms, pass_ms)


def memory_bandwidth(kernels: Kernels) -> float:
    """Bytes per second from beyond any cache: the best of a sum and a matrix product."""
    block = torch.ones(2**13, 2**14, device=kernels.device)
    readers: list[Callable[[], object]] = [block.sum, partial(block.mv, block[0])]
    if kernels.name == "cpu":  # its prefetching streams faster than torch does
        matrix = kernels.pack(block.view(torch.bfloat16).view(-1, 2**10))
        readers.append(partial(matrix, block[:1, : 2**10]))
    return block.nbytes / min(min(seconds(read, kernels)) for read in readers)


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
