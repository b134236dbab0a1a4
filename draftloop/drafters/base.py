"""The interface that every kind of drafter implements."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from draftloop.drafters.tree import Budget, Tree
from draftloop.models.blocks import Block, Shape
from draftloop.models.target import Target
from draftloop.settings import Settings

Metrics = dict[str, float]
_USUAL_PASSES = 3  # of a drafter, per step


@dataclass(frozen=True)
class Verified:
    """What was settled for one request since its drafter last looked."""

    text: list[int]  # from its first token; the target has read all but the last
    taps: Tensor  # [new, taps, hidden] for the new positions, ending at len(text) - 2


@dataclass(frozen=True)
class Lesson:
    """One prompt and answer, with the target's states: what training reads."""

    text: list[int]
    prompt_length: int
    taps: Tensor  # [len(text) - 1, taps, hidden]
    hidden: Tensor  # [answer tokens, hidden]: the head's input that gave each of them


class Drafter(Block):
    """Guesses the target's next tokens. One class both trains and drafts.

    A drafter is built with its target, from which it may borrow weights. `pack` readies it for
    drafting, and ends its training.
    """

    class Config(Settings):
        """Saved with the weights."""

    kind: ClassVar[str]
    trainable: ClassVar[bool] = False
    taps: tuple[int, ...] = ()  # the target's layer boundaries that it reads, ascending
    version: int | None = None  # set if it came from the registry

    def __init__(self, target: Target, config: Any = None) -> None:
        super().__init__()
        self.target = target
        self.context = target.shape.context  # a longer text is decoded with no drafts
        self.config: Any = config or self.Config()

    def new_state(self) -> Any:
        """What the drafter keeps for one request."""
        raise NotImplementedError

    def release(self, state: Any) -> None:
        """The request has ended, or will start again with a new state."""

    def observe(self, states: Sequence[Any], verified: Sequence[Verified]) -> None:
        """Take in accepted tokens. Rejected ones never come here, so nothing is rolled back."""
        raise NotImplementedError

    def propose(self, states: Sequence[Any], budgets: Sequence[Budget]) -> list[Tree]:
        """One tree per request, each within its budget."""
        raise NotImplementedError

    @classmethod
    def taps_for(cls, shape: Shape, config: Any) -> tuple[int, ...]:
        """The taps that lessons for this kind must hold."""
        return ()

    @classmethod
    def untrained(cls, target: Target, config: Any, lessons: Iterable[Lesson]) -> "Drafter":
        """A starting point for training on `lessons`, which may be read more than once."""
        return cls(target, config)

    def continued(self, config: Any, lessons: Iterable[Lesson]) -> "Drafter":
        """A copy to go on training on `lessons`, within the limits of the recipe's `config`."""
        copy = type(self)(self.target, self.config)
        copy.load_tensors(self.tensors())
        return copy

    def step_cost(self) -> float:
        """One step's drafting, in passes of the target, guessed from the weights that it reads."""
        own = sum(weight.numel() for weight in self.parameters())
        return _USUAL_PASSES * own / self.target.shape.weights_read

    def forward(self, lessons: Sequence[Lesson], focus: float = 0.0) -> tuple[Tensor, Metrics]:
        """The loss on a batch. Trainable kinds only.

        `focus` is the share of weight taken from positions that the drafter already gets right.
        At 1 it learns from rejections alone, as in Online Speculative Decoding (Liu et al., 2023).
        """
        raise NotImplementedError

    def tensors(self) -> dict[str, Tensor]:
        """The weights under their checkpoint names."""
        return self.state_dict()

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        self.load_state_dict(tensors)
