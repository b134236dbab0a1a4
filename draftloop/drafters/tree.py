"""What a drafter is asked for, and the tokens that it proposes, in one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import index
from typing import NamedTuple

import numpy as np

ROOT = -1  # the newest accepted token, from which every tree grows


class Draw(NamedTuple):
    """How a request samples, for a drafter that can sample its drafts likewise."""

    temperature: float
    top_k: int  # 0: no limit
    noise: np.random.Generator


class Budget(NamedTuple):
    nodes: int
    floor: float = 0.0  # a node with a lower chance is not worth any work
    branches: int | None = None  # children per node: 1 makes a chain
    draw: Draw | None = None
    until: Callable[["Tree"], bool] | None = None  # it alone says when a chain is long enough

    @property
    def children(self) -> int:
        """The most children that a node may have."""
        return min(self.nodes, self.branches or self.nodes)


class Proposal(NamedTuple):
    """The distribution from which a node's children were drawn, in order, without replacement."""

    tokens: np.ndarray
    chances: np.ndarray


@dataclass
class Tree:
    """Draft tokens as nodes, with parents before children. It may be a chain, or empty.

    A drawn node's chance must not depend on its own token, or pruning would bias the output.
    A node whose token is `~k`, and so negative, is the drafter's k-th learned *prompt token*. The
    target runs it as any other node, but can never draw it, so it is never accepted.
    """

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that the whole path is accepted
    proposals: dict[int, Proposal] = field(default_factory=dict)  # by parent, if it was drawn from
    # Nodes that are there for what the target says after them. Their `chances` are only ranks.
    probes: set[int] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, chance: float) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.chances.append(chance)
        return len(self) - 1

    def children(self, parent: int) -> list[int]:
        return [node for node in range(parent + 1, len(self)) if self.parents[node] == parent]

    def child(self, parent: int, token: int) -> int | None:
        return next((node for node in self.children(parent) if self.tokens[node] == token), None)

    def path(self, node: int) -> list[int]:
        """The nodes from the root's child down to `node`."""
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def follow(self, tokens: Sequence[int]) -> list[int]:
        """The nodes that spell `tokens` from the root, as far as there are any."""
        nodes = [ROOT]
        for token in tokens:
            if (child := self.child(nodes[-1], token)) is None:
                break
            nodes.append(child)
        return nodes[1:]

    def prompts(self, node: int) -> list[int]:
        """The chain of prompt tokens below a node."""
        nodes = [node]
        while (child := self.child(nodes[-1], -len(nodes))) is not None:
            nodes.append(child)
        return nodes[1:]

    def likeliest(self, count: int) -> list[int]:
        """The `count` best nodes. No child outranks its parent, so they are connected."""
        return sorted(range(len(self)), key=lambda node: -self.chances[node])[:count]

    def pruned(self, count: int) -> "Tree":
        return self.subtree(self.likeliest(count))

    def drafts(self) -> "Tree":
        """The tree without its prompt tokens."""
        return self.subtree([node for node, token in enumerate(self.tokens) if token >= 0])

    def subtree(self, nodes: Sequence[int]) -> "Tree":
        """A tree of only those nodes, each of which must come after its parent."""
        tree, renamed = Tree(), {ROOT: ROOT}
        for node in nodes:
            parent = self.parents[node]
            renamed[node] = tree.add(renamed[parent], self.tokens[node], self.chances[node])
            if parent in self.proposals:
                tree.proposals[renamed[parent]] = self.proposals[parent]
        tree.probes = {renamed[node] for node in self.probes if node in renamed}
        return tree

    def check(self, budget: Budget, vocab: int, prompt_tokens: int = 0) -> None:
        """Raise unless the engine can safely prune and verify this tree."""
        if len(self) > budget.nodes:
            raise ValueError(f"{len(self)} nodes were proposed for a budget of {budget.nodes}")
        nodes = zip(self.tokens, self.parents, self.chances, strict=True)
        for node, (token, parent, chance) in enumerate(nodes):
            if not (ROOT <= index(parent) < node and -prompt_tokens <= index(token) < vocab):
                raise ValueError(f"node {node} has token {token} and parent {parent}")
            if token >= 0 and parent != ROOT and self.tokens[parent] < 0:
                raise ValueError(f"node {node} is a draft below a prompt token")
            if not 0 <= chance <= (1 if parent == ROOT else self.chances[parent]):
                raise ValueError(f"node {node} has a chance of {chance}")
        if self.proposals and budget.draw is None:
            raise ValueError("drafts were drawn for a request that takes none")
        for parent, proposal in self.proposals.items():
            self._check_drawn(self.children(parent), proposal, vocab)

    def _check_drawn(self, children: list[int], proposal: Proposal, vocab: int) -> None:
        tokens, chances = proposal
        support = {index(token) for token in tokens.tolist() if 0 <= token < vocab}
        shaped = chances.shape == tokens.shape == (len(support),)
        if not (shaped and (chances > 0).all() and abs(chances.sum() - 1) < 1e-6):
            raise ValueError("a proposal is not a distribution over the vocabulary")
        claims = [self.chances[node] for node in children]
        drawn = support & {self.tokens[node] for node in children}
        if len(drawn) < len(children) or claims != sorted(claims, reverse=True):
            raise ValueError("a node's children were not drawn from its proposal, in order")
