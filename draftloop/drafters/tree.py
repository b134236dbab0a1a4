"""The tokens proposed in one step."""

from dataclasses import dataclass, field
from operator import index

ROOT = -1  # the newest accepted token, from which every tree grows


@dataclass
class Tree:
    """Nodes in an order that puts parents first. A chain is a tree, and so is nothing."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that the whole path is accepted

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, chance: float) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.chances.append(chance)
        return len(self) - 1

    def child(self, parent: int, token: int) -> int | None:
        for node in range(parent + 1, len(self)):
            if self.parents[node] == parent and self.tokens[node] == token:
                return node
        return None

    def path(self, node: int) -> list[int]:
        """The nodes from the root's child down to `node`."""
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def likeliest(self, count: int) -> list[int]:
        """The `count` best nodes. No child outranks its parent, so they are connected."""
        return sorted(range(len(self)), key=lambda node: -self.chances[node])[:count]

    def pruned(self, count: int) -> "Tree":
        tree, renamed = Tree(), {ROOT: ROOT}
        for node in self.likeliest(count):
            parent = renamed[self.parents[node]]
            renamed[node] = tree.add(parent, self.tokens[node], self.chances[node])
        return tree

    def check(self, budget: int, vocab: int) -> None:
        """Raise unless the target can safely verify this tree."""
        if len(self) > budget:
            raise ValueError(f"{len(self)} nodes were proposed for a budget of {budget}")
        for node, (token, parent) in enumerate(zip(self.tokens, self.parents, strict=True)):
            if not (ROOT <= index(parent) < node and 0 <= index(token) < vocab):
                raise ValueError(f"node {node} has token {token} and parent {parent}")
