"""Turn the engine's work into lessons, at no extra target pass."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftloop.drafters.base import Drafter, Lesson, Verified
from draftloop.drafters.tree import Tree
from draftloop.engine.engine import Engine
from draftloop.engine.request import Request, Sampling
from draftloop.models.target import Target


@dataclass
class State:
    taps: list[Tensor] = field(default_factory=list)


class Recorder(Drafter):
    """A drafter that keeps what it is shown and proposes nothing. One serves one request."""

    kind = "recorder"

    def __init__(self, target: Target, taps: Sequence[int]) -> None:
        super().__init__(target)
        self.taps = (*taps, target.shape.layers)

    def new_state(self) -> State:
        self._state = State()
        return self._state

    def observe(self, states: Sequence[State], verified: Sequence[Verified]) -> None:
        for state, news in zip(states, verified, strict=True):
            state.taps.append(news.taps)

    def propose(self, states: Sequence[State], budgets: Sequence[int]) -> list[Tree]:
        return [Tree() for _ in states]

    def lesson(self, text: list[int], prompt_length: int) -> Lesson:
        states = torch.cat(self._state.taps)
        hidden = self.target.decoder.norm(states[prompt_length - 1 :, -1])
        taps = states[:, :-1].to("cpu", torch.bfloat16).contiguous()
        return Lesson(text, prompt_length, taps, hidden.to("cpu", torch.bfloat16))


def answer(
    engine: Engine, prompts: Iterable[list[int]], sampling: Sampling, taps: Sequence[int]
) -> Iterator[tuple[int, Lesson]]:
    """Have the target answer. Yields each prompt's index and lesson, as they finish."""
    recorders: dict[Request, tuple[int, Recorder]] = {}

    def requests() -> Iterator[Request]:
        for index, prompt in enumerate(prompts):
            recorder = Recorder(engine.target, taps)
            request = engine.request(prompt, sampling, recorder)
            recorders[request] = index, recorder
            yield request

    for request in engine.run(requests()):
        index, recorder = recorders.pop(request)
        yield index, recorder.lesson(request.text, request.prompt_length)


def reread(engine: Engine, text: list[int], prompt_length: int, taps: Sequence[int]) -> Lesson:
    """The lesson of a text that is already written."""
    recorder = Recorder(engine.target, taps)
    list(engine.run([engine.request(text[:-1], Sampling(max_tokens=1), recorder)]))
    return recorder.lesson(text, prompt_length)
