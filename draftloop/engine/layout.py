"""Lays the requests of a forward pass out as rows, and lists the rows that need logits."""

from collections.abc import Mapping

from torch import Tensor

from draftloop.drafters.tree import Tree
from draftloop.engine.acceptance import Walk
from draftloop.engine.request import Request
from draftloop.engine.sampling import score
from draftloop.kernels.rows import Segment


class Layout:
    """The rows of one forward pass: each request's text tokens, and then its draft tree."""

    def __init__(self, work: Mapping[Request, range], trees: Mapping[Request, Tree]) -> None:
        self.tokens: list[int] = []
        self.segments: list[Segment] = []
        self.text_rows: dict[Request, range] = {}
        self.scored: list[int] = []
        self.walks: dict[Request, Walk] = {}
        self._prompts: list[tuple[Request, range, int]] = []  # positions, and their first logits
        for request, text in work.items():
            self._add(request, text, trees.get(request) or Tree())

    def _add(self, request: Request, text: range, tree: Tree) -> None:
        rows = self.text_rows[request] = range(len(self.tokens), len(self.tokens) + len(text))
        self.tokens += request.text[text.start : text.stop] + tree.tokens
        branches = [[text.stop + n for n in tree.path(node)] for node in range(len(tree))]
        self.segments.append(Segment(request.pages, text, branches))
        if unscored := range(request.unscored.start, min(request.unscored.stop, text.stop)):
            self._prompts.append((request, unscored, len(self.scored)))
            self.scored += [rows[position - text.start] for position in unscored]
        if text.stop == len(request.text):
            self.walks[request] = Walk(request, tree, len(self.scored))
            self.scored += range(rows.stop - 1, len(self.tokens))

    def score_prompts(self, logits: Tensor) -> None:
        for request, positions, first in self._prompts:
            tokens = request.text[positions.start + 1 : positions.stop + 1]
            alternatives = [request.sampling.prompt_logprobs or 0] * len(tokens)
            request.prompt_logprobs += score(logits[first:][: len(tokens)], tokens, alternatives)
