"""Walk down the trees under the *match* rule.

At each node, draw the target's own token. If a child holds that token, its logits are ready and
the walk goes on. The drafts never influence what is drawn, so the output is exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from draftloop.drafters.tree import ROOT, Tree
from draftloop.engine.request import Request
from draftloop.engine.sampling import sample


@dataclass
class Walk:
    request: Request
    tree: Tree
    root_row: int  # in the logits; node n follows at root_row + 1 + n
    path: list[int] = field(default_factory=list)  # the accepted nodes

    @property
    def node(self) -> int:
        return self.path[-1] if self.path else ROOT


def verify(walks: Sequence[Walk], logits: Tensor, end_tokens: frozenset[int]) -> None:
    """Emit each request's tokens and record its path, a level at a time for the whole batch."""
    while walks:
        rows = [walk.root_row + 1 + walk.node for walk in walks]
        tokens = sample(logits[rows], [walk.request for walk in walks])
        going_on = []
        for walk, token in zip(walks, tokens, strict=True):
            walk.request.emit(token, end_tokens)
            child = walk.tree.child(walk.node, token)
            if child is not None:
                walk.path.append(child)
                if walk.request.finish_reason is None:
                    going_on.append(walk)
        walks = going_on
