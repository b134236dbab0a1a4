"""What a real vLLM gains from a drafter that was trained on a log of requests.

    VLLM_ENV=.venv/vllm python -m benchmarks.in_vllm --target MODEL --train A.jsonl --test B.jsonl

It needs the environment of `make test-vllm`. That vLLM is slow, so our engine writes the log's
answers. vLLM starts with the starter, and counts its own tokens per step on the test prompts,
before and after `ingest`, `retrain --upstream` and `promote`.
"""

import argparse
import json
import os
import tempfile
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import draftloop
from draftloop.backends.pool import concurrently
from draftloop.backends.upstream import Upstream
from draftloop.chat.prompt import encode_chat
from draftloop.config import UPSTREAM_KEY, load_config
from draftloop.data.prompts import read_prompts
from draftloop.engine.options import Sampling
from draftloop.models.source import Source
from draftloop.pipelines.starter import starting_arguments


def write_log(path: Path, llm: draftloop.LLM, prompts: list[list[int]], tokens: int) -> None:
    with path.open("w") as log:
        for answer in llm.generate(prompts, max_tokens=tokens):
            record = {"prompt_token_ids": answer.prompt_tokens, "token_ids": answer.tokens}
            print(json.dumps(record), file=log)


def measure(
    vllm: Upstream, prompts: list[list[int]], tokens: int
) -> tuple[list[list[int]], float | None]:
    """The greedy answers, and vLLM's own tokens per step on them."""
    before, answer = vllm.counters(), partial(vllm.complete, sampling=Sampling(max_tokens=tokens))
    answers = list(concurrently(answer, prompts, 16))
    counted = vllm.counters().since(before)
    return answers, counted.tokens_per_step if counted else None


def run(args: argparse.Namespace, home: Path) -> None:
    source = Source(target := args.target)
    train, test = (
        [encode_chat(source, x.messages, x.tools) for x in read_prompts(*given)]
        for given in ((args.train, args.limit), (args.test, args.test_limit))
    )
    llm = draftloop.LLM(target, "lookup", home=home)
    write_log(home / "log.jsonl", llm, train, args.max_tokens)
    draftloop.ingest(home / "log.jsonl", target, home=home)

    starter = starting_arguments(
        load_config([], {"target": target, "home": home}), home / "starter"
    )
    with import_module("tests.vllm.server").running(target, *starter) as vllm:
        os.environ[UPSTREAM_KEY], settings = vllm.key, {"backend.upstreams": [vllm.url]}
        texts, at_first = measure(vllm.client, test, args.max_tokens)
        start = time.perf_counter()
        retrained = draftloop.retrain(target, home=home, settings=settings)
        seconds = time.perf_counter() - start
        assert retrained.version, retrained.decision
        draftloop.promote(retrained.version, target, home=home, settings=settings)
        same, learned = measure(vllm.client, test, args.max_tokens)
    figures = {"starter": at_first, "retrained": learned, "gate": retrained.tokens_per_step}
    print(json.dumps(figures | {"retrain_seconds": seconds, "identical": same == texts}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "--target", "--train", "--test":
        parser.add_argument(name, required=True)
    parser.add_argument("--limit", type=int, default=600, help="Of the training prompts.")
    parser.add_argument("--test-limit", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=96)
    with tempfile.TemporaryDirectory() as home:
        run(parser.parse_args(), Path(home))


if __name__ == "__main__":
    main()
