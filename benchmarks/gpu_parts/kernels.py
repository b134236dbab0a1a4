"""The exact CUDA kernels at Llama-3.1-8B's sizes: their bits, and their speed beside cuBLAS.

A speed is cuBLAS's time over ours, so 1 is a tie. Both sides are replayed from CUDA graphs.
The kernels are imported late, since Triton chooses its interpreter when it is first imported.
"""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from draftloop.kernels.choose import choose_kernels
from draftloop.kernels.reference import Kernels, LayerWeights, Sizes
from draftloop.kernels.rows import Segment

if TYPE_CHECKING:
    from draftloop.kernels.cuda import CudaKernels

TARGETS = {"decoding": 0.95, "prefill": 0.85}
_EPS = 1e-5


class Scale(NamedTuple):
    layers: int
    prompt: int  # tokens in a prefill, and before the tree
    depth: int  # of the tree
    streams: tuple[int, ...]  # in decoding, with one row each
    context: int  # tokens that each of those has


FULL, TOY = Scale(4, 2048, 7, (1, 32, 128), 1024), Scale(1, 34, 2, (2,), 40)


def measure(toy: bool) -> dict[str, Any]:
    """With `toy`, a tiny layer runs in Triton's interpreter, and the times mean nothing."""
    started = time.perf_counter()
    exact, sizes, vocab = _toy_kernels() if toy else _device_kernels()
    figures: dict[str, Any] = {
        "start-up seconds (tuning, unless cached, and checks)": time.perf_counter() - started,
        "exact after the start-up checks": exact.exact,
        "switched off": str(exact.fallback or "nothing"),
        "dependent launches": exact.plan.early,
    }
    scale, cublas = TOY if toy else FULL, type(exact)(exact.device, exact.dtype, exact=False)
    cublas.plan = exact.plan
    weights = _weights(exact, sizes, vocab)
    ours, theirs = (Model(kernels, sizes, weights, scale.layers) for kernels in (exact, cublas))

    same = _same_bits(ours, scale)
    figures |= {f"same logits {way}": equal for way, equal in same.items()}
    figures["bits proved"] = all(same.values())
    figures["same logits with cuBLAS, for comparison"] = all(_same_bits(theirs, scale).values())
    return figures | _speeds(ours, theirs, scale)


def _toy_kernels() -> tuple["CudaKernels", Sizes, int]:
    os.environ["TRITON_INTERPRET"] = "1"
    from draftloop.kernels.cuda.interpreter import interpreted_kernels

    return interpreted_kernels(), Sizes(32, 48, 2, 1, 16), 50


def _device_kernels() -> tuple["CudaKernels", Sizes, int]:
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no GPU. Without one, only the toy sizes can run")
    from draftloop.check.random_models import LLAMA_8B
    from draftloop.kernels.cuda import CudaKernels

    kernels = choose_kernels(torch.device("cuda"), torch.bfloat16, LLAMA_8B.sizes)
    if not isinstance(kernels, CudaKernels):
        raise RuntimeError(f"the CUDA kernels are off: {kernels.fallback}")
    return kernels, LLAMA_8B.sizes, LLAMA_8B.vocab


def _weights(kernels: Kernels, sizes: Sizes, vocab: int) -> list[Tensor]:
    """A layer's four matrices, which are far larger than any L2 cache, and the head."""
    from draftloop.kernels.cuda.probes import Noise, weight_shapes

    noise, shapes = Noise(kernels), [*weight_shapes(sizes), (vocab, sizes.hidden)]
    return [noise(*shape, scale=shape[1] ** -0.5) for shape in shapes]


class Model:
    """One random layer, several times over, and a head."""

    def __init__(
        self, kernels: "CudaKernels", sizes: Sizes, weights: Sequence[Tensor], layers: int
    ) -> None:
        from draftloop.kernels.cuda.stack import FusedStack

        self.kernels, self.sizes, self.layers = kernels, sizes, layers
        *self.matrices, self.head = map(kernels.pack, weights)
        self.inputs = [weight.shape[1] for weight in weights[:-1]]
        (qkv, out, gate_up, down), gain = self.matrices, kernels.zeros(sizes.hidden) + 1
        layer = LayerWeights(gain, qkv, out, gain, gate_up, down)
        self.stack = FusedStack(kernels, [layer] * layers, _EPS)


