"""First weights that make some of an EAGLE-3 layer's heads copy from the text.

An induction head (Olsson et al., 2022) attends to where the newest token stood before, and drafts
the token that followed it. Little data is not enough to learn one, since its keys pay only once its
values work, and the other way round. So it is built in, in the spirit of mimetic initialisation
(Trockman and Kolter, 2023). One layer is enough: a row's feature tells its position's token, and
its embedding is the next token's.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.drafters.base import Sample
from draftloop.drafters.parts.inputs import HiddenStateInput
from draftloop.models.layers.attention import Attention

_CODE_SIZE = 256  # channels that carry a token to the head, at most
_MATCHING_SHARE = 9 / 16  # of a head's channels: those that the rotary embedding turns least
_RANK = 1024  # of the tables, at most
_POSITIONS = 256  # read from each sample
_RIDGE = 0.2


def start_induction(
    attention: Attention,
    fuse: HiddenStateInput,
    embedding: Tensor,
    vocabulary: Tensor,
    head: Tensor,
    samples: Sequence[Sample],
) -> None:
    """`head` has a row for each token of the draft `vocabulary`, with the final norm's gain."""
    shape = attention.shape
    hidden, dim, group = shape.hidden, shape.head_dim, shape.heads // shape.kv_heads

    def embedded(tokens: Tensor) -> Tensor:
        rows = embedding[tokens.to(embedding.device)].float().cpu()
        return F.rms_norm(rows, [hidden], eps=shape.norm_eps)

    # The first query head of each of these groups copies. Two thirds of the heads stay free.
    size = min(_CODE_SIZE, hidden, len(vocabulary))
    if not (groups := min(shape.kv_heads, max(1, shape.heads // 3), size // dim)):
        return
    encode, decode = _token_code(embedded(vocabulary), head, groups * dim)
    values = attention.v_proj.weight[: groups * dim]
    values[:, :hidden] = encode
    values[:, hidden:] *= 0.3
    outputs = attention.o_proj.weight.view(hidden, shape.kv_heads, group, dim)
    outputs[:, :groups, 0] = decode.view(hidden, groups, dim)

    # A query is a shorter code of the row's token. A key is that code of the token before, which
    # the feature's first channels recover from the earliest tap.
    slow = torch.arange(dim // 2 - round(_MATCHING_SHARE * dim / 2), dim // 2)
    slow = torch.cat([slow, slow + dim // 2])
    shorten = torch.linalg.qr(torch.randn(len(encode), len(slow))).Q.T @ encode
    tokens = torch.tensor([token for x in samples for token in x.text[:-1][-_POSITIONS:]])
    codes = embedded(tokens) @ shorten.T
    taps = torch.cat([x.taps[-_POSITIONS:, 0] for x in samples]).float()
    gain = _to_unit_size(codes)
    fuse.fc.weight[: len(slow)] = 0
    fuse.fc.weight[: len(slow), :hidden] = _fit(taps * fuse.tap_scale[:hidden], gain * codes).T
    queries = attention.q_proj.weight.view(shape.kv_heads, group, dim, 2 * hidden)
    queries[:groups, 0, slow] = F.pad(gain * shorten, (0, hidden))
    keys = attention.k_proj.weight.view(shape.kv_heads, dim, 2 * hidden)
    keys[:groups, slow] = F.pad(torch.eye(len(slow), hidden), (hidden, 0))


def _token_code(embeddings: Tensor, head: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """A map from a token's embedding to a code, and one from there to an output that drafts it.

    They are the two tables' canonical directions, so the tables need not be tied.
    """
    head = head - head.mean(0)
    left, right = _whitening(embeddings), _whitening(head)
    cross = ((embeddings - embeddings.mean(0)) @ left).T @ (head @ right)
    u, _, vh = torch.linalg.svd(cross)
    encode, decode = (left @ u[:, :size]).T, right @ vh[:size].T
    return encode, decode * _to_unit_size(embeddings @ encode.T @ decode.T)


def _whitening(rows: Tensor) -> Tensor:
    _, values, vectors = torch.svd_lowrank(rows, min(_RANK, *rows.shape), niter=1)
    variances = values.square() / len(rows)
    # The first direction may be the rows' mean, which dwarfs the others.
    return vectors * (variances + _RIDGE * variances[1:].mean() + 1e-12).rsqrt()


def _to_unit_size(x: Tensor) -> Tensor:
    return (x.square().mean() + 1e-12).rsqrt()


def _fit(inputs: Tensor, wanted: Tensor) -> Tensor:
    """Ridge regression, on inputs of about unit size."""
    inputs = inputs.nan_to_num().clamp(-20, 20)  # a text's first position has huge values
    gram = inputs.T @ inputs + 0.01 * len(inputs) * torch.eye(inputs.shape[1])
    return torch.linalg.solve(gram, inputs.T @ wanted)
