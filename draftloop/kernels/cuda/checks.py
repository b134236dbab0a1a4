"""Each kernel against the reference, and against itself in other batches. A failure raises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from draftloop.kernels import sampling
from draftloop.kernels.choose import probe_rows, relative_error, rounding
from draftloop.kernels.cuda import CudaKernels, Part, attention, probes, scores
from draftloop.kernels.cuda.plan import PRODUCT_ROWS, Plan
from draftloop.kernels.cuda.probes import Context, Continuation, Noise
from draftloop.kernels.cuda.product import ExactMatrix
from draftloop.kernels.cuda.rotary import HeadNorms
from draftloop.kernels.reference import Kernels, Sizes
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.kernels.sampling import Option, Scores

VOCAB = 2 * scores.BLOCK + 48  # of the logits that are sampled
_EPS = 1e-5


def _close(found: Tensor, expected: Tensor) -> None:
    if not (error := relative_error(found, expected)) <= rounding(found.dtype):
        raise ValueError(f"it differs from the reference by {error:.2%}")


def _same(found: Tensor, expected: Tensor, where: str) -> None:
    if not torch.equal(found, expected):
        raise ValueError(f"it gives other bits {where}")


def _reference(kernels: Kernels) -> Kernels:
    return Kernels(kernels.device, torch.float32)


def _norm(kernels: CudaKernels, sizes: Sizes) -> None:
    noise = Noise(kernels)
    x, gain = noise(3, sizes.hidden), noise(sizes.hidden)
    found = kernels.rms_norm(x, gain, _EPS)
    _close(found, _reference(kernels).rms_norm(x.float(), gain.float(), _EPS))
    _same(kernels.rms_norm(x[1:2], gain, _EPS), found[1:2], "for a row alone")


def _activation(kernels: CudaKernels, sizes: Sizes) -> None:
    gate_up = Noise(kernels)(3, 2 * sizes.intermediate)
    _close(kernels.swiglu(gate_up), _reference(kernels).swiglu(gate_up.float()))


def _product(kernels: CudaKernels, sizes: Sizes) -> None:
    """Each tile in the plan, at the end of a batch that does not fill it."""
    noise, tuned = Noise(kernels), dict(kernels.plan.products)
    for shape in probes.weight_shapes(sizes):
        counts = [1, *(rows - 1 for rows in PRODUCT_ROWS[: max(2, len(tuned.get(shape, ())))])]
        weight = noise(*shape, scale=shape[1] ** -0.5)
        x, add = noise(counts[-1], shape[1]), noise(16, shape[0])
        matrix, untuned = kernels.pack(weight), Plan(early=kernels.plan.early)
        expected = [x[:16].double() @ part.double().T for part in weight.split(2048)]
        _close(matrix(x[:16], add), add + torch.cat(expected, 1))
        usual = probes.product_bits(ExactMatrix(weight, untuned), x)
        for count in counts:
            _same(probes.product_bits(matrix, x[-count:]), usual[-count:], f"for {count} rows")


def _attention(kernels: CudaKernels, sizes: Sizes) -> None:
    probe, plan = Continuation(kernels, sizes), kernels.plan
    for window in 0, probe.start // 2:
        text = probe.as_text(window)
        _close(text, probe.as_text(window, _reference(kernels)))
        _same(probe.as_tree(window), text, "in a tree")
        _same(probe.in_chunks(window), text, "in chunks")
        try:
            for tile in set(plan.attention[1:]) - set(plan.attention[:1]):
                kernels.plan = plan._replace(attention=(tile,))
                _same(probe.as_text(window), text, "in a long batch")
                _same(probe.as_tree(window), text, "in a tree in a long batch")
        finally:
            kernels.plan = plan


def _stack(kernels: CudaKernels, sizes: Sizes) -> None:
    """What only a fused layer uses: head norms, and a product's bias and activation."""
    noise, reference, dim = Noise(kernels), _reference(kernels), sizes.head_dim
    context, rows = Context(kernels, sizes, 4 * PAGE_SIZE), probe_rows(kernels.device)
    qkv, norms = context.qkv(len(rows.slots)), HeadNorms(noise(dim), noise(dim), _EPS)
    q, k, v = qkv.float().unflatten(1, (-1, dim)).split([sizes.heads, *[sizes.kv_heads] * 2], 1)
    q, k = (reference.rms_norm(x, gain.float(), _EPS) for x, gain in ((q, norms.q), (k, norms.k)))
    normed, rotations = torch.cat([q, k, v], 1).flatten(1), context.rotations
    expected = reference.attend(normed, rotations, context.cache.float().clone(), rows)
    _close(attention.attend(qkv, rotations, context.cache, rows, 0, kernels.plan, norms), expected)

    shape = probes.weight_shapes(sizes)[2]
    matrix = kernels.pack(noise(*shape, scale=shape[1] ** -0.5))
    if isinstance(matrix, ExactMatrix):
        for count in PRODUCT_ROWS[: len(dict(kernels.plan.products).get(shape, [None]))]:
            x, bias = noise(count, shape[1]), noise(shape[0])
            apart = kernels.swiglu(matrix(x) + bias)
            _same(matrix(x, None, bias, gated=True), apart, f"than its parts, for {count} rows")


