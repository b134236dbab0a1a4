"""A linear judge of the hidden state after a draft, as in Judge Decoding (Bachmann et al., 2025).

Theirs learns from answers that people marked. Ours learns from model-labelled mismatches: the
draft is put in, the target goes on, and the label says whether the final answer changed.
"""

from draftloop.engine.relaxed.base import RelaxedRule, drafts_of
from draftloop.engine.relaxed.learned import Example, LearnedOptions, LearnedRule, states_of
from draftloop.engine.walk import Walk


class Judge(LearnedRule):
    class Config(LearnedOptions, RelaxedRule.Config):
        pass

    name = "judge"

    def approves(self, walk: Walk) -> list[bool]:
        return self.harmless(states_of(walk)).tolist()

    def example(self, walk: Walk) -> Example:
        node = len(walk.path)
        return Example(drafts_of(walk)[: node + 1], states_of(walk)[node])
