"""Which kind of cache each of a model's layers has."""

from collections.abc import Sequence
from typing import NamedTuple

from draftloop.models.decoder import Layer
from draftloop.models.layers.recurrent import RecurrentLayer


class Layout(NamedTuple):
    """How many layers keep each kind."""

    full: int  # the KV of the whole text
    windowed: int = 0  # the KV of its last `window` positions
    window: int = 0
    recurrent: int = 0  # a state of `state_size` floats
    state_size: int = 0
    channels: int = 0  # of a recurrent layer's inputs

    @classmethod
    def of(cls, layers: Sequence[Layer], context: int) -> "Layout":
        """A window counts as none if no text outgrows it, or beside recurrent layers."""
        if states := [x.mixer.sizes for x in layers if isinstance(x, RecurrentLayer)]:
            sizes = states[0].state_size, states[0].channels
            return cls(len(layers) - len(states), 0, 0, len(states), *sizes)
        windows = [x.window for x in layers if not isinstance(x, RecurrentLayer) and x.window]
        if max(windows, default=0) >= context:
            windows = []
        return cls(len(layers) - len(windows), len(windows), max(windows, default=0))

    @property
    def state_bytes(self) -> int:
        """Of one sequence."""
        return 4 * self.recurrent * self.state_size
