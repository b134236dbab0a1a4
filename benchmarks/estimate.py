"""How close `estimate` comes to a distillation's result, and what share of its time it takes.

Each side runs in a new process, and is charged its processor-seconds, imports included. The
distillation runs its own stages without Ray, whose start would only make it slower.
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from draftloop.config import Config, load_config
from draftloop.storage.scratch import scratch_folder


def distilled(config: Config) -> dict[str, Any]:
    from draftloop.data.samples import split
    from draftloop.engine.capacity import context_length
    from draftloop.pipelines.corpus import prepare, read_tasks
    from draftloop.pipelines.generate import Answerer
    from draftloop.pipelines.verdict import score_and_gate
    from draftloop.registry.resolve import open_target
    from draftloop.train.trainer import Job, first_taps, settled, train

    (target, route), home, settings = open_target(config), config.home, config.distill
    recipe = settled(config.training, config.training.kind, target)
    taps, context = first_taps(recipe, target), context_length(target, config.engine)
    tasks = read_tasks(settings, config.reading, target.source, context, None)
    corpus = prepare(tasks, settings, target, route, taps, home / "lessons", home / "tasks")
    answerer = Answerer(lambda: (target, config.engine), corpus)
    for index in corpus.pending():
        answerer({"shard": index})
    files = {shard.traces: shard.samples for shard in corpus.shards if shard.samples}
    training, held_out = (part.stored(files) for part in split(files, corpus.held_out_key))
    candidate = train(target, Job(training, recipe, home / "train"), lambda step, metrics: None)
    verdict = score_and_gate(config, candidate, held_out, taps, None)
    return {"prompts": corpus.prompts, **verdict.scores}


def estimated(config: Config) -> dict[str, Any]:
    from draftloop.pipelines.estimate import estimate

    return asdict(estimate(config))


def charged(side: Callable[[Config], dict[str, Any]], config: Config) -> dict[str, Any]:
    return side(config) | {"processor_seconds": sum(os.times()[:4])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--limit", type=int, default=1500)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("prompts", nargs="+", type=Path)
    flags = parser.parse_args()
    settings = {"distill.limit": flags.limit, "distill.max_tokens": flags.max_tokens}
    for prompts in flags.prompts:
        found = {}
        for side in estimated, distilled:
            spawn = multiprocessing.get_context("spawn")
            with scratch_folder() as home, ProcessPoolExecutor(1, spawn) as process:
                own = {"home": home, "target": flags.target, "distill.prompts": str(prompts)}
                config = load_config([], settings | own)
                found[side.__name__] = process.submit(charged, side, config).result()
        guess, truth = found.values()
        error = guess["tokens_per_step"] / truth["tokens_per_step"] - 1
        share = guess["processor_seconds"] / truth["processor_seconds"]
        print(json.dumps({"prompts": prompts.name, "error": error, "time_share": share} | found))


if __name__ == "__main__":
    main()
