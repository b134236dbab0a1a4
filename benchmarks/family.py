"""Every kind of drafter, on the same answers and for the same training time.

    python benchmarks/family.py train --target MODEL --prompts train.jsonl --work DIR --seconds 90
    python benchmarks/family.py measure --target MODEL --prompts test.jsonl --work DIR

A contestant is a kind, with any options after a colon: `eagle3:loss=lk,copy=false`. In `measure` it
may also be two of them as `A+B`, or a model to import. `--seconds` is processor time, and without
it a kind trains as its recipe says. The options may include `epochs`, `batch_size`,
`learning_rate`, `average` and `validation`. `suffix` is given the training answers.

`measure` gives tokens per step for a tree of `--budget` nodes, and for a chain of 5. For a drafter
that can be exported, it gives both again for what a stock vLLM would load.
"""

import argparse
import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from draftloop.bench.interleave import Case, run_interleaved
from draftloop.bench.local import Local
from draftloop.bench.rows import summarise
from draftloop.chat.prompt import encode_chat
from draftloop.config import TrainingConfig
from draftloop.data.prompts import Prompt, read_prompts
from draftloop.data.recorder import answer
from draftloop.data.samples import Samples, write_samples
from draftloop.drafters.base import Drafter, Narrowed, Origin, Sample
from draftloop.drafters.hybrid import hybrid_of
from draftloop.drafters.kinds import KINDS
from draftloop.drafters.tree import Budget
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.replay import Acceptance, replay, tokens_per_step
from draftloop.errors import UserError
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.registry.portable import export_drafter, import_drafter
from draftloop.train.trainer import Trainer, first_taps

