"""Accept draft tokens on the device, by the *match* rule.

Every row draws the target's own token, with the noise of its position. A node is accepted if each
token on its path is the one that was drawn above it. So drafts never influence what is drawn.
"""

import torch
from torch import Tensor

from draftloop.engine.arrays import Array, library
from draftloop.kernels.reference import Kernels
from draftloop.kernels.sampling import Drawn, SampledRows, Samplers, Scores


def accepted_rows(
    drawn: Array, drafts: Array, path: Array, root: Array, owner: Array, roots: Array
) -> Array:
    """[requests, 1 + depth]: each root and the accepted nodes below it, padded with -1.

    `drawn` has each row's token, and `drafts` the tokens of `path`. The rest are as in `Inputs`.
    """
    xp, count, padding = library(drawn), len(drawn), path < 0
    above = xp.concat([root[:, None], path[:, :-1]], 1)
    right = ((drafts == drawn[above]) | padding).all(1)
    merits = ((~padding).sum(1) * count + xp.arange(count, device=path.device)) * right
    owned = owner == xp.arange(len(roots), device=path.device)[:, None]
    best = xp.amax(owned * merits, 1) % count
    return xp.where(roots[:, None] >= 0, xp.concat([roots[:, None], path[best]], 1), -1)


def sample_reached(
    kernels: Kernels, logits: Tensor, samplers: Samplers, rows: SampledRows, spare: int
) -> Drawn:
    """As `Kernels.sample`, but the rows below a rejected draft, and the `spare` slot's, get zeros.

    It goes a level at a time. That suits a CPU, which pays for every row and never has to wait.
    """
    slots, drafts = rows.slots.numpy(), rows.drafts.numpy()
    tokens, scores = torch.zeros_like(rows.slots), None
    depths, alive = (drafts >= 0).sum(1), slots != spare
    latest = torch.zeros(spare + 1, dtype=torch.int64).numpy()
    for depth in range(drafts.shape[1] + 1):
        if not len(at := torch.from_numpy((alive & (depths == depth)).nonzero()[0])):
            break
        drawn = kernels.sample(logits[at], samplers, SampledRows(*(x[at] for x in rows[:3])))
        tokens[at] = drawn.tokens
        if drawn.scores:
            scores = scores or Scores(
                *(x.new_zeros(len(slots), *x.shape[1:]) for x in drawn.scores)
            )
            for whole, part in zip(scores, drawn.scores, strict=True):
                whole[at] = part
        if depth < drafts.shape[1]:
            latest[slots[at.numpy()]] = drawn.tokens.numpy()
            alive &= drafts[:, depth] == latest[slots]
    return Drawn(tokens, scores)
