"""Every relaxed rule at its two extremes, drafters that are often wrong, and checks of answers."""

import json
from functools import cache

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from draftloop.data.prompts import Prompt
from draftloop.drafters.trained.lm import LanguageModel
from draftloop.drafters.training_free.lookup import Lookup
from draftloop.drafters.tree import Tree
from draftloop.engine.options import Sampling
from draftloop.engine.relaxed.learned import Head, LearnedRule
from draftloop.engine.relaxed.settings import Setting
from draftloop.pipelines.questions import Question
from draftloop.registry.checkpoint import save_drafter
from tests import tiny

# The strictest options of each rule, and the most lenient.
EXTREMES = {
    "bild": ("rollback=0", "rollback=99"),
    "entropy": ("threshold=0", "threshold=9"),
    "reflective": ("weight=0", "weight=1"),
    "judge": ("threshold=0", "threshold=1"),
    "specreason": ("score=9,drafts=6", "score=0,drafts=6"),
    "reward": ("threshold=1,drafts=6", "threshold=0,drafts=6"),
    "router": ("threshold=0,drafts=6", "threshold=1,drafts=6"),
}


class Reciting(Lookup):
    """Drafts the same few tokens in a circle, whatever the text."""

    kind = "reciting"

    def __init__(self, target, tokens):
        super().__init__(target)
        self._tokens = list(tokens)

    def propose_one(self, state, budget):
        tree = Tree()
        for node in range(budget.nodes):
            tree.add(
                node - 1, self._tokens[(len(state.text) + node) % len(self._tokens)], 0.9**node
            )
        return tree


def cut_from(target, layers=3):
    """A drafter of the target's first layers and its last, which agrees with it now and then."""
    options = LanguageModel.settled(target, LanguageModel.Config(layers=layers, copy=False))
    return LanguageModel._over(target, options, torch.arange(target.shape.vocab), [])


def saved_cut(target, folder, layers=3):
    save_drafter(cut_from(target, layers), folder)
    return folder


def write_questions(path, target, count, seed=0):
    """Distinct prompts, each with the target's own first 8 tokens as its reference answer."""
    texts = [f"{text} {at}" for at, text in enumerate(tiny.sentences(count, seed))]
    answers = tiny.run(target, [tiny.encode(target, x) for x in texts], Sampling(max_tokens=8))
    records = (
        {"prompt": x, "answer": r.answer_text()} for x, r in zip(texts, answers, strict=True)
    )
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def questions_of(target, texts, length):
    return [
        Question(Prompt(messages=[text], origin=""), tiny.encode(target, text), tiny.greedy(length))
        for text in texts
    ]


def anything(messages, answer, reference):
    """A check that every rule passes."""
    return 1


def is_even(messages, answer, reference):
    """A check whose score any change may flip."""
    return sum(map(ord, answer)) % 2 == 0


def no_seven(messages, answer, reference):
    return "7" not in answer


@cache
def reward_model(target_folder):
    folder = target_folder.with_name(f"{target_folder.name}-reward")
    config = AutoConfig.from_pretrained(target_folder, num_labels=1, num_hidden_layers=1)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(target_folder).save_pretrained(folder)
    return folder


def rule_of(target, text, head=None):
    kind, config = Setting.parse(text)
    if issubclass(kind, LearnedRule):
        return kind(target, config, head or Head(torch.full([target.shape.hidden], 0.05), 0.0))
    return kind(target, config)
