"""The peak memory of loading a model, saved in shards, on a Linux CPU."""

import argparse
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoModelForCausalLM, AutoTokenizer

from draftloop.engine.config import EngineConfig
from draftloop.models.source import Source
from draftloop.models.target import Target


def status_mib(field: str) -> float:
    [kib] = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def save(name: str, folder: str, shard_size: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    model.save_pretrained(folder, max_shard_size=shard_size)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def measure(folder: str) -> tuple[float, float]:
    """The MiB that loading adds to the process: at its peak, and once it is done."""
    target = Target(Source(folder), EngineConfig(device="cpu"))
    target.kernels.claim_threads()  # the kernels load here, and are no part of the weights
    before = status_mib("VmRSS")
    target.load()
    target.embedding.sum()  # its file is mapped, and a server comes to read all of it
    return status_mib("VmHWM") - before, status_mib("VmRSS") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--shard-size", default="500MB")
    args = parser.parse_args()
    with (
        TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        fresh.submit(save, args.target, folder, args.shard_size).result()
        sizes = [path.stat().st_size / 2**20 for path in Path(folder).glob("*.safetensors")]
        fresh.submit(measure, folder).result()  # this one may have to compile the kernels
        peak, resident = fresh.submit(measure, folder).result()
    print(f"{len(sizes)} shards hold {sum(sizes):.0f} MiB")
    print(f"peak {peak:.0f} MiB ({peak / sum(sizes):.2f} times), then {resident:.0f} MiB")


if __name__ == "__main__":
    main()
