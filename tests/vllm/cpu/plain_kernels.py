"""Runs vLLM's bookkeeping kernels from their own source, with NumPy as `triton.language`.

That is many times faster than Triton's interpreter, but has none of its typing rules. So it is
only for kernels that move ids and take maxima. Acceptance and sampling stay in the interpreter.
"""

import ast
import ctypes
import inspect
import itertools
import textwrap
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch

KERNELS = {
    "_gather_draft_sampled_kernel",
    *("_apply_write_kernel", "_gather_block_tables_kernel", "_compute_slot_mappings_kernel"),
    *("_prepare_prefill_inputs_kernel", "_prepare_pos_seq_lens_kernel", "_post_update_kernel"),
    *("_combine_sampled_and_draft_tokens_kernel", "_get_num_sampled_and_rejected_kernel"),
    *("_expand_idx_mapping_kernel", "_prepare_decode_inputs_kernel"),
    *("_update_draft_inputs_kernel", "_prepare_dflash_inputs_kernel"),
    *("_compute_local_logits_stats_kernel", "_insert_resampled_kernel"),
}
_ORIGIN = 64  # the lowest address that a pointer can hold


@cache
def _memory(dtype):
    """The whole address space as an array, since some kernels load pointers."""
    return np.frombuffer((ctypes.c_char * 2**47).from_address(_ORIGIN), dtype)


@cache
def _numpy_type(dtype):
    return torch.empty(0, dtype=dtype).numpy().dtype


class Pointer:
    __slots__ = "at", "memory"
    __array_ufunc__ = None

    def __init__(self, memory, at):
        self.memory, self.at = memory, at

    @classmethod
    def to(cls, address, dtype):
        memory = _memory(dtype)
        return cls(memory, np.int64((int(address) - _ORIGIN) // memory.itemsize))

    def __add__(self, offset):
        return Pointer(self.memory, self.at + offset)

    def __sub__(self, offset):
        return Pointer(self.memory, self.at - offset)

    __radd__ = __add__


def _load(pointer, mask=None, other=0):
    if mask is None:
        return pointer.memory[pointer.at]
    at, mask, other = np.broadcast_arrays(pointer.at, mask, other)
    values = other.astype(pointer.memory.dtype)
    values[mask] = pointer.memory[at[mask]]
    return values[()]


def _store(pointer, value, mask=None):
    if mask is None:
        pointer.memory[pointer.at] = value
    else:
        at, mask, value = np.broadcast_arrays(pointer.at, mask, value)
        pointer.memory[at[mask]] = value[mask]


def _max(values, axis=None, return_indices=False):
    return (values.max(axis), values.argmax(axis)) if return_indices else values.max(axis)


_launch = SimpleNamespace(grid=(), program=())
_TL = SimpleNamespace(
    **{name: getattr(np, name) for name in ("int32", "int64", "float32", "arange", "sum", "exp")},
    **{"minimum": np.minimum, "maximum": np.maximum, "max": _max, "argmax": np.argmax},
    load=_load,
    store=_store,
    where=lambda *choice: np.where(*choice)[()],
    program_id=lambda axis: np.int32(_launch.program[axis]),
    num_programs=lambda axis: np.int32(_launch.grid[axis]),
    range=range,
    constexpr=None,
    pointer_type=np.dtype,
    cast=Pointer.to,  # these kernels cast nothing else
    multiple_of=lambda value, _: value,
)


class _Casts(ast.NodeTransformer):
    """`x.to(dtype)` becomes `dtype(x)`."""

    def visit_Call(self, call):
        self.generic_visit(call)
        if isinstance(call.func, ast.Attribute) and call.func.attr == "to":
            return ast.Call(call.args[0], [call.func.value], [])
        return call


@cache
def _translated(kernel):
    tree = _Casts().visit(ast.parse(textwrap.dedent(inspect.getsource(kernel))))
    tree.body[0].decorator_list = []
    scope = kernel.__globals__ | {"tl": _TL}
    for name in set(kernel.__code__.co_names) - {"tl", kernel.__name__}:
        if called := getattr(scope.get(name), "fn", None):
            scope[name] = _translated(called)
    exec(compile(ast.fix_missing_locations(tree), kernel.__name__, "exec"), scope)
    return scope[kernel.__name__]


def can_run(kernel, arguments):
    halves = (getattr(x, "dtype", None) == torch.bfloat16 for x in arguments.values())
    return kernel.__name__ in KERNELS and not any(halves)  # NumPy has no bfloat16


def run(kernel, grid, arguments):
    program, _launch.grid = _translated(kernel), (*grid, 1, 1)[:3]
    arguments = {
        name: Pointer.to(x.data_ptr(), _numpy_type(x.dtype)) if torch.is_tensor(x) else x
        for name, x in arguments.items()
    }
    for ids in itertools.product(*map(range, _launch.grid)):
        _launch.program = ids
        program(**arguments)