def _same_bits(model: Model, scale: Scale) -> dict[str, bool]:
    """Whether a text's last tokens get the logits of plain decoding when they run in other ways."""
    from draftloop.kernels.cuda.probes import Context, Noise

    start, end = scale.prompt, scale.prompt + scale.depth
    context = Context(model.kernels, model.sizes, end + scale.depth, 1 + scale.streams[-1])
    cache, (own, *others) = context.cache.repeat(model.layers, 1, 1, 1, 1), context.pages
    x = Noise(model.kernels)(end, model.sizes.hidden)

    def logits(inputs: Tensor, *segments: Segment, last: int = 0) -> Tensor:
        hidden = model.stack(inputs, context.rotations, cache, context.rows(segments))[-1]
        return model.head(hidden[-last:])

    at_once = logits(x, Segment(own, range(end)), last=scale.depth)
    for chunk in range(start // 3), range(start // 3, start):  # these overwrite the prompt's KV
        logits(x[chunk.start : chunk.stop], Segment(own, chunk), last=1)
    plain = [logits(x[at : at + 1], Segment(own, range(at, at + 1))) for at in range(start, end)]

    # Each right node is stored after a wrong sibling, and other requests come first in the batch.
    path = list(range(start + 1, start + 2 * scale.depth, 2))
    branches = [[*path[:level], at - wrong] for level, at in enumerate(path) for wrong in (1, 0)]
    nodes = torch.stack([-x[start:], x[start:]], 1).flatten(0, 1)
    batch = [Segment(pages, range(at, at + 1)) for at, pages in enumerate(others)]
    tree = logits(
        torch.cat([x[: len(others)], nodes]), *batch, Segment(own, range(start, start), branches)
    )
    ways = {"in one prefill": at_once, "in a tree in a batch": tree[len(others) + 1 :: 2]}
    return {way: torch.equal(found, torch.cat(plain)) for way, found in ways.items()}


def _speeds(ours: Model, theirs: Model, scale: Scale) -> dict[str, Any]:
    """The targets are for whole layers, as `engine.exact` runs them, in the worst batch."""
    from draftloop.kernels.cuda.timing import seconds

    figures: dict[str, Any] = {}
    decoding = range(scale.context - 1, scale.context)
    cases = [("decoding", count, decoding) for count in scale.streams]
    worst = dict.fromkeys(TARGETS, float("inf"))
    for phase, sequences, text in [*cases, ("prefill", 1, range(scale.prompt))]:
        name = f"{phase}, batch of {sequences * len(text)}"
        works = [_works(model, sequences, text) for model in (ours, theirs)]
        for part in works[0]:
            exact, cublas = (seconds(work[part], ours.kernels.device) for work in works)
            figures[f"{name}: {part}, exact ms"] = 1000 * exact
            figures[f"{name}: {part}, speed against cuBLAS"] = cublas / exact
        worst[phase] = min(worst[phase], figures[f"{name}: layers, speed against cuBLAS"])
    for phase, target in TARGETS.items():
        figures[f"speed against cuBLAS in {phase}"] = worst[phase]
        figures[f"target in {phase}"] = target
    return figures | {"layers in each timing": scale.layers}


def _works(model: Model, sequences: int, text: range) -> dict[str, Callable[[], object]]:
    """The layers, their products alone, and the head, for that text of each sequence."""
    from draftloop.kernels.cuda.probes import Context, Noise

    context, noise = Context(model.kernels, model.sizes, text.stop, sequences), Noise(model.kernels)
    rows = context.rows([Segment(pages, text) for pages in context.pages])
    cache = context.cache.repeat(model.layers, 1, 1, 1, 1)
    inputs = [noise(sequences * len(text), width) for width in model.inputs]
    products = list(zip(model.matrices, inputs, strict=True)) * model.layers
    return {
        "layers": partial(model.stack, inputs[0], context.rotations, cache, rows),
        "products": lambda: [matrix(x) for matrix, x in products],
        "head": partial(model.head, inputs[0][:sequences]),
    }
