"""An engine that runs on a CPU as it does on a GPU: in buckets, from weight slots, a step ahead."""

from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.graphs import Eager
from draftloop.kernels.reference import Kernels

CPU = torch.device("cpu")


class Tape(TorchDispatchMode):
    """A recorder that does what a CUDA graph does. It keeps the operations with their tensors, and
    a replay runs no other code: each result goes where the first one was."""

    recording = None
    recorded = 0

    def __call__(self, function):
        function()
        Tape.recording, Tape.recorded = (launches := []), Tape.recorded + 1
        try:
            with self:
                outputs = function()
        finally:
            Tape.recording = None

        def replay():
            for launch, arguments, options, results in launches:
                again = tree_leaves(launch(*arguments, **options))
                for old, new in zip(results, again, strict=False):
                    old.copy_(new)
            return outputs

        return replay

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if not (operation.is_view or torch.Tag.inplace_view in operation.tags):
            results = [] if operation._schema.is_mutable else tree_leaves(result)
            assert all(isinstance(x, torch.Tensor) for x in results), f"{operation} reads a value"
            self.recording.append((operation, arguments, options or {}, results))
        return result


class TapedKernels(Kernels):
    """The reference, in which what a GPU does in a kernel of ours is one entry on a `Tape`."""

    def __init__(self):
        super().__init__(CPU, torch.float32)

    @staticmethod
    def _launch(kernel, *arguments):
        with _disable_current_modes():
            result = kernel(*arguments)
        if Tape.recording is not None:
            Tape.recording.append(
                (kernel, arguments, {}, [] if result is None else tree_leaves(result))
            )
        return result

    def attend(self, qkv, rotations, cache, rows, window=0):
        # A copy of the rows has not cached what the host read from them last time.
        return self._launch(
            lambda: Kernels.attend(self, qkv, rotations, cache, replace(rows), window)
        )

    def move(self, *arguments):
        self._launch(super().move, *arguments)

    def sample(self, logits, samplers, rows):
        def kernel():
            drawn = Kernels.sample(self, logits, samplers, rows)
            return drawn._replace(scores=self.score(logits, drawn.tokens))

        return self._launch(kernel)


def for_slots(drafter, kernels=None):
    """Pack it with matrices that can be copied, which those of the tuned CPU path cannot."""
    drafter.pack(kernels or Kernels(CPU, torch.float32))
    return drafter


def graphed(target, recorder=Eager, **settings):
    engine = Engine(target, EngineConfig(**{"max_requests": 8} | settings), recorder=recorder)
    assert engine.overlap and engine.launcher.graphs
    return engine


def is_empty(engine):
    """Whether every page, request slot and weight slot has been given back."""
    pool, launcher = engine.scheduler.pool, engine.launcher
    slots = launcher.on_device.weights.slots
    return (
        pool.free == pool.size
        and len(launcher.slots._free) == engine.limits.max_requests
        and not any(x.users or (x.kv and x.kv.pool.free < x.kv.pool.size) for x in slots)
    )
