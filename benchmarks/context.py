"""Long prompts: prefix caching and memory, acceptance, and a system prompt that a batch shares.

    python benchmarks/context.py --target MODEL --prompts test.jsonl --home HOME
    python benchmarks/context.py acceptance --target MODEL --prompts test.jsonl \\
        --padding train.jsonl --drafter FOLDER
    python benchmarks/context.py sharing --target MODEL --prompts test.jsonl --padding train.jsonl

The first runs the prompts together into one long text. Memory is each request's peak resident size
above that of the warmed-up engine, in a process of its own. Linux only.

The others put the `--padding` prompts in a system message, so that the questions' mean length is
each of `--lengths`. `acceptance` replays an `eagle3` on the target's answers, with its window and
without: as a tree, as a chain of 5, and as its exports draft that chain. `sharing` times the
target's passes over all questions at once, as they share their reads of the prefix and as they
do not.
"""

import argparse
import json
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from draftloop.chat.prompt import encode_chat
from draftloop.config import Config, given, load_config
from draftloop.data.prompts import read_prompts
from draftloop.data.recorder import answer
from draftloop.drafters.base import Drafter, Sample
from draftloop.drafters.tree import Budget
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.replay import replayed
from draftloop.kernels.cpu import attention
from draftloop.models.target import Target
from draftloop.registry.portable import export_drafter, import_drafter
from draftloop.registry.resolve import find_drafter, open_target, resolve_drafter

PREFIX, ENDING = 1000, 24
ANSWER = Sampling(max_tokens=32, ignore_eos=True)
TREE, CHAIN = Budget(11), Budget(5, branches=1)


def prepare(config: Config, prompts: str) -> tuple[Engine, Drafter | None, list[int]]:
    target, route = open_target(config)
    engine, drafter = Engine(target, config.engine), resolve_drafter("champion", target, route)
    engine.warm_up(drafter)
    records = read_prompts(prompts, None)
    return engine, drafter, [t for r in records for t in r.encode(target.source, 1, engine.context)]


def prefix_reuse(config: Config, prompts: str) -> dict[str, float]:
    """The same prefix twice, with different endings. Medians of three prefixes."""
    engine, drafter, text = prepare(config, prompts)
    firsts: list[list[float]] = [[], []]
    seconds: list[list[float]] = [[], []]
    for start in range(0, 3 * PREFIX, PREFIX):
        for again in (0, 1):
            ending = text[-ENDING * (1 + again) :][:ENDING]
            request = engine.request(text[start : start + PREFIX] + ending, ANSWER, drafter)
            engine.add(request)
            began, times = time.perf_counter(), []
            while engine.busy:
                if engine.step():
                    times.append(time.perf_counter() - began)
            firsts[again].append(times[0])
            seconds[again].append(times[1])
    cold, warm = map(statistics.median, firsts)
    return {
        "first_token_cold": cold,
        "first_token_repeated": warm,
        "ratio": cold / warm,
        "second_token_repeated": statistics.median(seconds[1]),
    }


def megabytes(name: str) -> float:
    found = re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) / 1e3 if found else float("nan")


def memory(config: Config, prompts: str, context: int) -> dict[str, float]:
    engine, drafter, text = prepare(config, prompts)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading
    before = megabytes("VmRSS")
    [request] = engine.run([engine.request(text[: context - 32], ANSWER, drafter)])
    return {
        "context": len(request.text),
        "engine_mb": before,
        "peak_mb": megabytes("VmHWM") - before,
    }


def padded(target: Target, args: argparse.Namespace, length: int) -> list[list[int]]:
    """The questions, after one system message that brings their mean length to `length`."""
    source, questions = target.source, list(read_prompts(args.prompts, args.skip + args.limit))
    asked = {x.messages[-1]["content"] for x in questions}
    others = (x.messages[-1]["content"] for x in read_prompts(args.padding, args.skip + length))
    text = "\n\n".join(x for x in others if x not in asked)[: 8 * length]

    def encoded(system: str) -> list[list[int]]:
        first = {"role": "system", "content": system}
        return [encode_chat(source, [first, *x.messages]) for x in questions[args.skip :]]

    room = length - round(statistics.mean(map(len, encoded("."))))
    tokens = source.tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if not 0 < room <= len(tokens):
        raise SystemExit(f"{args.padding} cannot bring the questions to {length} tokens.")
    return encoded(source.decode(tokens[:room]))


