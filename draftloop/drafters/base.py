"""The interface that every kind of drafter implements."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.settings import Settings
from draftloop.drafters.tree import Budget, Tree
from draftloop.models.layers.block import Block
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target

Metrics = Mapping[str, float]
Loss = tuple[Tensor, dict[str, Tensor]]  # with its metrics, which are still on the device

MOST_ROUTES = 64  # kept at once, besides the known ones: a client can make up route names


@dataclass(frozen=True)
class Origin:
    """Where a request came from. What a drafter remembers of one route never reaches another."""

    route: str = "default"
    store: bool = True  # it may be remembered
    user: str | None = None  # a hash
    created: float = 0.0
    safety_identifier: str | None = None  # a hash, as `user` is
    cache_scope: str = ""  # a hash of the API key and `cache_salt`: who may share a prefix cache
    salted: bool = False  # it has a `cache_salt`, so drafters must not remember it for others
    known_route: bool = False  # the operator named it, or it has a champion: none can crowd it out


class Checked(NamedTuple):
    """A verified tree, and the target's likeliest tokens after its root and each node."""

    root: int  # its position in the text
    tree: Tree
    tokens: list[list[int]]  # the root's first
    shares: list[list[float]]  # of those tokens' total


class TargetKV(NamedTuple):
    """One request's keys and values in the target's own cache. They are only to be read.

    During `propose`, `pages` also has `1 + budget.nodes` free slots from offset `length` on. A
    drafter may write to those: the next pass overwrites each one before any row sees it.
    """

    cache: Tensor  # as `new_cache` makes it
    pages: Sequence[int]  # the request's own list, which grows
    length: int  # the newest token's position, counting images


@dataclass(frozen=True)
class Verified:
    """The tokens that one request has accepted since its drafter last observed it."""

    text: list[int]  # from its first token; the target has run over all but the last
    taps: Tensor  # [new, taps, hidden] for the new positions, ending at len(text) - 2
    checked: Checked | None = None  # of the last pass, if the kind has `top_tokens`
    kv: TargetKV | None = None  # a kind that `reads_kv` always gets it
    # [rows, hidden]: the last layer's output for the prompt tokens below the last accepted node.
    prompted: Tensor | None = None


class Nodes(NamedTuple):
    """The nodes of one verified tree, parents first, from which `Branches` are made."""

    root: int  # its index in the answer
    paths: list[list[int]]  # the tokens from below the root to each node, perhaps padded with -1
    states: Tensor  # [nodes, hidden] after the target's last layer


class Branches(NamedTuple):
    """The draft tokens that the target verified along an answer and rejected, parents first."""

    tokens: Tensor  # [nodes]
    parents: Tensor  # [nodes]: a node, or -1 if it follows its fork
    forks: Tensor  # [nodes]: the index in the answer of the last accepted token on its path
    hidden: Tensor  # [nodes, hidden]: the head's input after each


@dataclass(frozen=True)
class Sample:
    """A training sample: one prompt and answer, with the target's hidden states."""

    text: list[int]
    prompt_length: int
    taps: Tensor  # [len(text) - 1, taps, hidden]
    hidden: Tensor  # [answer tokens, hidden]: the head's input that gave each of them
    branches: Branches | None = None  # only a cache has them: a trace cannot bring them back

    def as_arrays(self) -> tuple[list[int], int, np.ndarray, np.ndarray]:
        """Its fields, with the tensors as int16 arrays of their bits: NumPy has no bfloat16."""
        taps, hidden = (x.contiguous().view(torch.int16).numpy() for x in (self.taps, self.hidden))
        return self.text, self.prompt_length, taps, hidden

    @classmethod
    def from_arrays(cls, text: list[int], prompt_length: int, *bits: np.ndarray) -> "Sample":
        taps, hidden = (torch.tensor(x).view(torch.bfloat16) for x in bits)
        return cls(text, prompt_length, taps, hidden)


def answers_in(samples: Any) -> Iterable[list[int]]:
    """Each sample's answer tokens, from `samples.answers()` if that can skip the hidden states."""
    if hasattr(samples, "answers"):
        return samples.answers()
    return (sample.text[sample.prompt_length :] for sample in samples)


@dataclass(frozen=True)
class Narrowed:
    """A view of samples that has only the `wanted` taps, out of the `held` ones."""

    samples: Any
    wanted: tuple[int, ...]
    held: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Sample]:
        return map(self._narrowed, self.samples)

    def answers(self) -> Iterable[list[int]]:
        return answers_in(self.samples)

    def __getitem__(self, index: int) -> Sample:
        return self._narrowed(self.samples[index])

    def _narrowed(self, sample: Sample) -> Sample:
        if self.wanted == self.held:
            return sample
        return replace(sample, taps=sample.taps[:, [self.held.index(tap) for tap in self.wanted]])


