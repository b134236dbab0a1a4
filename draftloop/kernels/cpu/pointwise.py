"""Norm and activation, a row at a time."""

import numpy as np

from draftloop.kernels.cpu import simd
from draftloop.kernels.cpu.compiling import compiled, inner


@inner(fastmath={"reassoc", "contract"})
def _sum_of_squares(x: np.ndarray) -> np.float32:
    """Sum the squares, in an order that depends on the length alone."""
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i] * x[i]
    return total


@inner()
def norm_scale(x: np.ndarray, eps: float) -> np.float32:
    return np.float32(1 / np.sqrt(_sum_of_squares(x) / len(x) + eps))


@inner()
def scale_row(x: np.ndarray, scale: np.float32, gain: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = x[i] * scale * gain[i]


@inner()
def swiglu_row(gate: np.ndarray, up: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = gate[i] / (np.float32(1) + simd.exp(-gate[i])) * up[i]


@inner()
def geglu_row(gate: np.ndarray, up: np.ndarray, out: np.ndarray) -> None:
    """GELU's tanh approximation, as x sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3))."""
    for i in range(len(out)):
        x = gate[i]
        slope = np.float32(1.5957691216057308) + np.float32(0.07135481627260025) * x * x
        out[i] = x / (np.float32(1) + simd.exp(-x * slope)) * up[i]


@inner()
def clamped_row(gate_up: np.ndarray, limit: np.float32, slope: np.float32, out: np.ndarray) -> None:
    for i in range(len(out)):
        gate, up = min(gate_up[2 * i], limit), max(-limit, min(gate_up[2 * i + 1], limit))
        out[i] = gate / (np.float32(1) + simd.exp(-slope * gate)) * (up + np.float32(1))


@compiled()
def rms_norm(x: np.ndarray, gain: np.ndarray, eps: float) -> np.ndarray:
    out = np.empty_like(x)
    for row in range(len(x)):
        scale_row(x[row], norm_scale(x[row], eps), gain, out[row])
    return out


@compiled()
def swiglu(gate_up: np.ndarray) -> np.ndarray:
    size = gate_up.shape[1] // 2
    out = np.empty((len(gate_up), size), np.float32)
    for row in range(len(out)):
        swiglu_row(gate_up[row, :size], gate_up[row, size:], out[row])
    return out


@compiled()
def geglu(gate_up: np.ndarray) -> np.ndarray:
    size = gate_up.shape[1] // 2
    out = np.empty((len(gate_up), size), np.float32)
    for row in range(len(out)):
        geglu_row(gate_up[row, :size], gate_up[row, size:], out[row])
    return out


@compiled()
def sigmoid(x: np.ndarray) -> np.ndarray:
    out = np.empty_like(x)
    for row in range(len(x)):
        for i in range(x.shape[1]):
            out[row, i] = np.float32(1) / (np.float32(1) + simd.exp(-x[row, i]))
    return out
