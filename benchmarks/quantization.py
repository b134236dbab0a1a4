"""What `--quantization int8` saves in memory on a Linux CPU, and how far it moves logprobs."""

import argparse
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from draftloop.chat.prompt import encode_chat
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.kernels.rows import Segment
from draftloop.models.cache.pages import new_cache, pages_for
from draftloop.models.source import Source
from draftloop.models.target import Target

PROMPTS = [
    "What is 12 times 12? Explain.",
    "Write a Python function that reverses a list.",
    "Why is the sky blue?",
    "A train goes 60 km in 45 minutes. What is its speed?",
    "Summarise Hamlet.",
    "What does SQL's GROUP BY do?",
    "Give me a recipe for pancakes.",
    "Explain TCP versus UDP.",
]
TOKENS = 64
Texts = list[list[int]]


def resident_mib() -> float:
    [kib] = re.findall(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def measure(name: str, quantization: str | None, texts: Texts) -> tuple[float, Texts, np.ndarray]:
    """The weights' MiB, the texts (its own greedy ones if none are given), and their logprobs."""
    config, source = EngineConfig(device="cpu", quantization=quantization), Source(name)
    Target(source, config).load()  # so that the compiled kernels are in memory already
    before, target = resident_mib(), Target(source, config)
    target.load()
    target.embedding.sum()  # its file is mapped, and a server comes to read all of it
    mib = resident_mib() - before
    if not texts:
        engine, greedy = Engine(target, config), Sampling(max_tokens=TOKENS, ignore_eos=True)
        prompts = (encode_chat(source, [{"role": "user", "content": x}]) for x in PROMPTS)
        requests = [engine.request(prompt, greedy, None) for prompt in prompts]
        texts = [list(request.text) for request in engine.run(requests)]
    pages, logits = [*range(pages_for(max(map(len, texts))))], []
    runner = target.runner(new_cache(target.shape, target.shape.layers, len(pages), target.kernels))
    for text in texts:
        rows = range(len(text) - 1)
        logits.append(runner.forward(text[:-1], [Segment(pages, rows)], [*rows[-TOKENS:]]).logits)
    return mib, texts, torch.cat(logits).log_softmax(1).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    name = parser.parse_args().target
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        wide_mib, texts, wide = fresh.submit(measure, name, None, []).result()
        mib, _, narrow = fresh.submit(measure, name, "int8", texts).result()
    tokens = [token for text in texts for token in text[-TOKENS:]]
    moved = np.abs(narrow - wide)[np.arange(len(tokens)), tokens]
    print(f"Resident weights: {mib:.0f} MiB in place of {wide_mib:.0f}")
    print(f"Change in a token's logprob: {moved.mean():.3f} on average, {moved.max():.2f} at most")
    print(f"Mean KL divergence: {(np.exp(wide) * (wide - narrow)).sum(1).mean():.4f}")
    print(f"Same likeliest token: {(narrow.argmax(1) == tokens).mean():.1%} of {len(tokens)}")


if __name__ == "__main__":
    main()
