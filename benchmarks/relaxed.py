"""Relaxed rules: each one's speed and accuracy, beside exact speculation and the draft model alone.

    python benchmarks/relaxed.py --target HuggingFaceTB/SmolLM2-1.7B-Instruct \\
        --draft-model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --train data/gsm8k.jsonl --test data/gsm8k_test.jsonl --work FOLDER

The judge and the router learn from the first training questions. On the next ones, each rule is
loosened until it loses over 2 points, and its last setting before that is tested, or else its
first. A rule that is given options, as in `--rules bild:rollback=2.5`, is tested with no tuning.

Accuracy and tokens per step come from batches, and speed from a few single streams. Each result is
kept in the work folder, so run it again to resume. `--timed 0` leaves the timing, which needs an
idle machine, to a later run.
"""

import argparse
import gc
import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from scipy.stats import binomtest

from draftloop.bench.plot import Point, draw
from draftloop.bench.quality import EXACT, Scored, decide, score, timings
from draftloop.config import Config, load_config
from draftloop.drafters.trained.lm import LanguageModel
from draftloop.engine.engine import Engine
from draftloop.engine.relaxed.base import RelaxedRule
from draftloop.engine.relaxed.settings import Setting
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.pipelines.answer_checks import Check
from draftloop.pipelines.judge import distill_head
from draftloop.pipelines.questions import Question, read_questions
from draftloop.registry.checkpoint import MANIFEST, save_drafter
from draftloop.registry.gated import load_rule
from draftloop.registry.heads import HeadVersions
from draftloop.registry.resolve import open_target, resolve_drafter
from draftloop.storage import write_text

MOST_LOSS, ALONE = 0.02, "the draft model alone"
# Questions that are answered together. A rule's chains fill a pass with few requests, and the
# prefix cache then still holds their prompts when the next rule comes to them.
CHUNK, RULE_CHUNK, PREFIX_GIB = 64, 8, 2
LADDERS = {  # from strict to lenient
    "bild": ["rollback=1.5", "rollback=2.5", "rollback=4"],
    "entropy": ["threshold=0.15", "threshold=0.3", "threshold=0.6"],
    "reflective": ["weight=0.15", "weight=0.3", "weight=0.5"],
    "judge": ["threshold=0.1", "threshold=0.25", "threshold=0.45"],
    "specreason": ["score=7", "score=5", "score=3"],
    "reward": ["threshold=0.9", "threshold=0.7", "threshold=0.4"],
    "router": ["threshold=0.1", "threshold=0.25", "threshold=0.45"],
}


def key_of(rule: RelaxedRule | None) -> str:
    """It names a rule's weights too, since a head or a reward model may be trained anew."""
    return f"{rule} {rule.digest}" if rule and rule.digest else str(rule or EXACT)


