"""What every relaxed rule shares: a chain of its own length, and the tokens that it may not touch.

A rule sets its own budget, so that an answer does not depend on the load or on timings. The quality
gate can then measure the answers that serving will give.
"""

import unicodedata
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, ClassVar

from draftloop.drafters.base import Drafter
from draftloop.drafters.settings import Settings, limited
from draftloop.drafters.tree import ROOT, Budget, Tree
from draftloop.engine.request import Request
from draftloop.engine.walk import MATCH, AcceptanceRule, Level, Walk
from draftloop.errors import UserError
from draftloop.models.target import Target

# A backslash opens a LaTeX command, and U+FFFD is a part of some character.
_SIGNS = frozenset("*/-%^\\\N{MIDDLE DOT}\N{REPLACEMENT CHARACTER}")


class RelaxedRule(AcceptanceRule):
    """Matches as the exact rule does, but keeps a differing draft if `approves` says so."""

    class Config(Settings):
        drafts: int = limited(default=8, gt=0, le=128)  # the longest chain
        protect_math: bool = False  # no digit or arithmetic sign is inserted or replaced

    name: ClassVar[str]
    reads_hidden: ClassVar[bool] = False  # it needs `Walk.hidden`
    digest: str | None = None  # of its own weights, if it has any

    def __init__(self, target: Target, config: Any = None) -> None:
        self.source = target.source
        self.config: Any = config or self.Config()
        self._markers = frozenset(self.source.tokenizer.added_tokens_decoder)

    def __str__(self) -> str:
        return spelled(self.name, self.config)

    # What a rule supplies

    @abstractmethod
    def approves(self, walk: Walk) -> Sequence[bool]:
        """Whether each draft may stand, right or not. It is asked once, at the first mismatch."""

    def ends(self, chain: Tree) -> bool:
        """Whether drafting stops after this chain, which is not empty."""
        return False

    def probe(self, request: Request, drafts: list[int]) -> list[int]:
        """Tokens to put after the drafts, for what the target says to them in the same pass."""
        return []

    @property
    def most_nodes(self) -> int:
        """The longest chain, with its probe."""
        return int(self.config.drafts)

    # What the engine calls

    def budget(self, request: Request) -> Budget:
        return Budget(self.config.drafts, branches=1, until=partial(self._over, request))

    def arrange(self, request: Request, tree: Tree) -> Tree:
        """The chain to verify: the tree's likeliest path as far as it should go, then the probe."""
        tree, chain, node = tree.drafts(), Tree(), ROOT
        while (children := tree.children(node)) and not self._over(request, chain):
            node = max(children, key=lambda child: (child not in tree.probes, tree.chances[child]))
            chain.add(len(chain) - 1, tree.tokens[node], tree.chances[node])
        for token in self.probe(request, list(chain.tokens)) if len(chain) else ():
            chain.probes.add(chain.add(len(chain) - 1, token, 0.0))
        return chain

    def next_tokens(self, level: Level) -> list[int]:
        tokens = MATCH.next_tokens(level)
        for at, walk in enumerate(level.walks):
            drafts, node, request = drafts_of(walk), len(walk.path), walk.request
            if node >= len(drafts) or drafts[node] == tokens[at]:
                continue
            if any(self._protects(request, x) for x in (drafts[node], tokens[at])):
                continue
            if walk.approved is None:
                walk.approved = self.approves(walk)
            if walk.approved[node] and _could_draw(level.part([at]), drafts[node]):
                tokens[at] = drafts[node]
                request.relaxed += 1
        return tokens

    def _protects(self, request: Request, token: int) -> bool:
        # Where an answer, its thinking or a tool call begins and ends is the target's to say.
        if token in request.end_tokens or token in self._markers:
            return True
        decode = self.source.decode
        return self.config.protect_math and is_math(decode([token]), decode(request.text[-1:]))

    def _over(self, request: Request, chain: Tree) -> bool:
        return len(chain) > 0 and (chain.tokens[-1] in request.end_tokens or self.ends(chain))


def is_math(token: str, before: str) -> bool:
    """Whether a token's text has a digit or a sign, or could carry on the number before it."""
    if token in (".", ",") and before[-1:].isdigit():
        return True
    return any(x in _SIGNS or unicodedata.category(x) in ("Nd", "No", "Sm") for x in token)


def _could_draw(level: Level, token: int) -> bool:
    """Whether the grammar, `top_k`, `top_p` and `min_p` of its one walk allow the token."""
    return bool(level.weights()[0, token] > 0)


def drafts_of(walk: Walk) -> list[int]:
    """The tokens of an arranged chain, without its probe."""
    return walk.tree.tokens[: len(walk.tree) - len(walk.tree.probes)]


def shares_of(chain: Tree) -> list[float]:
    """The drafter's confidence in each token of a chain, given those before it."""
    pairs = zip(chain.chances, [1.0, *chain.chances], strict=False)
    return [chance / above if above else 0.0 for chance, above in pairs]


def spelled(name: str, config: Any) -> str:
    """A rule as a user would write it, with every option that has a value and is not off."""
    given = asdict(config).items()
    options = (f"{key}={value}" for key, value in given if value is not None and value is not False)
    return f"{name}:{','.join(options)}"


def check_drafter(drafter: Drafter | None) -> Drafter:
    """Refuse a drafter that no relaxed rule may be used with."""
    if drafter is None:
        raise UserError("A relaxed rule needs a drafter, and the drafter is none.")
    if drafter.remembers:
        raise UserError(
            f"A relaxed rule cannot be used with {drafter.kind}, whose drafts depend on earlier "
            "requests: no gate can measure them, and one client's text could reach another. "
            "Use a single trained drafter, or lookup."
        )
    if drafter.prompt_embeddings is not None:
        raise UserError(
            f"A relaxed rule cannot be used with {drafter.kind}: its chain has no place for prompt "
            "tokens. Train it with transfer_layers, or use another kind."
        )
    return drafter
