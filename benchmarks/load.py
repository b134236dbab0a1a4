"""Throughput by load: the measured budget beside plain decoding and fixed draft lengths.

    python benchmarks/load.py --target MODEL --prompts test.jsonl --home HOME

Each contestant has its own engine on the same weights, and keeps the same number of streams going:
a finished request is replaced at once. They take turns every few steps, so that all meet the same
machine. Only steps in which every stream decodes are timed, and each contestant writes the same
number of tokens. `useless` is the champion's architecture with random weights, sure of itself.
"""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from draftloop.config import given, load_config
from draftloop.data.prompts import read_prompts
from draftloop.drafters.base import Drafter
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.models.target import Target
from draftloop.registry.resolve import load_version, open_target

import torch  # isort: skip  (after draftloop, which sets up OpenMP)

TURN_TOKENS = 6  # per stream


@dataclass
class Contestant:
    engine: Engine
    drafter: Drafter | None
    sampling: Sampling
    prompts: Sequence[list[int]]
    tokens: int = 0
    nodes: int = 0
    steps: int = 0
    seconds: float = 0.0

    def __post_init__(self) -> None:
        self._next = cycle(self.prompts)
        self.engine.warm_up(self.drafter)

    def write_until(self, tokens: int) -> None:
        engine, scheduler = self.engine, self.engine.scheduler
        while self.tokens < tokens:
            while len(scheduler.running) + len(scheduler.waiting) < engine.limits.max_requests:
                engine.add(engine.request(next(self._next), self.sampling, self.drafter))
            requests = [*scheduler.running, *scheduler.waiting]
            timed = all(request.decoding for request in requests)
            length, drafted = sum(len(r.text) for r in requests), sum(r.drafted for r in requests)
            start = time.perf_counter()
            engine.step()
            if timed:
                self.seconds += time.perf_counter() - start
                self.tokens += sum(len(request.text) for request in requests) - length
                self.nodes += sum(request.drafted for request in requests) - drafted
                self.steps += len(requests)


def scrambled(drafter: Drafter) -> Drafter:
    noise = torch.Generator().manual_seed(0)
    for name, weight in drafter.named_parameters():
        if weight.dim() == 2 and "copy_head" not in name:
            weight.data = torch.randn(weight.shape, generator=noise) * weight.data.std() * 4
        elif "copy_head" in name:
            weight.data.zero_()
    return drafter


def contestants(
    target: Target, config: EngineConfig, drafters: dict[str, Drafter], lengths: list[int]
) -> dict[str, tuple[Engine, Drafter | None]]:
    field: dict[str, tuple[Engine, Drafter | None]] = {"plain": (Engine(target, config), None)}
    for name, drafter in drafters.items():
        field[f"{name}, measured"] = Engine(target, config), drafter
        for length in lengths if name == "good" else lengths[:1]:
            field[f"{name}, {length}"] = Engine(target, replace(config, budget=length)), drafter
    return field


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--home")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4, 16, 32])
    parser.add_argument("--lengths", type=int, nargs="+", help="fixed nodes per request")
    parser.add_argument("--tokens", type=int, default=1500, help="per contestant, at least")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--set", nargs=2, action="append", default=[], metavar=("KEY", "VALUE"))
    args = parser.parse_args()

    config = load_config([], given({"target": args.target, "home": args.home}) | dict(args.set))
    target, route = open_target(config)
    if (champion := route.champion()) is None:
        parser.error("distill a drafter first")
    good, useless = (load_version(champion, target, route) for _ in range(2))
    drafters = {"good": good, "useless": scrambled(useless)}
    for drafter in drafters.values():
        drafter.pack(target.kernels)
    sampling = Sampling(max_tokens=128, temperature=args.temperature)
    records = read_prompts(args.prompts, None)
    prompts = [record.encode(target.source, 128, target.shape.context) for record in records]

    for streams in args.streams:
        lengths = args.lengths or (
            [3, 5, 8, 11, 15] if streams == 1 else [1, 2, 3, 5] if streams < 8 else [1, 2]
        )
        settings = replace(config.engine, max_requests=streams, prefix_gib=0.05)
        field = {
            name: Contestant(engine, drafter, sampling, prompts)
            for name, (engine, drafter) in contestants(target, settings, drafters, lengths).items()
        }
        turn = TURN_TOKENS * max(2, streams)
        for tokens in range(turn, max(args.tokens, 100 * streams) + turn, turn):
            for contestant in field.values():
                contestant.write_until(tokens)
        plain = field["plain"].tokens / field["plain"].seconds
        for name, one in field.items():
            row = {
                "tokens_per_second": one.tokens / one.seconds,
                "over_plain": one.tokens / one.seconds / plain,
                "tokens_per_step": one.tokens / one.steps,
                "nodes_per_step": one.nodes / one.steps,
            }
            rounded = {key: round(value, 3) for key, value in row.items()}
            print(json.dumps({"streams": streams, "name": name} | rounded), flush=True)


if __name__ == "__main__":
    main()
