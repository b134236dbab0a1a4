"""Norm and activation, a row at a time."""

import numba
import numpy as np

from draftloop.kernels.cpu import simd

WIDTH = 16  # the hidden size must be a multiple of this


@numba.njit(nogil=True, cache=True, error_model="numpy")
def rms_norm(x: np.ndarray, gain: np.ndarray, eps: float) -> np.ndarray:
    rows, size = x.shape
    out = np.empty_like(x)
    for row in range(rows):
        squares = simd.splat(0.0, WIDTH)
        for start in range(row * size, (row + 1) * size, WIDTH):
            part = simd.load(x, start, WIDTH)
            squares = simd.multiply_add(part, part, squares)
        scale = np.float32(1 / np.sqrt(simd.dot(squares, simd.splat(1.0, WIDTH)) / size + eps))
        for i in range(size):
            out[row, i] = x[row, i] * scale * gain[i]
    return out


@numba.njit(nogil=True, cache=True, error_model="numpy")
def swiglu(gate_up: np.ndarray) -> np.ndarray:
    size = gate_up.shape[1] // 2
    out = np.empty((len(gate_up), size), np.float32)
    for row in range(len(out)):
        gate, up, result = gate_up[row, :size], gate_up[row, size:], out[row]
        for i in range(size):
            result[i] = gate[i] / (np.float32(1) + simd.exp(-gate[i])) * up[i]
    return out
