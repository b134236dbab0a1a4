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

    @classmethod
    def of(cls, layers: Sequence[Layer], context: int) -> "Layout":
        """A window that no text outgrows counts as none."""
        states = [x.mixer.sizes.state_size for x in layers if isinstance(x, RecurrentLayer)]
        windows = [x.window for x in layers if not isinstance(x, RecurrentLayer) and x.window]
        if max(windows, default=0) >= context:
            windows = []
        full = len(layers) - len(windows) - len(states)
        return cls(full, len(windows), max(windows, default=0), len(states), max(states, default=0))

    @property
    def state_bytes(self) -> int:
        """Of one sequence."""
        return 4 * self.recurrent * self.state_size
