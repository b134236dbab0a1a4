"""Score a drafter on texts that the target has already written, and so without verifying."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from draftloop.drafters.base import Drafter, Origin, Sample, TargetKV, Verified
from draftloop.drafters.tree import ROOT, Budget, Tree
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.cache.pages import new_cache, pages_for

_MOST_ROWS = 256  # of one pass


@dataclass(frozen=True)
class Acceptance:
    """How many draft tokens were accepted in each step of one answer."""

    tokens: int  # emitted after the first
    accepted: list[int]  # drafts kept, per step


def tokens_per_step(answers: Sequence[Acceptance]) -> float:
    steps = sum(len(answer.accepted) for answer in answers)
    return sum(answer.tokens for answer in answers) / steps if steps else 1.0


def acceptance_by_position(answers: Sequence[Acceptance]) -> list[float]:
    """The share of steps that kept a first draft, a second, and so on."""
    runs = [run for answer in answers for run in answer.accepted]
    return [sum(run > at for run in runs) / len(runs) for at in range(max(runs, default=0))]


class Passes:
    """The target's passes over one text, for a drafter that needs more than a sample holds."""

    def __init__(self, drafter: Drafter, positions: int) -> None:
        self._target, self._embeddings = drafter.target, drafter.prompt_embeddings
        shape, pages = drafter.target.shape, pages_for(positions)
        cache = new_cache(shape, shape.layers, pages, drafter.target.kernels)
        self._kv = TargetKV(cache, range(pages), 0)

    @staticmethod
    def needed(drafter: Drafter) -> bool:
        return drafter.reads_kv or drafter.prompt_embeddings is not None

    def complete(self, news: Verified, prompt_tokens: int) -> Verified:
        """Run the accepted tokens, and that many prompt tokens after them. Add what they give."""
        target, first, end = self._target, self._kv.length, len(news.text) - 1
        x = target.embedding[news.text[first:end]].to(self._kv.cache.dtype)
        if self._embeddings is not None:
            x = torch.cat([x, self._embeddings[:prompt_tokens]])
        *earlier, last = x.tensor_split(list(range(_MOST_ROWS, end - first, _MOST_ROWS)))
        for part in earlier:
            self._run(part, first, 0)
            first += len(part)
        prompted = self._run(last, first, prompt_tokens)
        self._kv = self._kv._replace(length=end)
        return replace(news, kv=self._kv, prompted=prompted)

    def _run(self, x: Tensor, first: int, prompt_tokens: int) -> Tensor:
        rows = Rows.of([Segment(self._kv.pages, range(first, first + len(x)))], x.device)
        own = torch.arange(len(x) - prompt_tokens, len(x), device=x.device)
        rows = replace(rows, embedded=(own, x[own]))  # so they are not scaled as tokens are
        return self._target.decoder(x, self._kv.cache, rows)[-1][own]


def replay(drafter: Drafter, sample: Sample, budget: Budget, route: str = "default") -> Acceptance:
    """Count the steps that the engine would take, with the sample's tokens as the target's.

    A kind with `top_tokens` does worse here than in the engine, since no node is verified.
    The target runs only for a kind with prompt tokens, or one that reads its KV.
    """
    accepted = [run for _, _, run in replayed(drafter, sample, budget, route)]
    return Acceptance(len(sample.text) - sample.prompt_length - 1, accepted)


@torch.no_grad()
def replayed(
    drafter: Drafter, sample: Sample, budget: Budget, route: str = "default"
) -> Iterator[tuple[int, Tree, int]]:
    """For each step: the text's length, the tree drafted after it, and how much of that is kept."""
    target, text = drafter.target, sample.text
    target.kernels.claim_threads()
    taps = sample.taps.to(target.device)
    state = drafter.new_state(Origin(route, store=False))
    passes = Passes(drafter, len(text) + budget.nodes) if Passes.needed(drafter) else None
    observed, length, prompts = 0, sample.prompt_length + 1, 0
    while length < len(text):
        news = Verified(text[:length], taps[observed : length - 1])
        drafter.observe([state], [passes.complete(news, prompts) if passes else news])
        nodes = max(0, min(budget.nodes, drafter.context - length))
        [tree] = drafter.propose([state], [budget._replace(nodes=nodes)])
        yield length, tree, (run := len(path := tree.follow(text[length:])))
        prompts = len(tree.prompts(path[-1] if path else ROOT)) if passes else 0
        observed, length = length - 1, length + run + 1
    drafter.release(state)