class Export(NamedTuple):
    """How a kind is exported to other engines, and imported from them."""

    layout: str  # the module that has its `write`, `read` and `recognises`
    formats: tuple[str, ...]  # what `export --format` accepts for it


class Drafter(Block):
    """Proposes draft tokens for the target to verify. One class both trains and drafts.

    A drafter is built with its target, from which it may borrow weights. `pack` readies it for
    drafting, and ends its training.
    """

    class Config(Settings):
        """The kind's options, which are saved with the weights."""

    kind: ClassVar[str]
    trainable: ClassVar[bool] = False
    export: ClassVar[Export | None] = None
    taps: tuple[int, ...] = ()  # the target's layer boundaries whose hidden states it takes
    top_tokens = 0  # how many of the target's likeliest tokens it wants at each verified node
    reads_kv = False  # it attends to `Verified.kv`
    pace = 1.0  # its learning rate, as a share of the recipe's
    version: int | None = None  # set if it came from the registry
    digest: str | None = None  # of its options and weights, if it came from a checkpoint

    def __init__(self, target: Target, config: Any = None) -> None:
        super().__init__()
        self.target = target
        self.context = target.shape.context  # a longer text is decoded with no drafts
        self.config: Any = config or self.Config()

    @property
    def lookback(self) -> int:
        """How many of a text's newest hidden states it needs. 0 is all; else it may get no more."""
        return 0

    @property
    def prompt_embeddings(self) -> Tensor | None:
        """[prompt tokens, hidden], if its trees have any: the target's inputs for those nodes."""
        return None

    @property
    def remembers(self) -> bool:
        """Whether its drafts depend on earlier requests."""
        return type(self).forget is not Drafter.forget

    def new_state(self, origin: Origin) -> Any:
        """What the drafter keeps for one request."""
        raise NotImplementedError

    def release(self, state: Any) -> None:
        """Free the state of a request that has ended, or will start again with a new one."""

    def remember(self, origin: Origin, answer: list[int], state: Any) -> None:
        """Learn from a finished request that may be stored. One never drafted has no `state`."""

    def forget(self, selected: Callable[[Origin], bool]) -> None:
        """Drop what it remembers of those requests."""

    def observe(self, states: Sequence[Any], verified: Sequence[Verified]) -> None:
        """Take in accepted tokens. The text never holds others, so nothing is rolled back."""
        raise NotImplementedError

    def propose(self, states: Sequence[Any], budgets: Sequence[Budget]) -> list[Tree]:
        """One tree per request, each within its budget. A kind overrides this or `propose_one`."""
        return [self.propose_one(*each) for each in zip(states, budgets, strict=True)]

    def propose_one(self, state: Any, budget: Budget) -> Tree:
        raise NotImplementedError

    def draft_ahead(self, states: Sequence[Any]) -> Iterator[None]:
        """Work toward the next trees while the target verifies. It may be stopped at any yield."""
        return iter(())

    @classmethod
    def taps_for(cls, shape: Shape, config: Any) -> tuple[int, ...]:
        """The taps that samples for this kind must hold."""
        return ()

    @classmethod
    def settled(cls, target: Target, config: Any) -> Any:
        """The options with nothing left open. Refuses a target that the kind cannot draft for."""
        cls.taps_for(target.shape, config)
        return config

    @classmethod
    def untrained(cls, target: Target, config: Any, samples: Iterable[Sample]) -> "Drafter":
        """A starting point for training on `samples`, which may be read more than once."""
        return cls(target, config)

    def continued(self, config: Any, samples: Iterable[Sample]) -> "Drafter":
        """A copy to go on training on `samples`, within the limits of the recipe's `config`."""
        copy = type(self)(self.target, self.config)
        copy.load_tensors(self.tensors())
        return copy

    @classmethod
    def shipped(cls, target: Target) -> "Drafter | None":
        """The drafter that comes with the target's own weights, if this kind is such a one."""
        return None

    def as_published(self) -> "Drafter | None":
        """The drafter as it was before distilling, if it began as a published model."""
        return None

    def prepare(self, samples: Sequence[Sample]) -> Any:
        """The batch for `forward`, as nested tuples of tensors on the host. Trainable kinds only.

        Data workers call this while earlier steps run, so it must not read the weights.
        """
        raise NotImplementedError

    def forward(self, batch: Any, focus: float = 0.0) -> Loss:
        """The loss on a prepared batch that is on the drafter's device. It makes no host read.

        `focus` is the share of weight taken from positions that the drafter already gets right.
        At 1 it learns from rejections alone, as in Online Speculative Decoding (Liu et al., 2023).
        """
        raise NotImplementedError

    def tensors(self) -> dict[str, Tensor]:
        """The weights under their checkpoint names."""
        return self.state_dict()

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        self.load_state_dict(tensors)
