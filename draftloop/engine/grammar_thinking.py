"""Constrain a model that thinks: end its thinking at a budget, and begin its grammar after it."""

from collections.abc import Collection
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from draftloop.chat.prompt import encode_continuation
from draftloop.chat.thinking import Place, Tags
from draftloop.drafters.tree import ROOT, Tree
from draftloop.engine.grammar import Grammar, Grammars
from draftloop.models.source import Source


class _Exceptions(NamedTuple):
    """The tokens that the grammar does not judge at some place."""

    allowed: list[int]  # they are only markup or thinking
    barred: list[int]  # they would run on into the answer, unseen by the grammar


class ThinkingTokens:
    """A target's tokens, as they bear on its thinking tags. Its requests share one."""

    def __init__(self, source: Source, grammars: Grammars, markers: Collection[str]) -> None:
        """`markers` are the special tokens that the answer's reader sees."""
        self._source, self._grammars, self._markers = source, grammars, markers
        self._exceptions: dict[Place, _Exceptions] = {}
        self._closers: dict[Tags, list[int]] = {}

    def text(self, token: int) -> str:
        if (special := self._source.special_tokens.get(token)) is not None:
            return special if special in self._markers else ""
        return self._source.token_bytes(token).decode(errors="replace")

    def closer(self, tags: Tags) -> list[int]:
        if tags not in self._closers:
            self._closers[tags] = encode_continuation(self._source, "\n", tags.closer)
        return self._closers[tags]

    def exceptions(self, place: Place) -> _Exceptions:
        if place.phase == "start":
            place = place._replace(held=place.held.lstrip())
        if place not in self._exceptions:
            self._exceptions[place] = self._find_exceptions(place)
        return self._exceptions[place]

    def _find_exceptions(self, place: Place) -> _Exceptions:
        opener, closer = place.tags[0]
        telling = {"start": opener[len(place.held) :][:1], "thinking": closer[-1], "gap": "\n"}
        needed, ends = telling[place.phase].encode(), self._source.end_tokens
        found = _Exceptions([], [*ends] if place.phase == "thinking" else [])
        for token, raw in enumerate(self._grammars.vocabulary().tokens[: self._source.shape.vocab]):
            if needed in raw and token not in ends:
                spelled = raw.decode(errors="replace")
                text = self.text(token) if token in self._source.special_tokens else spelled
                answer = place.after(text)[2]
                if text and not answer:
                    found.allowed.append(token)
                elif answer and answer != (place.held if place.phase == "start" else "") + text:
                    found.barred.append(token)
        return found


class AfterThinking(Grammar):
    """Lets the model think, for at most a budget, and then holds it to another grammar, if any."""

    def __init__(
        self, tokens: ThinkingTokens, place: Place, grammar: Grammar | None, budget: int | None
    ) -> None:
        """After `budget` tokens of thinking, only the closing tag is allowed."""
        self._tokens, self._place, self._budget, self._spent = tokens, place, budget, 0
        self._unused = grammar
        # Until the opening tag is whole, the text may also be the answer's, so this follows it.
        # It is None while the text can only be the tag.
        self._grammar = grammar

    def copy(self) -> "AfterThinking":
        other = copy(self)
        other._grammar = self._grammar and self._grammar.copy()
        return other

    @property
    def error(self) -> str | None:
        return self._grammar.error if self._grammar else None

    def mask(self, logits: Tensor) -> None:
        place = self._place
        if place.phase == "thinking" and self._budget is not None and self._spent >= self._budget:
            closer = self._tokens.closer(place.tags[0])
            logits.fill_(-torch.inf)
            logits[closer[(self._spent - self._budget) % len(closer)]] = 0
        elif place.phase == "answer" and self._grammar:
            self._grammar.mask(logits)
        elif place.phase == "thinking" and self._unused:
            logits[self._tokens.exceptions(place).barred] = -torch.inf
        elif place.phase != "answer" and self._unused:
            allowed, barred = self._tokens.exceptions(place)
            kept = logits[allowed]
            if self._grammar:
                self._grammar.mask(logits)
            else:
                logits.fill_(-torch.inf)
            logits[allowed], logits[barred] = kept, -torch.inf

    def advance(self, token: int) -> None:
        phase, answer = self._place.phase, ""
        if phase != "answer":
            self._place, _, answer = self._place.after(self._tokens.text(token))
        if phase == "thinking":
            self._spent += 1
        elif phase == "start" and self._place.phase != "start" and not answer:
            self._grammar = self._unused and self._unused.copy()
        elif self._grammar and self._place.phase == "start":
            if self._grammar.allowed(Tree([token], [ROOT], [1.0])):
                self._grammar.advance(token)
            else:
                self._grammar = None
        elif self._grammar and (answer or phase == "answer"):
            self._grammar.advance(token)

    def allowed(self, tree: Tree) -> list[int]:
        """While the model thinks, every node is worth verifying."""
        if self._grammar and self._place.phase == "answer":
            return self._grammar.allowed(tree)
        return list(range(len(tree)))

    def force(self, tree: Tree) -> Tree:
        return (
            self._grammar.force(tree) if self._grammar and self._place.phase == "answer" else tree
        )