class Study:
    def __init__(self, given: argparse.Namespace) -> None:
        self.given, self.check = given, Check(given.check)
        self.config = self.configured(given.target, given.train, given.labelled)
        self.target, self.route = open_target(self.config)
        self.asked = self.questions(self.target, given.test, given.tested)
        training = self.questions(self.target, given.train, given.labelled + given.tuned)
        self.tuning = training[given.labelled :]
        if not self.tuning and LADDERS.keys() & given.rules:
            raise UserError("--train has no questions to tune on, beyond those of --labelled.")
        if not ((folder := Path(self.config.drafter)) / MANIFEST).exists():
            options = LanguageModel.Config(model=given.draft_model)
            save_drafter(LanguageModel.untrained(self.target, options, []), folder)
        for text in given.rules:
            setting = Setting.parse(text)
            if setting.floats and not HeadVersions(self.route, setting.kind.name).newest():
                print(distill_head(self.config, text))
                gc.collect()  # it has loaded a target of its own
        self.drafter = resolve_drafter(self.config.drafter, self.target, self.route)
        self.engine = Engine(self.target, self.config.engine)

    def configured(self, model: str, prompts: str, limit: int) -> Config:
        given = self.given
        quality = {"prompts": prompts, "limit": limit, "max_tokens": given.max_tokens}
        quality |= {"check": given.check, "labels": given.labels, "most_loss": MOST_LOSS}
        engine = {"prefix_gib": PREFIX_GIB}
        places = {"home": given.work / "home", "drafter": str(given.work.resolve() / "drafter")}
        return load_config([], {"target": model, "quality": quality, "engine": engine} | places)

    def questions(self, target: Target, prompts: str, limit: int) -> list[Question]:
        config = self.configured(target.source.name, prompts, limit)
        return read_questions(config, target, self.check)

    def kept(self, name: object, questions: list[Question], measure: Callable[[], Any]) -> Any:
        """A result for those questions, from the work folder if it has been measured before."""
        key = hashlib.sha256(repr([name, [x.key for x in questions]]).encode()).hexdigest()[:16]
        if not (path := self.given.work / f"{key}.json").exists():
            write_text(path, json.dumps({"of": name, "result": measure()}))
        return json.loads(path.read_text())["result"]

    def scored(self, engine: Engine, rule: RelaxedRule | None, questions: list[Question]) -> Scored:
        drafter, name = (self.drafter, key_of(rule)) if engine is self.engine else (None, ALONE)

        def part(own: list[Question]) -> Any:
            return self.kept(
                name, own, lambda: asdict(score(engine, drafter, rule, own, self.check))
            )

        size = RULE_CHUNK if rule else CHUNK
        parts = [part(questions[at : at + size]) for at in range(0, len(questions), size)]
        return Scored(**{key: [x for own in parts for x in own[key]] for key in parts[0]})

    def tuned(self, name: str) -> RelaxedRule:
        if name not in LADDERS:  # it has its options
            return load_rule(Setting.parse(name), self.target, self.route)
        exact, chosen = sum(self.scored(self.engine, None, self.tuning).scores), None
        model = f",model={self.given.reward_model}" if name == "reward" else ""
        for options in LADDERS[name]:
            rule = load_rule(Setting.parse(f"{name}:{options}{model}"), self.target, self.route)
            lost = exact - sum(self.scored(self.engine, rule, self.tuning).scores)
            if lost / len(self.tuning) > MOST_LOSS:
                return chosen or rule
            chosen = rule
        return rule

    def run(self) -> None:
        given, ours = self.given, self.engine
        rules = {EXACT: None} | {str(rule): rule for rule in map(self.tuned, given.rules)}
        small = Engine(open_target(replace(self.config, target=given.draft_model))[0], ours.config)
        asked, its = self.asked, self.questions(small.target, given.test, given.tested)
        for at, rule in product(range(0, len(asked), RULE_CHUNK), filter(None, rules.values())):
            self.scored(ours, rule, asked[at : at + RULE_CHUNK])
        scored = {name: self.scored(ours, rule, asked) for name, rule in rules.items()}
        scored[ALONE] = self.scored(small, None, its)
        if not given.timed:
            return print({name: round(fmean(own.scores), 3) for name, own in scored.items()})

        def measure() -> dict[str, float]:
            fresh = Engine(self.target, ours.config)  # its budget has seen no batches
            speeds = timings(fresh, self.drafter, rules, asked[: given.timed])
            return speeds | timings(small, None, {ALONE: None}, its[: given.timed])

        speeds = self.kept(["timing", *map(key_of, rules.values())], asked[: given.timed], measure)
        rows, points = decide(scored, speeds, self.config.quality).rows, []
        for row in rows:
            interval = binomtest(round(row.quality * len(asked)), len(asked)).proportion_ci()
            points.append(Point(row.name, row.speedup, row.quality, *interval))
            print(json.dumps(asdict(row) | {"low": interval.low, "high": interval.high}))
        caption = f"Accuracy on {len(asked)} questions, with 95% intervals"
        draw(points, rows[0].quality - MOST_LOSS, caption, given.work / "relaxed.svg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in "--target", "--draft-model", "--train", "--test":
        parser.add_argument(flag, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--reward-model", help="Without one, the rule reward is left out.")
    parser.add_argument("--rules", nargs="+", help=f"Of {', '.join(LADDERS)}, with any options.")
    parser.add_argument("--check", default="number", help="It must score 0 or 1.")
    sizes = {"labelled": 64, "labels": 4, "tuned": 50, "tested": 200, "timed": 12}
    sizes |= {"max-tokens": 320}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    given.rules = given.rules or [x for x in LADDERS if x != "reward" or given.reward_model]
    for text in given.rules:
        Setting.parse(text)  # so that a bad one is refused at once
    if "reward" in given.rules and not given.reward_model:
        parser.error("The rule reward needs --reward-model.")
    fixed = "target", "draft_model", "train", "check", "labelled", "labels", "max_tokens"
    study, marker = json.dumps({key: vars(given)[key] for key in fixed}), given.work / "study.json"
    if marker.exists() and marker.read_text() != study:
        parser.error(f"--work holds the results of {marker.read_text()}. Give another folder.")
    given.work.mkdir(parents=True, exist_ok=True)
    write_text(marker, study)
    Study(given).run()


if __name__ == "__main__":
    main()
