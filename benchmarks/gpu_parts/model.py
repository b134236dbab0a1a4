"""The random target, drafter and engines that the parts on the step share."""

import random
from dataclasses import replace
from typing import Any

import torch

from draftloop.check.random_models import LLAMA_8B, RandomSource, large_source
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.engine.capacity import page_bytes
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.graphs import Eager
from draftloop.engine.options import Sampling
from draftloop.engine.request import Request
from draftloop.kernels.reference import Kernels
from draftloop.models.cache.pages import pages_for
from draftloop.models.target import Target

_TOY = replace(LLAMA_8B, vocab=256, hidden=64, intermediate=128, heads=4, kv_heads=1, head_dim=16)
TOY = replace(_TOY, layers=2, windows=(0, 0))
TOKENS_PER_STEP = 5


def random_target(toy: bool, tuned: bool = True) -> Target:
    device = torch.device("cpu" if toy else "cuda")
    source = RandomSource("a toy", TOY, device) if toy else large_source(device)
    return Target(source, EngineConfig(device=device.type, tuned=tuned))


def random_eagle3(target: Target) -> Eagle3:
    """It has the default options, and the largest draft vocabulary that they allow."""
    with torch.device(target.device):
        drafter = Eagle3(target)
    # A weight slot cannot hold the tiles of the tuned CPU path.
    on_cpu = target.device.type == "cpu"
    drafter.pack(Kernels(target.device, torch.float32) if on_cpu else target.kernels)
    return drafter


def engine_for(target: Target, streams: int, tokens: int, **settings: Any) -> Engine:
    """An engine with KV for that many texts of `tokens`. On a CPU too, it steps as a GPU does."""
    size = streams * (pages_for(tokens) + 8) * page_bytes(target)
    config = EngineConfig(max_requests=streams, kv_gib=size / 2**30, prefix_gib=0, **settings)
    return Engine(target, config, recorder=Eager if target.device.type == "cpu" else None)


def graphs_switched_off(engine: Engine) -> str:
    launcher = engine.launcher
    if launcher.on_device is None:
        return f"all: {engine.target.kernels.fallback}"
    return launcher.graphs_failure or launcher.on_device.failure or "none"


def prompts(target: Target, count: int, length: int) -> list[list[int]]:
    return [random.Random(n).choices(range(target.shape.vocab), k=length) for n in range(count)]


def answer(engine: Engine, prompt: list[int], sampling: Sampling) -> Request:
    """Decode one prompt, alone and with no drafts."""
    [request] = engine.run([engine.request(prompt, sampling, None)])
    return request


def script_acceptance(engine: Engine, texts: list[list[int]]) -> None:
    """After each real draft, write trees over it of which `TOKENS_PER_STEP - 1` nodes are right.

    A tree's first node is wrong, so KV has to move. Then comes one path, as deep as the drafter
    went, and then more children of the root. `texts` are plain decoding's, with distinct prompts.
    """
    on_device, slots, stream = (
        engine.launcher.on_device,
        engine.launcher.slots,
        engine.launcher.stream,
    )
    assert on_device, "the engine has no graphs, so it does not draft on the device"
    script, vocab = torch.zeros_like(slots.text), engine.target.shape.vocab
    join, draft, trees = on_device.join, on_device.draft, on_device.trees
    tables: dict[Any, list[torch.Tensor]] = {}

    def scripted_join(request: Request) -> None:
        join(request)
        for text in texts:
            if text[: len(request.text)] == request.text:
                script[request.slot, : len(text)] = stream.integers(text)

    def scripted_draft(requests: Any, shape: Any) -> bool:
        replayed, nodes = draft(requests, shape), range(shape.nodes)
        if shape not in tables:
            paths = [[*range(1, n + 1)] if 0 < n <= shape.depth else [n] for n in nodes]
            padded = [path + [-1] * (trees.paths.shape[2] - len(path)) for path in paths]
            wrong = [not 0 < n < TOKENS_PER_STEP for n in nodes]
            tables[shape] = [stream.integers(x) for x in (padded, [*map(len, paths)], wrong)]
        paths_table, depths, shifts = tables[shape]
        at = (slots.cached[:, None] + depths).clamp(max=slots.context)
        trees.tokens[:, : shape.nodes] = (script.gather(1, at) + shifts) % vocab
        trees.paths[:, : shape.nodes] = paths_table
        return replayed

    vars(on_device).update(join=scripted_join, draft=scripted_draft)
