"""What every trained kind shares: a draft vocabulary, the loss, and a tree grown by confidence."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from draftloop.drafters.base import Drafter, Metrics, Origin, Sample
from draftloop.drafters.parts.growth import Growth
from draftloop.drafters.parts.losses import LOSSES, LossName, pooled
from draftloop.drafters.parts.vocabulary import Columns, answer_counts, frequent_tokens
from draftloop.drafters.settings import limited
from draftloop.drafters.tree import ROOT, Budget, Tree
from draftloop.kernels.reference import Kernels
from draftloop.models.target import Target

Shortlisted = tuple[np.ndarray, Tensor]  # for each node of a frontier: tokens, and their shares


@dataclass
class State:
    text: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    pages: list[int] = field(default_factory=list)  # of the drafter's own KV, if it has any
    outputs: Tensor = field(init=False)  # [depths, width]: the root's, and any known in advance


@dataclass
class Search:
    """A request's growing tree, with the output and KV offsets of each expanded node."""

    state: State
    growth: Growth
    outputs: dict[int, Tensor]
    branches: dict[int, list[int]] = field(default_factory=lambda: {ROOT: []})

    def paths(self) -> list[list[int]]:
        """The tokens that lead to each node of the frontier."""
        tree = self.growth.tree
        return [[tree.tokens[n] for n in tree.path(node)] for node in self.growth.frontier]


