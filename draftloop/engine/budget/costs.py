"""What a piece of work of a given size costs on this device, learned from timing real steps."""

from collections import deque
from dataclasses import dataclass

import numpy as np

# The curve may bend at these: they are where kernels' tiles and padded graphs end.
_SIZES = np.array([1, 2, 4, 6, *(k << n for n in range(1, 7) for k in (4, 5, 6)), 512, 1024, 16384])
_LOG_SIZES = np.log(_SIZES)
_GAPS = np.diff(_LOG_SIZES)

# Standard deviations, of the logarithm of a time.
_NOISE = 0.1  # of one timing
_DRIFT = 0.02  # of the machine's pace, per timing
_DOUBT = 0.08  # of each rise, before any timing
_MEMORY = 0.9995  # per timing: what was learned of the rises fades, so that it is tested again
_DARING = 0.5  # how far a sample strays, in standard deviations


@dataclass(frozen=True)
class Curve:
    log_seconds: np.ndarray  # at each of `_SIZES`

    def __call__(self, size: np.ndarray | float) -> np.ndarray:
        return np.exp(np.interp(np.log(size), _LOG_SIZES, self.log_seconds))


class Costs:
    """A Kalman filter on log(seconds): a level, and the rise from each size to the next.

    The level may move quickly and the rises only slowly. So when the whole machine slows down,
    the size that happens to be in use is not blamed for it.
    """

    def __init__(self, cheap_size: float) -> None:
        """The prior is flat up to `cheap_size`, and proportional to the size beyond it."""
        self.timings = 0
        self._pending: deque[tuple[float, float]] = deque(maxlen=32)
        self._prior = np.diff(np.log(np.hypot(cheap_size, _SIZES)))
        steps = np.arange(len(self._prior))
        self._doubt = _DOUBT**2 * np.exp(-abs(steps[:, None] - steps) / 2)
        self._mean = np.r_[0.0, self._prior]
        self._covariance = np.pad(self._doubt, (1, 0))
        self._covariance[0, 0] = 1e4

    def record(self, size: float, seconds: float) -> None:
        self._pending.append((size, seconds))
        self.timings += 1

    def _update(self, size: float, seconds: float) -> None:
        mean, covariance = self._mean, self._covariance
        mean[1:] = self._prior + _MEMORY * (mean[1:] - self._prior)
        covariance[1:] *= _MEMORY
        covariance[:, 1:] *= _MEMORY
        covariance[1:, 1:] += (1 - _MEMORY**2) * self._doubt
        covariance[0, 0] += _DRIFT**2

        terms = np.append(1.0, ((np.log(size) - _LOG_SIZES[:-1]) / _GAPS).clip(0, 1))
        shared = covariance @ terms
        variance = terms @ shared + _NOISE**2
        surprise, limit = np.log(max(seconds, 1e-9)) - terms @ mean, 2 * np.sqrt(variance)
        # A step can be held up by anything, but never hurried: a far quicker one resets the level.
        if surprise < -3 * limit:
            mean[0] += surprise
            surprise = 0.0
        mean += shared * np.clip(surprise, -limit, limit) / variance
        covariance -= np.outer(shared, shared) / variance

    def sample(self, noise: np.random.Generator) -> Curve:
        """A curve that fits the timings. Acting on it tries the sizes that are still in doubt."""
        while self._pending:
            self._update(*self._pending.popleft())
        spread = np.linalg.cholesky(self._covariance)
        state = self._mean + _DARING * spread @ noise.standard_normal(len(spread))
        return Curve(np.maximum.accumulate(state.cumsum()))
