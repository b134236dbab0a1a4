"""Put drafters through the same held-out answers."""

from collections.abc import Iterable
from itertools import islice

from draftloop.data.recorder import reread
from draftloop.data.samples import Samples, Texts
from draftloop.data.traces import Trace
from draftloop.drafters.base import Drafter, Narrowed, Sample
from draftloop.drafters.tree import Budget
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.replay import Acceptance, replay
from draftloop.models.target import Target
from draftloop.pipelines.progress import progress

_MOST_ANSWERS = 256  # more would add time, not knowledge
_MOST_CPU_NODES = 7


def scoring_budget(target: Target, config: EngineConfig) -> Budget:
    """Fixed, so that versions compare, and about what one stream gets."""
    nodes = target.kernels.cheap_rows - 1
    if target.device.type == "cpu":  # stored scores stay comparable when a kernel's tile grows
        nodes = min(nodes, _MOST_CPU_NODES)
    return Budget(config.budget or nodes, branches=config.branches)


class Scorer:
    def __init__(
        self, target: Target, config: EngineConfig, held_out: Samples | Texts, taps: tuple[int, ...]
    ) -> None:
        self.target = target
        self.budget = scoring_budget(target, config)
        self._config, self._held_out, self._taps = config, held_out, taps

    def score(self, drafter: Drafter, title: str) -> list[Acceptance]:
        drafter.pack(self.target.kernels)
        answers = []
        with progress(title, min(len(self._held_out), _MOST_ANSWERS)) as update:
            for sample in self._samples(drafter.taps):
                answers.append(replay(drafter, sample, self.budget))
                update(len(answers))
        return answers

    def _samples(self, taps: tuple[int, ...]) -> Iterable[Sample]:
        samples: Iterable[Sample | Trace] = islice(self._held_out, _MOST_ANSWERS)
        if isinstance(self._held_out, Samples) and set(taps) <= set(self._taps):
            return islice(Narrowed(self._held_out, taps, self._taps), _MOST_ANSWERS)
        engine = Engine(self.target, self._config)
        return (reread(engine, sample.text, sample.prompt_length, taps) for sample in samples)