def _move(kernels: CudaKernels, sizes: Sizes) -> None:
    noise = Noise(kernels)
    moves = torch.tensor([[[2, 3, 7], [9, 12, 0]], [[1, 2, 3], [9, 10, 0]]], device=kernels.device)
    for cache in noise(2, 2, sizes.kv_heads, 16, sizes.head_dim), noise(16, sizes.hidden):
        expected = cache.clone()
        _reference(kernels).move(expected, *moves)
        kernels.move(cache, *moves)
        _same(cache, expected, "than the reference")


def _on(device: torch.device, tensors: Any) -> Any:
    return type(tensors)(*(None if x is None else x.to(device) for x in tensors))


def _right_scores(found: Scores, logits: Tensor, tokens: Tensor, rows: Tensor) -> None:
    """Compare some rows with the reference, on the CPU."""
    expected = sampling.score(logits[rows], tokens[rows])
    own, top, alternatives = (x.cpu()[rows] for x in found)
    ranked = logits[rows].float().sort(descending=True, stable=True).indices[:, : top.shape[1]]
    close = (own - expected.own).abs().max() < 1e-4 and (top - expected.top).abs().max() < 1e-4
    if not (close and torch.equal(alternatives, ranked)):
        raise ValueError("its logprobs differ from the reference's")


def _sample(kernels: CudaKernels, sizes: Sizes) -> None:
    device = kernels.device
    for masked in False, True:
        logits, samplers, rows = probes.draws(kernels.dtype, VOCAB, masked)
        tokens, found = kernels.sample(logits.to(device), _on(device, samplers), _on(device, rows))
        if not torch.equal(tokens.cpu(), sampling.sample(logits, samplers, rows).tokens):
            raise ValueError("it draws other tokens than the reference")
        assert found is not None
        asked = samplers.options[rows.slots, Option.LOGPROBS] != 0
        _right_scores(found, logits, tokens.cpu(), asked)


def _score(kernels: CudaKernels, sizes: Sizes) -> None:
    logits = probes.draws(kernels.dtype, VOCAB, masked=False).logits[:2]
    tokens = torch.tensor([5, logits.shape[1] - 1])
    found = kernels.score(logits.to(kernels.device), tokens.to(kernels.device))
    _right_scores(found, logits, tokens, torch.arange(2))


CHECKS: dict[Part, Callable[[CudaKernels, Sizes], None]] = {
    Part.NORM: _norm,
    Part.ACTIVATION: _activation,
    Part.PRODUCT: _product,
    Part.ATTENTION: _attention,
    Part.STACK: _stack,
    Part.MOVE: _move,
    Part.SAMPLE: _sample,
    Part.SCORE: _score,
}
