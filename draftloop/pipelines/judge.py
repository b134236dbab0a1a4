"""Distill the head of the judge or the router from the target, and register it.

The target answers each prompt exactly, and the drafts that it rejects are noted. Some are then put
in, and the target goes on from there. The label is whether its final answer changed.
"""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from draftloop.cluster.remote import delegate
from draftloop.config import Config
from draftloop.drafters.base import Drafter
from draftloop.engine.engine import Engine
from draftloop.engine.relaxed.base import check_drafter
from draftloop.engine.relaxed.learned import LearnedRule
from draftloop.engine.relaxed.settings import Setting
from draftloop.engine.request import Request
from draftloop.engine.walk import Walk
from draftloop.errors import UserError
from draftloop.pipelines.answer_checks import Check
from draftloop.pipelines.progress import progress
from draftloop.pipelines.questions import Question, answers_to, read_questions
from draftloop.registry.checkpoint import target_facts
from draftloop.registry.heads import HeadVersions, save_head
from draftloop.registry.resolve import open_target, resolve_drafter
from draftloop.registry.runs import open_run
from draftloop.storage.home import make_home
from draftloop.storage.scratch import scratch_folder
from draftloop.train.head import Label, fit_head

_AT_ONCE = 32  # prompts: few enough that their answers are still cached for the continuations


@dataclass(frozen=True)
class Judged:
    target: str
    route: str
    rule: str
    version: int
    labels: int
    harmful: float  # the share of them
    auc: float | None  # on held-out prompts, if those have labels of both kinds


def distill_head(config: Config, rule: str) -> Judged:
    if not Setting.parse(rule).floats:
        raise UserError(f"--rule {rule}: give judge or router, with no version.")
    Check(config.quality.check)  # so that a bad one is refused here, and at once
    return delegate(
        config, "evaluate", _distill, rule, read_questions(config, open_target(config)[0])
    )


def _distill(config: Config, rule: str, questions: list[Question]) -> Judged:
    (target, route), setting = open_target(config), Setting.parse(rule)
    drafter = check_drafter(resolve_drafter(config.drafter, target, route))
    _ = route.store.client  # so that one that is down is found before the labelling
    labeller = Labeller(
        Engine(target, config.engine), drafter, setting, Check(config.quality.check)
    )
    labels: list[Label] = []
    with progress("Labelling", len(questions)) as update:
        for at in range(0, len(questions), _AT_ONCE):
            labels += labeller.labels(questions[at : at + _AT_ONCE], config.quality.labels)
            update(min(at + _AT_ONCE, len(questions)))
    head, auc = fit_head(labels)
    harmful = sum(label.harmful for label in labels) / len(labels)
    figures = {"labels": len(labels), "harmful": harmful} | ({} if auc is None else {"auc": auc})
    parameters = {f"quality.{key}": value for key, value in asdict(config.quality).items()}
    parameters |= {"rule": str(setting), "drafter": config.drafter}
    heads = HeadVersions(route, name := setting.kind.name)
    with scratch_folder(make_home(config.home)) as scratch:
        save_head(head, target.source, scratch / "head")
        with open_run(heads, f"distill-{name}", parameters, scratch / "run_id") as run:
            run.log(figures)
            version = heads.register(
                scratch / "head", run.id, figures | target_facts(target.source)
            )
    return Judged(route.target, route.route, name, version, len(labels), harmful, auc)


class Labeller:
    def __init__(self, engine: Engine, drafter: Drafter, setting: Setting, check: Check) -> None:
        self._engine, self._drafter, self._check = engine, drafter, check
        self._noted: dict[Request, list[tuple[list[int], Tensor]]] = defaultdict(list)
        kind: Any = setting.kind
        note = self._note

        class Noting(kind):
            """The rule's own chains and features, with every mismatch rejected."""

            def approves(self, walk: Walk) -> list[bool]:
                note(self, walk)
                return [False] * len(walk.tree)

        # One head serves each of the rule's settings, so it has to see every kind of mismatch.
        self._rule = Noting(engine.target, replace(setting.config, protect_math=False))

    def _note(self, rule: LearnedRule, walk: Walk) -> None:
        if example := rule.example(walk):
            request = walk.request
            drafts = [token for token in example.drafts if token not in request.end_tokens]
            if len(text := request.text[: walk.root + 1] + drafts) < request.max_length:
                self._noted[request].append((text, example.features.to("cpu", copy=True)))

    def labels(self, questions: list[Question], most: int) -> Iterator[Label]:
        """At most that many labels for each question."""
        engine, check, changed = self._engine, self._check, {}
        for question, own in answers_to(questions, engine, self._drafter, self._rule):
            noted, text = self._noted.pop(own, []), own.answer_text()
            reference = text if check.compares else question.reference
            cut_off = check.compares and own.finish_reason == "length"
            if cut_off or not check.can_use(reference):  # it has no final answer that could change
                continue
            score = check(question.prompt, text, reference)
            for start, features in random.Random(question.key).sample(noted, min(most, len(noted))):
                sampling = replace(question.sampling, max_tokens=own.max_length - len(start))
                request = engine.request(start, sampling, self._drafter)
                changed[request] = question, reference, score, features
        list(engine.run(changed))
        for request, (question, reference, score, features) in changed.items():
            text = engine.target.source.decode(request.text[len(question.tokens) :])
            yield Label(question.key, features, check(question.prompt, text, reference) < score)
