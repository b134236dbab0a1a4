"""What `distill.own_drafts` gives, as a contestant for `family.py measure`.

    python benchmarks/own_drafts.py --target MODEL --prompts train.jsonl --work DIR --answers 100

An eagle3 trains for half of `--seconds`. The target verifies its drafts along that many answers,
and it trains for the other half. The time for verifying is printed apart, and is not counted.
"""

import json
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from family import Bench, arguments, recipe

from draftloop.data.samples import Samples, write_samples
from draftloop.drafters.base import Drafter, Narrowed
from draftloop.pipelines.own_drafts import drafted
from draftloop.registry.checkpoint import save_drafter
from draftloop.train.trainer import Trainer, first_taps


def trained(trainer: Trainer, seconds: float) -> Drafter:
    start = time.process_time()
    for _ in trainer.run():
        trainer.steps = round(trainer.step * seconds / (time.process_time() - start))
        if trainer.step >= trainer.steps:
            break
    print(json.dumps({"steps": trainer.step}), flush=True)
    return trainer.drafter


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--answers", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=90)
    args = parser.parse_args()
    bench, config = Bench(args), recipe("eagle3:epochs=100")
    target, half = bench.target, args.seconds / 2
    own = list(Narrowed(bench.samples(args.prompts), first_taps(config, target), bench.taps))
    first = trained(Trainer(target, own, config), half)
    with TemporaryDirectory(dir=args.work) as name:
        folder, start = Path(name), time.process_time()
        save_drafter(first, folder / "first")
        write_samples(folder / "samples", own[: args.answers])
        some = Samples([(folder / "samples", row) for row in range(args.answers)])
        own[: args.answers] = drafted(target, folder / "first", some, args.answers, folder)
        print(json.dumps({"verifying_seconds": round(time.process_time() - start)}), flush=True)
    last = trained(Trainer(target, own, replace(config, seed=1), first), half)
    save_drafter(last, bench.folder(f"eagle3:own_drafts={args.answers}"))


if __name__ == "__main__":
    main()