class Learned(Drafter):
    """A kind gives each node an *output*, from which its children are scored.

    It does so twice: in `observe` and `advance` for drafting, and in `outputs` for training.
    """

    class Config(Drafter.Config):
        vocab_size: int = limited(default=32000, gt=0)  # at most; a checkpoint holds the real size
        vocab_coverage: float = limited(default=0.97, gt=0, le=1)  # of the answers' tokens
        loss: LossName = "kl"
        unroll_decay: float = limited(default=0.8, gt=0)  # of the loss, per step of depth
        teacher_temperature: float = limited(default=0.5, gt=0)  # much traffic is greedy
        min_gain: float = limited(default=0.1, ge=0)  # tokens that another pass must promise
        pace: float = limited(default=1.0, gt=0)  # lower for an import, which has much to lose

    trainable = True
    depth: int | None = None  # of a tree, at most
    d2t: Tensor
    t2d: Tensor

    def __init__(self, target: Target, config: Any = None) -> None:
        super().__init__(target, config)
        self.taps, self.pace = self.taps_for(target.shape, self.config), self.config.pace
        self.vocabulary = np.arange(min(self.config.vocab_size, target.shape.vocab))
        self.register_buffer("d2t", torch.zeros(len(self.vocabulary), dtype=torch.int64))
        self.register_buffer("t2d", torch.arange(target.shape.vocab) < len(self.vocabulary))

    # What a kind supplies

    def advance(self, searches: Sequence[Search]) -> Tensor:
        """The outputs of every frontier's nodes. By default they were known in advance."""
        return torch.stack([s.state.outputs[len(path)] for s in searches for path in s.paths()])

    def outputs(self, samples: Sequence[Sample]) -> list[Tensor]:
        """By depth, the outputs along each true answer, one sample after another.

        Row i of depth d drafts from answer token i, and predicts token i + d + 1.
        """
        raise NotImplementedError

    def score(self, outputs: Tensor, groups: Sequence[tuple[Columns, int]]) -> list[Tensor]:
        """Logits for each group, which has that many of its columns' last rows."""
        raise NotImplementedError

    def heads(self) -> list[nn.Linear]:
        """The layers that have a row for each token of the vocabulary."""
        raise NotImplementedError

    def head_rows(self, tokens: Tensor) -> Tensor:
        """What those rows start as."""
        return self.target.head_weight[tokens]

    def start(self, samples: Iterable[Sample]) -> None:
        """Set the first weights."""

    def side_loss(self, outputs: Tensor, hidden: Tensor, right: Tensor) -> Tensor | float:
        """More loss at one depth, given the target's head input and which guesses were right."""
        return 0.0

    def confident(self, shares: Tensor, outputs: Tensor) -> Tensor:
        """The chances of each row's best candidates, given their shares of the softmax."""
        return shares

    def columns(self, texts: Iterable[np.ndarray]) -> Columns:
        return Columns(self.vocabulary)

    # Drafting

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self.d2t = self.d2t.to(kernels.device)

    def new_state(self, origin: Origin) -> State:
        return State()

    def propose(self, states: Sequence[State], budgets: Sequence[Budget]) -> list[Tree]:
        tuning = self.config.min_gain, self.config.teacher_temperature, self.depth
        searches = [
            Search(state, Growth(budget, *tuning), {ROOT: state.outputs[0]})
            for state, budget in zip(states, budgets, strict=True)
        ]
        growing = [search for search in searches if search.growth.frontier]
        while growing:
            self._add_children(growing)
            if growing := [search for search in growing if search.growth.frontier]:
                outputs = iter(self.advance(growing))
                for search in growing:
                    search.outputs.update(zip(search.growth.frontier, outputs, strict=False))
        return [search.growth.result() for search in searches]

    def _add_children(self, searches: list[Search]) -> None:
        outputs = torch.stack([s.outputs[node] for s in searches for node in s.growth.frontier])
        first = 0
        for search, (tokens, shares) in zip(
            searches, self.likeliest(searches, outputs), strict=True
        ):
            chances = self.confident(shares, outputs[first : (first := first + len(tokens))])
            search.growth.extend(tokens.tolist(), chances.tolist())

    def likeliest(self, searches: list[Search], outputs: Tensor) -> Iterator[Shortlisted]:
        groups = []
        for search in searches:
            texts = (np.append(search.state.text, np.array(p, int)) for p in search.paths())
            groups.append((self.columns(texts), len(search.growth.frontier)))
        scores = self.score(outputs, groups)
        for search, (columns, _), logits in zip(searches, groups, scores, strict=True):
            shares, at = logits.float().softmax(1).topk(min(search.growth.width, len(self.d2t)))
            yield columns.tokens[at.tolist()], shares

    # Training

    @classmethod
    def untrained(cls, target: Target, config: Any, samples: Iterable[Sample]) -> Self:
        counts = answer_counts(samples, target.shape.vocab)
        tokens = frequent_tokens(counts, config.vocab_coverage, config.vocab_size)
        drafter = cls(target, replace(cls.settled(target, config), vocab_size=len(tokens)))
        with torch.no_grad():
            drafter.start(samples)
            drafter._set_vocabulary(tokens)
        return drafter

    @torch.no_grad()
    def continued(self, config: Any, samples: Iterable[Sample]) -> Self:
        """It keeps its vocabulary's rows, and adds to them. The loss is that of `config`."""
        counts = answer_counts(samples, self.target.shape.vocab)
        wanted = frequent_tokens(counts, config.vocab_coverage, config.vocab_size)
        wanted = wanted[~self.t2d.cpu()[wanted] & (counts[wanted] > 0)]
        room = max(0, config.vocab_size - len(self.vocabulary)) if self.extensible else 0
        added = wanted[counts[wanted].argsort(descending=True, stable=True)[:room]]
        tokens = torch.cat([torch.from_numpy(self.vocabulary), added]).sort().values
        copy = type(self)(
            self.target, replace(self.config, vocab_size=len(tokens), loss=config.loss)
        )
        sizes = {name: x.shape for name, x in copy.state_dict().items()}
        kept = {name: x for name, x in self.state_dict().items() if x.shape == sizes[name]}
        copy.load_state_dict(kept, strict=False)
        copy._set_vocabulary(tokens)
        for new, old in zip(copy.heads(), self.heads(), strict=True):
            new.weight[self.t2d.cpu()[tokens]] = old.weight.cpu()
        return copy

    @property
    def extensible(self) -> bool:
        """Whether new rows from `head_rows` would suit the ones that it has."""
        return True

    def _set_vocabulary(self, tokens: Tensor) -> None:
        self.vocabulary = tokens.numpy()
        self.d2t.copy_(tokens - torch.arange(len(tokens)))
        self.t2d.zero_()[tokens] = True
        for head in self.heads():
            head.weight.copy_(self.head_rows(tokens))

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        self.load_state_dict(tensors)
        self.vocabulary = self.d2t.cpu().numpy() + np.arange(len(self.d2t))
        if not np.array_equal(self.vocabulary, self.t2d.cpu().numpy().nonzero()[0]):
            raise ValueError("its d2t and t2d name different tokens")

    def forward(self, samples: Sequence[Sample], focus: float = 0.0) -> tuple[Tensor, Metrics]:
        columns = [self.answer_columns(sample) for sample in samples]
        with torch.no_grad():
            hidden = [sample.hidden[1:].to(self.d2t.device, torch.float32) for sample in samples]
            teachers = [self._teacher(*pair) for pair in zip(hidden, columns, strict=True)]
        losses, metrics, distance = [], {}, LOSSES[self.config.loss]
        for depth, outputs in enumerate(self.outputs(samples)):
            scores = self.score(outputs, list(zip(columns, rows_at(samples, depth), strict=True)))
            pairs = [(q.log_softmax(1), p[depth:]) for q, p in zip(scores, teachers, strict=True)]
            each = torch.cat([distance(q, p) for q, p in pairs])
            right = torch.cat([q.max(1).indices == p.max(1).indices for q, p in pairs])
            each = each + self.side_loss(outputs, torch.cat([x[depth:] for x in hidden]), right)
            shares = 1 - focus * right.float()
            # Over all workers' rows, so that the gradient is the same however a batch is divided.
            sums = torch.stack([shares, right.float(), torch.ones_like(shares)]).sum(1)
            weight, hits, rows = pooled(sums)
            losses.append(each @ shares / weight.clamp(min=1e-3))
            metrics[f"accuracy_{depth + 1}"] = float(hits / rows.clamp(min=1e-3))
        weights = self.config.unroll_decay ** torch.arange(len(losses), device=self.d2t.device)
        return torch.stack(losses) @ weights / weights.sum(), metrics

    def answer_columns(self, sample: Sample) -> Columns:
        """One row for each answer token after the first, which the prefill gives."""
        text = np.array(sample.text)
        return self.columns(text[:end] for end in range(sample.prompt_length + 1, len(text)))

    def _teacher(self, hidden: Tensor, columns: Columns) -> Tensor:
        logits = self.target.logits(hidden, columns.tokens)
        return (columns.restrict(logits) / self.config.teacher_temperature).log_softmax(1)


def rows_at(samples: Sequence[Sample], depth: int) -> list[int]:
    """How many of each answer's tokens can be drafted from, that deep."""
    return [max(0, len(sample.hidden) - 1 - depth) for sample in samples]


def newest_tokens(sample: Sample, depth: int) -> list[int]:
    """For each row at that depth, the last token on its path."""
    return sample.text[sample.prompt_length + depth : -1]
