"""Does it pay to train on rejected positions alone? One retrain's data, under several settings.

    python benchmarks/focus.py --target MODEL --prompts train.jsonl --work DIR --start FOLDER

Each setting starts from the drafter in FOLDER, and trains for one epoch. It is scored on the last
`--held-out` prompts, which it does not train on. DIR keeps the answers, as for `family.py`.
"""

import json
from pathlib import Path

from family import Bench, arguments

from draftloop.config import LearnConfig, TrainingConfig
from draftloop.drafters.base import Narrowed
from draftloop.drafters.tree import Budget
from draftloop.engine.replay import replay, tokens_per_step
from draftloop.registry.checkpoint import load_drafter
from draftloop.rollout.statistics import paired
from draftloop.train.trainer import Trainer


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--start", type=Path, required=True)
    parser.add_argument("--held-out", type=int, default=50)
    parser.add_argument("--focus", type=float, nargs="+", default=[0, 0.5, 1])
    args = parser.parse_args()
    bench, scores = Bench(args), []
    start, samples = load_drafter(args.start, bench.target), bench.samples(args.prompts)
    training, held_out = (
        Narrowed(samples.part(rows), start.taps, bench.taps)
        for rows in (slice(-args.held_out), slice(-args.held_out, None))
    )
    recipe = TrainingConfig(epochs=LearnConfig().epochs)
    for focus in args.focus:
        trainer = Trainer(bench.target, training, recipe, start, focus)
        list(trainer.run())
        trainer.drafter.pack(bench.target.kernels)
        answers = [replay(trainer.drafter, sample, Budget(args.budget)) for sample in held_out]
        scores.append([(answer.tokens, len(answer.accepted)) for answer in answers])
        row = {"focus": focus, "tokens_per_step": tokens_per_step(answers)}
        print(json.dumps(row | {"over_the_first": str(paired(scores[-1], scores[0]))}), flush=True)


if __name__ == "__main__":
    main()
