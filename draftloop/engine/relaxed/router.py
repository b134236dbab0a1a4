"""A router predicts the target's advantage on a drafted step: Arbitrage (Maheswaran et al., 2025).

Theirs is a tuned reward model. Ours is a linear head on the mean of the target's hidden states over
the step. Its labels are model-labelled: whether the step changed the target's final answer.
"""

from draftloop.engine.relaxed.base import drafts_of
from draftloop.engine.relaxed.learned import Example, LearnedOptions, LearnedRule, states_of
from draftloop.engine.relaxed.steps import StepRule
from draftloop.engine.walk import Walk


class Router(LearnedRule, StepRule):
    class Config(LearnedOptions, StepRule.Config):
        pass

    name = "router"

    def keeps(self, walk: Walk) -> bool:
        return bool(self.harmless(states_of(walk).mean(0)))

    def example(self, walk: Walk) -> Example | None:
        opens = self.opens_step(walk.request, walk.root)
        return Example(drafts_of(walk), states_of(walk).mean(0)) if opens else None
