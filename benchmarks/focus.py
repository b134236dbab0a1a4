"""Does it pay to train on rejected positions alone? One retrain's data, under several settings.

    python benchmarks/focus.py --target MODEL --home HOME --version N

HOME is one that `learning.py` has left. Each setting starts from version N, trains on the requests
that came next, and is scored on the held-out answers among them. Nothing is registered.
"""

import argparse
import json
from dataclasses import replace

from draftloop.config import given, load_config
from draftloop.engine.replay import tokens_per_step
from draftloop.loop.curriculum import plan
from draftloop.loop.evidence import paired
from draftloop.loop.retrain import Retrainer
from draftloop.registry.resolve import load_version, open_target
from draftloop.train.trainer import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--home")
    parser.add_argument("--version", type=int, required=True)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--focus", type=float, nargs="+", default=[0, 0.5, 1])
    args = parser.parse_args()
    config = load_config([], given({"target": args.target, "home": args.home}))
    target, route = open_target(config)
    retrainer, since = (
        Retrainer(config, target, route),
        float(route.facts(args.version)["data_until"]),
    )
    entries = retrainer.entries()
    known = sum(entry.created <= since for entry in entries)
    curriculum = plan(entries[: known + args.requests], since, config.learn)
    recipe, scores = replace(config.training, epochs=config.learn.epochs), []
    for focus in args.focus:
        start = load_version(args.version, target, route)
        trainer = Trainer(
            target, retrainer.lessons(curriculum.training, start.taps), recipe, start, focus
        )
        list(trainer.run())
        trainer.drafter.pack(target.kernels)
        answers = retrainer.replay(trainer.drafter, curriculum.recent + curriculum.older)
        scores.append([(answer.tokens, len(answer.accepted)) for answer in answers])
        row = {"focus": focus, "tokens_per_step": tokens_per_step(answers)}
        print(json.dumps(row | {"over_the_first": str(paired(scores[-1], scores[0]))}), flush=True)


if __name__ == "__main__":
    main()
