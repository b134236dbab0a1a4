"""How fast these cores can read memory, with no arithmetic to speak of."""

import time

import numba
import numpy as np

from draftloop.kernels.cpu import simd

_LINE = 16  # floats
_AHEAD = 512


@numba.njit(parallel=True)
def _read(memory: np.ndarray) -> float:
    """memory: [threads, streams, floats]. A core fetches faster from several places at once."""
    result = 0.0
    for thread in numba.prange(len(memory)):
        own, total = memory[thread], simd.splat(0.0, _LINE)
        for at in range(0, own.shape[1], _LINE):
            for stream in range(len(own)):
                start = stream * own.shape[1] + at
                simd.prefetch(own, start + _AHEAD, _LINE)
                total = simd.add(total, simd.load(own, start, _LINE))
        result += simd.total(total)
    return result


class Bandwidth:
    def __init__(self, size: int, threads: int) -> None:
        """`size` is that of the weights, so that any cache helps both alike."""
        grain = threads * 8 * _LINE
        spare = np.ones(size // 4 // grain * grain + _LINE, np.float32)
        memory = spare[-spare.ctypes.data // 4 % _LINE :][: len(spare) - _LINE]
        self._ways = [memory.reshape(threads, streams, -1) for streams in (1, 2, 4, 8)]
        _read(self._ways[0])

    def __call__(self) -> float:
        """In bytes a second, by the best way of reading."""
        return max(map(self._rate, self._ways))

    @staticmethod
    def _rate(memory: np.ndarray, passes: int = 5) -> float:
        start = time.perf_counter()
        for _ in range(passes):
            _read(memory)
        return passes * memory.nbytes / (time.perf_counter() - start)
