"""The CUDA kernels on a CPU, in Triton's interpreter, so that they can be checked with no GPU."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from draftloop.kernels.cuda import CudaKernels
from draftloop.kernels.cuda.launch import follow


def interpreted_kernels(dtype: torch.dtype = torch.float32, exact: bool = True) -> CudaKernels:
    """Untuned, unchecked kernels that take CPU tensors. Float32 shows a change of order best."""
    if not all(isinstance(x, interpreter.InterpretedFunction) for x in (follow, tl.sum)):
        raise RuntimeError("set TRITON_INTERPRET=1 before anything imports Triton, as torch may")
    _round_as_a_gpu_does()
    return CudaKernels(torch.device("cpu"), dtype, exact)


@cache
def _round_as_a_gpu_does() -> None:
    """Change the interpreter's arithmetic for the rest of this process.

    Its own `tl.dot` is NumPy's, whose order depends on the tile and the processor. It also cuts
    bfloat16 short where a GPU rounds, and warns of overflows that a GPU passes in silence.
    """
    cast = InterpreterBuilder.cast_impl

    def rounded(builder: object, source: Any, to: Any) -> Any:
        if (source.dtype.scalar, to.scalar) != (tl.float32, tl.bfloat16):
            return cast(builder, source, to)
        return TensorHandle(
            torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), to.scalar
        )

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = rounded, _dot
    GridExecutor.__call__ = np.errstate(all="ignore")(GridExecutor.__call__)
    builder = interpreter.interpreter_builder  # this check is slow, and its verdict is not used
    builder.options = replace(builder.options, sanitize_overflow=False)


def _dot(_: object, a: Any, b: Any, start: Any, *precision: object) -> Any:
    """As on a tensor core, the sum is rounded to float32 after every 16 inputs."""
    left, right, total = _numbers(a), _numbers(b), start.data
    for k in range(0, len(right), 16):
        total = (total + left[:, k : k + 16] @ right[k : k + 16]).astype(np.float32)
    return TensorHandle(total, start.dtype.scalar)


def _numbers(operand: Any) -> np.ndarray:
    if operand.dtype.scalar == tl.bfloat16:  # the interpreter keeps these as integers
        return (operand.data.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return operand.data.astype(np.float64)
