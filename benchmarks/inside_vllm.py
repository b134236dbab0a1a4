"""The champion inside the real vLLM, with and without copying, beside vLLM's own methods.

    python benchmarks/inside_vllm.py --target MODEL --prompts test.jsonl --json

Each row is a vLLM of its own, which answers the prompts greedily in float32, with a chain of 5. Its
`identical` compares those answers with a vLLM that does not draft. `--python` must have vLLM and
the plugin. Without a GPU it defaults to the environment of `make test-vllm`, or `VLLM_ENV`.
Arguments after `--` go to every `vllm serve`.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from draftloop.backends.pool import concurrently
from draftloop.backends.slot import COPYING_METHOD, PLUGIN_FORMAT
from draftloop.backends.upstream import Upstream
from draftloop.backends.vllm_process import VllmFailed, VllmProcess
from draftloop.chat.prompt import encode_chat
from draftloop.config import load_config
from draftloop.data.prompts import read_prompts
from draftloop.drafters.base import Drafter
from draftloop.engine.options import Sampling
from draftloop.errors import UserError
from draftloop.registry.portable import export_drafter, vllm_arguments
from draftloop.registry.resolve import find_drafter, open_target

ROOT = Path(__file__).resolve().parent.parent
START_SECONDS = 900
# vLLM's n-grams match exactly five tokens by default, which finds far fewer drafts.
OWN_METHODS = {"ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 6}, "suffix": {}}

Prompts = list[list[int]]


class Run(NamedTuple):
    answers: list[list[int]]
    tokens_per_step: float
    tokens_per_second: float


def answer(vllm: Upstream, prompts: Prompts, args: argparse.Namespace) -> Run:
    complete = partial(vllm.complete, sampling=Sampling(max_tokens=args.max_tokens))
    before, start = vllm.counters(), time.perf_counter()
    answers = list(concurrently(complete, prompts, args.concurrency))
    seconds, tokens = time.perf_counter() - start, sum(map(len, answers))
    counted = vllm.counters().since(before)
    assert counted, "vLLM has restarted"
    # vLLM's counters leave out the steps in which a method found nothing to draft.
    steps = max(counted.drafts, tokens - len(answers) - counted.accepted, 1)
    return Run(answers, 1 + counted.accepted / steps, tokens / seconds)


def serve(drafting: Sequence[str], sets: Sequence[Prompts], args: argparse.Namespace) -> list[Run]:
    """Start a vLLM with those arguments, and have it answer each set of prompts."""
    arguments = ["--dtype", "float32", *drafting, *args.vllm]
    with (
        VllmProcess(args.python, args.target, arguments) as process,
        process.wait_ready(START_SECONDS) as vllm,
    ):
        return [answer(vllm, prompts, args) for prompts in sets]


def own_method(name: str, chain: int) -> list[str]:
    settings = {"method": name, "num_speculative_tokens": chain} | OWN_METHODS[name]
    return ["--speculative-config", json.dumps(settings)]


def exported(drafter: Drafter, name: str, chain: int, scratch: Path) -> list[str]:
    export_drafter(drafter, scratch / name, PLUGIN_FORMAT if name == COPYING_METHOD else "vllm")
    return vllm_arguments(drafter.target.source, name, str(scratch / name), chain)


def rows(args: argparse.Namespace, scratch: Path) -> Iterator[dict[str, Any]]:
    settings = {"target": args.target, "home": args.home, "route": args.route}
    target, route = open_target(load_config([], {k: v for k, v in settings.items() if v}))
    if args.drafter == "champion" and not any(x.champion() for x in route.with_fallback()):
        raise UserError(f"{route} has no champion. Train one with draftloop distill.")
    drafter = find_drafter(args.drafter, target, route)
    methods = {name: own_method(name, args.chain) for name in OWN_METHODS}
    methods |= {x: exported(drafter, x, args.chain, scratch) for x in ("eagle3", COPYING_METHOD)}
    sets = [
        [encode_chat(target.source, x.messages, x.tools) for x in read_prompts(file, args.limit)]
        for file in args.prompts
    ]
    plain = serve([], sets, args)
    for name, drafting in methods.items():
        try:
            runs = serve(drafting, sets, args)
        except VllmFailed as failure:
            if name != "suffix":
                raise
            print(f"vLLM's suffix decoding does not run here. {failure}", file=sys.stderr)
            continue
        for file, run, reference in zip(args.prompts, runs, plain, strict=True):
            row = {"name": name, "prompts": file, "tokens_per_step": run.tokens_per_step}
            row["identical"] = run.answers == reference.answers
            if torch.cuda.is_available():
                row["tokens_per_second"] = run.tokens_per_second
            yield row


def default_python() -> str:
    if torch.cuda.is_available():
        return sys.executable
    environment = Path(os.environ.get("VLLM_ENV") or ROOT / ".venv" / "vllm")
    if not environment.is_dir():
        raise UserError(f"{environment} holds no vLLM. Run `make test-vllm`, or pass --python.")
    os.environ["VLLM_ENV"] = str(environment.resolve())
    return str(ROOT / "tests" / "vllm" / "cpu" / "python")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--prompts", required=True, action="append", help="It may be repeated.")
    parser.add_argument("--drafter", default="champion", help="Or a version number, or a folder.")
    for name in "--home", "--route", "--python":
        parser.add_argument(name)
    for name, default in {"limit": 16, "max-tokens": 128, "chain": 5, "concurrency": 16}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("vllm", nargs="*")
    args = parser.parse_args()
    try:
        args.python = args.python or default_python()
        with tempfile.TemporaryDirectory() as scratch:
            found = list(rows(args, Path(scratch)))
    except UserError as error:
        parser.exit(2, f"{error}\n")
    if args.json:
        print(json.dumps(found))
        return
    for row in found:
        print(*(f"{k}={v:.2f}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items()))


if __name__ == "__main__":
    main()