TRAINED = [name for name, kind in KINDS.items() if kind.trainable]
CHAIN = Budget(5, branches=1)
SCHEDULE = "epochs", "batch_size", "learning_rate", "average", "validation"
TRAINING_FREE = [name for name, kind in KINDS.items() if not kind.trainable]


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.target = args, Target(Source(args.target), EngineConfig())
        self.suited: dict[str, tuple[int, ...]] = {}  # the kinds that this target allows, with taps
        for kind in TRAINED:
            with suppress(UserError):
                self.suited[kind] = first_taps(recipe(kind), self.target)
        self.taps = tuple(sorted({tap for taps in self.suited.values() for tap in taps}))

    def samples(self, prompts: str) -> Samples:
        """The target answers once, and the work folder keeps that."""
        args = self.args
        records = list(read_prompts(prompts, args.skip + args.limit))[args.skip :]
        path = args.work / f"{Path(prompts).stem}-{args.skip}-{args.limit}.lessons"
        if not path.exists():
            encoded = [encode_chat(self.target.source, x.messages, x.tools) for x in records]
            engine, sampling = (
                Engine(self.target, EngineConfig()),
                Sampling(max_tokens=args.max_tokens),
            )
            answers = dict(answer(engine, encoded, sampling, self.taps))
            write_samples(path, [answers[at] for at in range(len(records))])
        return Samples([(path, at) for at in range(len(records))])

    def train(self, name: str) -> None:
        config, samples = recipe(name), self.samples(self.args.prompts)
        own = Narrowed(samples, first_taps(config, self.target), self.taps)
        trainer, seconds = Trainer(self.target, own, config), self.args.seconds
        start = time.process_time()
        for _ in trainer.run():
            if seconds:  # so that the learning rate runs out with the time
                trainer.steps = round(trainer.step * seconds / (time.process_time() - start))
                if trainer.step >= trainer.steps:
                    break
        save_drafter(trainer.drafter, self.folder(name))
        (self.args.work / "answers.json").write_text(
            json.dumps([x.text[x.prompt_length :] for x in samples])
        )
        row = {"name": name, "steps": trainer.step, "seconds": round(time.process_time() - start)}
        print(json.dumps(row), flush=True)

    def folder(self, name: str) -> Path:
        return Path(self.args.work / name.replace("/", "--"))

    def load(self, name: str) -> Drafter:
        if self.folder(name).exists():
            return load_drafter(self.folder(name), self.target)
        if "+" in name:
            first, second = parts = [self.load(part) for part in name.split("+")]
            return hybrid_of(type(first), type(second))(self.target, None, parts)
        return KINDS[name](self.target) if name in KINDS else import_drafter(name, self.target)[0]

    def ready(self, name: str) -> tuple[Drafter, float]:
        """Also returns its size, in MB."""
        drafter = self.load(name)
        size = sum(2 * x.numel() for x in drafter.tensors().values() if x.is_floating_point())
        drafter.pack(self.target.kernels)
        for known in json.loads((self.args.work / "answers.json").read_text()):
            drafter.remember(Origin(name), known, None)
        return drafter, size / 1e6

    def exported(self, name: str) -> Drafter | None:
        """The drafter after an export and an import, packed, or None if it has no export."""
        with TemporaryDirectory() as folder:
            try:
                export_drafter(self.load(name), Path(folder) / "export", "vllm")
            except UserError:
                return None
            drafter, _ = import_drafter(f"{folder}/export", self.target)
        drafter.pack(self.target.kernels)
        return drafter

    def steps(
        self, drafter: Drafter, name: str, samples: Samples, budget: Budget
    ) -> list[Acceptance]:
        """A replay takes the engine's own steps, but verifies no node."""
        if not drafter.top_tokens:
            own = Narrowed(samples, drafter.taps, self.taps)
            return [replay(drafter, sample, budget, name) for sample in own]
        engine = Engine(self.target, EngineConfig(budget=budget.nodes, branches=budget.branches))
        sampling = Sampling(max_tokens=self.args.max_tokens)
        asked = (engine.request(prompt(x), sampling, drafter, origin=Origin(name)) for x in samples)
        return [Acceptance(len(r.answer) - 1, r.accepted) for r in engine.run(asked, 1)]

    def acceptance(self, name: str, samples: Samples) -> dict[str, float]:
        (drafter, size), tree, spent = self.ready(name), Budget(self.args.budget), [0.0]
        for method in "observe", "propose":
            setattr(drafter, method, timed(getattr(drafter, method), spent))
        answers = self.steps(drafter, name, samples, tree)
        drafting = 1e3 * spent[0] / sum(len(x.accepted) for x in answers)
        row = {"tokens_per_step": tokens_per_step(answers), "drafting_ms": drafting, "mb": size}
        # A new one, since a drafter that remembers has now seen these answers.
        others = {"chain": (self.ready(name)[0], CHAIN)}
        if exported := self.exported(name):
            others |= {"exported": (exported, tree), "exported_chain": (exported, CHAIN)}
        for key, (other, budget) in others.items():
            row[key] = tokens_per_step(self.steps(other, name, samples, budget))
        return row

    def measure(self, names: list[str]) -> None:
        samples = self.samples(self.args.prompts)
        rows = {name: self.acceptance(name, samples) for name in names}
        if self.args.timed:  # under the measured budget, taking turns
            engine = Engine(self.target, EngineConfig())
            drafters = {"plain": None} | {name: self.ready(name)[0] for name in names}
            field = {name: Local(engine, drafter, route=name) for name, drafter in drafters.items()}
            sampling = Sampling(max_tokens=self.args.max_tokens)
            asked = islice(samples, self.args.timed)
            cases = [Case(Prompt(origin=""), prompt(sample), sampling) for sample in asked]
            for found in summarise(run_interleaved(field, cases))[1:]:
                rows[found.name] |= {"speedup": found.speedup, "identical": found.identical}
        for name, row in rows.items():
            print(json.dumps({"name": name} | {k: round(v, 2) for k, v in row.items()}))


def recipe(name: str) -> TrainingConfig:
    kind, _, options = name.partition(":")
    pairs = (x.split("=") for x in re.split(r",(?=\w+=)", options) if x)
    stated = {key: json.loads(x) if x.startswith("[") else x for key, x in pairs}
    schedule = {key: stated.pop(key) for key in SCHEDULE if key in stated}
    return TrainingConfig.checked({"kind": kind, "options": stated} | schedule)


def prompt(sample: Sample) -> list[int]:
    return sample.text[: sample.prompt_length]


def timed(function: Callable[..., Any], spent: list[float]) -> Callable[..., Any]:
    def wrapped(*arguments: Any) -> Any:
        start, result = time.perf_counter(), function(*arguments)
        spent[0] += time.perf_counter() - start
        return result

    return wrapped


def arguments(description: str | None) -> argparse.ArgumentParser:
    """Those that a `Bench` needs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--target", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--limit", type=int, default=600)
    parser.add_argument("--skip", type=int, default=0, help="prompts at the start of the file")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--budget", type=int, default=16)
    return parser


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("action", choices=["train", "measure"])
    parser.add_argument("--kinds", nargs="+")
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--timed", type=int, default=6, help="prompts for the speed-up")
    args = parser.parse_args()
    bench = Bench(args)
    if args.action == "train":
        for name in args.kinds or bench.suited:
            bench.train(name)
    else:
        pairs = "medusa+suffix", "eagle3+suffix"
        bench.measure(args.kinds or [*bench.suited, *TRAINING_FREE, *pairs])


if __name__ == "__main__":
    main()
