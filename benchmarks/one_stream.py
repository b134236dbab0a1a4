"""Decoding speed for one stream: the champion, beside plain decoding and transformers in float32.

    python benchmarks/one_stream.py --target MODEL --prompts test.jsonl --home HOME

The contestants take turns on each prompt. Transformers is slow, so it answers only some of the
prompts, and its ratio is taken on those alone.
"""

import argparse
import json
import time
from dataclasses import asdict
from typing import Any

from draftloop.config import given, load_config
from draftloop.data.prompts import read_prompts
from draftloop.engine.engine import Engine
from draftloop.loop.bench import Tally
from draftloop.progress import progress
from draftloop.registry.resolve import open_target, resolve_drafter

# After draftloop, so that OpenMP is set up as it is in the product.
import torch  # isort: skip
from transformers import AutoModelForCausalLM  # isort: skip


class Clock:
    """A transformers streamer. It is given the prompt first, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--home")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--transformers-every", type=int, default=10)
    args = parser.parse_args()

    config = load_config([], given({"target": args.target, "home": args.home}))
    target, route = open_target(config)
    engine = Engine(target, config.engine)
    drafters = {"plain": None, "champion": resolve_drafter("champion", target, route)}
    theirs: Any = AutoModelForCausalLM.from_pretrained(target.source.folder, dtype=torch.float32)
    records = read_prompts(args.prompts, args.limit)
    prompts = [record.encode(target.source, args.max_tokens, engine.context) for record in records]

    def ask_transformers(prompt: list[int], max_tokens: int, tally: Tally) -> None:
        clock, ids = Clock(), torch.tensor([prompt])
        theirs.generate(ids, do_sample=False, max_new_tokens=max_tokens, streamer=clock)
        tally.decoding_tokens += len(clock.times) - 2
        tally.decoding_seconds += clock.times[-1] - clock.times[1]

    for drafter in drafters.values():
        engine.warm_up(drafter)
    ask_transformers(prompts[0], 4, Tally())

    tallies, beside, transformers = {name: Tally() for name in drafters}, Tally(), Tally()
    with progress("Measuring", len(prompts)) as update:
        for index, prompt in enumerate(prompts):
            for name, drafter in drafters.items():
                tallies[name].measure(engine, drafter, [prompt], args.max_tokens)
            if index % args.transformers_every == 0:
                beside.measure(engine, drafters["champion"], [prompt], args.max_tokens)
                ask_transformers(prompt, args.max_tokens, transformers)
            update(index + 1)

    champion = drafters["champion"]
    report = {
        "champion": champion and [champion.kind, champion.version],
        "rows": [asdict(tally.row(name, tallies["plain"])) for name, tally in tallies.items()],
        "transformers_tokens_per_second": transformers.speed,
        "champion_over_transformers": beside.speed / transformers.speed,
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
