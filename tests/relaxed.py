"""Every relaxed rule at its two extremes, and a drafter that is often wrong."""

from functools import cache

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from draftloop.drafters.training_free.lookup import Lookup
from draftloop.drafters.tree import Tree
from draftloop.engine.relaxed.learned import Head, LearnedRule
from draftloop.engine.relaxed.settings import Setting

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