def contestants(drafter: Any) -> dict[str, tuple[Any, Budget]]:
    def with_window(window: int) -> Drafter:
        copy = type(drafter)(drafter.target, replace(drafter.config, window=window))
        copy.load_tensors(drafter.tensors())
        return copy

    if not (window := drafter.config.window):
        window = drafter.settled(drafter.target, drafter.Config()).window
    own, field = with_window(window), dict[str, tuple[Any, Budget]]()
    with TemporaryDirectory() as folder:
        for name in "vllm", "sglang":
            export_drafter(own, Path(folder, name), name)
            field[f"{name} chain"] = import_drafter(f"{folder}/{name}", own.target)[0], CHAIN
    field = {"tree": (own, TREE), "tree, no window": (with_window(0), TREE)} | field
    for each, _ in field.values():
        each.pack(own.target.kernels)
    return field | {"chain": (own, CHAIN)}


def scored(drafter: Any, sample: Sample, budget: Budget) -> tuple[int, int, int]:
    """An answer's tokens, its steps, and the most pages of draft KV that it holds."""
    pool = drafter.kv_cache.pool
    held = [pool.size - pool.free for _ in replayed(drafter, sample, budget)]
    return len(sample.text) - sample.prompt_length - 1, len(held), max(held, default=0)


def acceptance(config: Config, args: argparse.Namespace) -> None:
    target, route = open_target(config)
    drafter, engine = find_drafter(args.drafter, target, route), Engine(target, config.engine)
    field, sampling = contestants(drafter), Sampling(max_tokens=args.max_tokens)
    counts = np.zeros((len(field), 3, len(args.lengths), args.limit))
    for at, length in enumerate(args.lengths):
        for index, sample in answer(engine, padded(target, args, length), sampling, drafter.taps):
            counts[:, :, at, index] = [scored(x, sample, budget) for x, budget in field.values()]
    draws = np.random.default_rng(0).integers(args.limit, size=(2000, args.limit))
    for name, (tokens, steps, pages) in zip(field, counts, strict=True):
        rates, drawn = (
            tokens.sum(1) / steps.sum(1),
            tokens[:, draws].sum(2) / steps[:, draws].sum(2),
        )
        row = {
            "tokens_per_step": rates,
            "ratio": rates[-1] / rates[0],
            "ratio_90%": np.quantile(drawn[-1] / drawn[0], [0.05, 0.95]),
            "draft_pages": pages.max(1),
        }
        print(json.dumps({"name": name} | {k: np.round(x, 2).tolist() for k, x in row.items()}))


def sharing(config: Config, args: argparse.Namespace) -> None:
    """The median pass of each sort. They take turns, on the same requests."""
    target = open_target(config)[0]
    engine, usual = Engine(target, config.engine), attention.TILE_QUERIES
    for length in args.lengths:
        sampling = Sampling(max_tokens=200, ignore_eos=True)
        requests = [engine.request(x, sampling, None) for x in padded(target, args, length)]
        for request in requests:
            engine.add(request)
        while not all(request.answer for request in requests):
            engine.step()
        times: dict[int, list[float]] = {1: [], usual: []}
        for queries in [*times] * 9:
            attention.TILE_QUERIES, start = queries, time.perf_counter()
            engine.step()
            times[queries].append(time.perf_counter() - start)
        apart, shared = (round(1e3 * statistics.median(x), 1) for x in times.values())
        print(json.dumps({"length": length, "apart_ms": apart, "shared_ms": shared}), flush=True)
        for request in requests:
            engine.cancel(request)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", nargs="?", choices=["acceptance", "sharing"])
    parser.add_argument("--target", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--home")
    parser.add_argument("--padding")
    parser.add_argument("--drafter", default="champion")
    parser.add_argument("--lengths", type=int, nargs="+", default=[500, 6000])
    parser.add_argument("--limit", type=int, default=16, help="questions")
    parser.add_argument("--skip", type=int, default=0, help="prompts at the start of the file")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    config = load_config([], given({"target": args.target, "home": args.home}))
    if args.action:
        if not args.padding:
            parser.error(f"{args.action} needs --padding")
        return {"acceptance": acceptance, "sharing": sharing}[args.action](config, args)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        print(json.dumps(fresh.submit(prefix_reuse, config, args.prompts).result()), flush=True)
        for context in (400, 2000, 4000):
            print(json.dumps(fresh.submit(memory, config, args.prompts, context).result()))


if __name__ == "__main__":
    main()
