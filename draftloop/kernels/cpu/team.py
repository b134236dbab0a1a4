"""Threads that go through a kernel's phases together, with no return to Python in between.

A thread works through its own share of a phase's tasks, and then helps with the others'. A phase
ends when its tasks are done, whoever did them. So a thread that the system has paused, or has not
started, holds up nobody for longer than the one task that it has taken.

Such a thread goes through phases that ended long ago. So outside a task it may read nothing that a
later phase overwrites: a number of tasks that is computed belongs in a `note`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from draftloop.kernels.cpu.compiling import inner
from draftloop.kernels.cpu.simd import I64, LINE, address, intrinsic

_LINE = 8  # counters are a cache line apart
_PATIENCE = 2000  # turns of waiting, before the core is offered to other processes
_give_way: Any = types.ExternalFunction("sched_yield", types.int32())


class Member(NamedTuple):
    board: np.ndarray  # [phases, threads + 1, _LINE]: tasks taken from each share, and then done
    thread: int
    phase: np.ndarray  # [1]
    room: np.ndarray  # floats that only this thread uses


@inner(allocates=True)
def new_board(phases: int, threads: int) -> np.ndarray:
    """The threads' task counters. Zeroing them in the parallel function would wake every thread."""
    return np.zeros((phases, threads + 1, _LINE), np.int64)


@inner(allocates=True)
def join(board: np.ndarray, thread: int, room: int = 0) -> Member:
    spare = np.empty(room + LINE // 4, np.float32)
    own = spare[-address(spare) % LINE // 4 :]
    return Member(board, np.int64(thread), np.zeros(1, np.int64), own)  # type: ignore[arg-type]


@inner(inline="always")
def note(member: Member) -> np.ndarray:
    """[1]: a number that a task of the next phase may write, and that no later phase changes."""
    return member.board[member.phase[0], -1, 1:2]


@inner()
def tasks(member: Member, count: int) -> Iterator[int]:
    """Yield this thread's share of the next phase's `count` tasks, and end when all are done."""
    board, thread, phase, _ = member
    counters, threads, done = board[phase[0]], board.shape[1] - 1, 0
    phase[0] += 1
    for turn in range(threads):
        share = (thread + turn) % threads
        first, end = share * count // threads, (share + 1) * count // threads
        while first < end:
            task = first + _add(counters[share], 1)
            if task >= end:
                break
            yield task
            done += 1
    _add(counters[threads], done)
    _wait(counters[threads], count)


@inner()
def _wait(counter: np.ndarray, count: int) -> None:
    turns = 0
    while _read(counter) < count:
        turns += 1
        if turns < _PATIENCE:
            _pause()
        else:
            _give_way()


@intrinsic
def _add(typing: Any, counter: Any, amount: Any) -> Any:
    """Add atomically and return the old count. Whoever sees the sum sees this thread's results."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, args[1], "release")

    return types.int64(counter, types.int64), emit


@intrinsic
def _read(typing: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.load_atomic(data, "acquire", align=8, typ=I64)

    return types.int64(counter), emit


@intrinsic
def _pause(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if binding.get_process_triple().startswith("x86"):
            nothing, name = ir.FunctionType(ir.VoidType(), []), "llvm.x86.sse2.pause"
            builder.call(cgutils.get_or_insert_function(builder.module, nothing, name), [])

    return types.void(), emit
