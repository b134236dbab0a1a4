"""An `lm` drafter alone, with a smaller drafter as its stage, and drafting during verification.

    python benchmarks/stages.py --target MODEL --prompts test.jsonl --work DIR --model SMALL \\
        --stages lookup eagle3
    python benchmarks/stages.py --target MODEL --prompts test.jsonl --work DIR --model SMALL --ahead

`--model` is a published model, which drafts as it is. A stage is a contestant of `family.py`.
Stages are scored by replay, in processor time. With the target as `--model`, and `--branches 1`,
its int8 copy is the middle of a hierarchy.

`--ahead` runs the engine, in wall time, on all cores but one: without `engine.draft_ahead`, and
with it. For a third row, on all cores, add `--spare 0`.
"""

import json
import threading
import time
from argparse import Namespace
from itertools import islice
from typing import Any

import torch
from family import Bench, arguments, prompt

from draftloop.drafters.base import Drafter, Narrowed, Sample
from draftloop.drafters.staged import Staged
from draftloop.drafters.trained.lm import LanguageModel
from draftloop.drafters.tree import Budget
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.replay import replay, tokens_per_step


def report(name: str, **figures: float) -> None:
    print(json.dumps({"name": name} | {k: round(x, 2) for k, x in figures.items()}), flush=True)


def count_passes(model: Any) -> list[int]:
    """A list that gets the rows of each pass that this thread has to wait for."""
    passes, thread = list[int](), threading.current_thread()

    def count(_: Any, inputs: Any) -> None:
        if threading.current_thread() is thread:
            passes.append(len(inputs[0]))

    model.backbone.register_forward_pre_hook(count)
    return passes


def stages(bench: Bench, model: Drafter, samples: list[Sample], args: Namespace) -> None:
    passes, budget = count_passes(model), Budget(args.budget, branches=args.branches)
    for name in ["alone", *args.stages]:
        drafter = model if name == "alone" else Staged(model, bench.ready(name)[0])
        own = list(Narrowed(samples, drafter.taps, bench.taps))
        passes.clear()
        start, answers = time.process_time(), [replay(drafter, x, budget) for x in own]
        seconds, steps = time.process_time() - start, sum(len(x.accepted) for x in answers)
        report(
            name,
            tokens_per_step=tokens_per_step(answers),
            passes=len(passes) / steps,
            rows=sum(passes) / steps,
            drafting_ms=1e3 * seconds / steps,
        )


def ahead(bench: Bench, model: Drafter, samples: list[Sample], args: Namespace) -> None:
    passes, sampling = count_passes(model), Sampling(max_tokens=args.max_tokens)
    settings = {"budget": args.budget, "branches": args.branches, "prefix_gib": 0, "kv_gib": 1}
    engines = [
        Engine(bench.target, EngineConfig(draft_ahead=early, **settings))
        for early in (False, True)[: 1 + bool(args.spare)]
    ]
    totals = torch.zeros(len(engines), 5, dtype=torch.float64)
    for sample in samples:  # taking turns
        answers = set()
        for engine, total in zip(engines, totals, strict=True):
            engine.add(request := engine.request(prompt(sample), sampling, model))
            while engine.busy and not request.accepted:  # both prefills
                engine.step()
            passes.clear()
            start, known, drafting = time.perf_counter(), len(request.text), 0.0
            while engine.busy:
                engine.step()
                drafting += engine.step_seconds["drafting"]
            counts = len(request.text) - known, len(request.accepted) - 1, len(passes)
            total += torch.tensor([time.perf_counter() - start, drafting, *counts])
            answers.add(tuple(request.answer))
        assert len(answers) == 1
    for engine, (seconds, drafting, tokens, steps, waited) in zip(
        engines, totals.tolist(), strict=True
    ):
        report(
            "ahead" if engine.config.draft_ahead else "in turn",
            threads=torch.get_num_threads(),
            tokens_per_second=tokens / seconds,
            tokens_per_step=tokens / steps,
            passes=waited / steps,
            drafting_ms=1e3 * drafting / steps,
        )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--stages", nargs="+", default=["lookup"])
    parser.add_argument("--branches", type=int)
    parser.add_argument("--answers", type=int, default=6, help="how many of the prompts are used")
    parser.add_argument("--ahead", action="store_true")
    parser.add_argument("--spare", type=int, default=1, help="cores that the engine leaves")
    args = parser.parse_args()
    if args.ahead:
        torch.set_num_threads(max(1, torch.get_num_threads() - args.spare))
    bench = Bench(args)
    model = LanguageModel.untrained(bench.target, LanguageModel.Config(model=args.model), [])
    model.pack(bench.target.kernels)
    samples = list(islice(bench.samples(args.prompts), args.answers))
    (ahead if args.ahead else stages)(bench, model, samples, args)


if __name__ == "__main__":
    main()
