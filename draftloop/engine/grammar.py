"""Structured output, through llguidance. A grammar also prunes drafts, and adds what it forces."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftloop.drafters.tree import ROOT, Tree
from draftloop.engine.grammar_sandbox import TOO_AMBIGUOUS, Vocabulary, new_matcher, reason
from draftloop.models.source import Source

if TYPE_CHECKING:  # the engine needs llguidance and psutil only once there is a grammar
    from llguidance import LLMatcher

GROWTH_MIB = 192  # of one request's lexer, while its answers are written
_BYTES_PER_SECOND = 2e9  # the most that a thread's own work can add to the process
_MOST_FORCED = 16  # tokens per step
_LOOKAHEAD = 128  # bytes of forced text that are found at a time
_JUDGED = 64  # tokens that `accepts` reads on one step's allowance of work
_NO_TEXT = 0xFF  # stands for a special token's first byte: UTF-8 never has it

Mask = NDArray[np.bool_]


class _Tokens:
    """A target's tokenizer, as a grammar reads it."""

    def __init__(self, source: Source) -> None:
        from llguidance.hf import from_tokenizer

        if not source.end_tokens:
            raise ValueError("this model has no end token")
        size = max(source.shape.vocab, len(source.tokenizer))
        self.tokenizer = from_tokenizer(source.tokenizer, size, sorted(source.end_tokens))
        texts = [self.tokenizer.decode_bytes([token]) for token in range(size)]
        special = [token for token in range(size) if self.tokenizer.is_special_token(token)]
        self.vocabulary = Vocabulary(texts, special, self.tokenizer.eos_token)
        self.lengths = np.array([len(text) for text in texts])
        self.firsts = np.array([text[0] if text else _NO_TEXT for text in texts], np.uint8)
        self.firsts[[*special, *source.end_tokens]] = _NO_TEXT
        singles = np.flatnonzero((self.lengths == 1) & (self.firsts != _NO_TEXT))
        self.of_byte = {texts[token][0]: int(token) for token in singles}

    def allowed(self, matcher: "LLMatcher") -> Mask:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=len(self.firsts), bitorder="little").view(np.bool_)

    def forced(self, matcher: "LLMatcher", allowed: Mask, recent: list[int]) -> list[int]:
        """The tokens of the text that must come next, cut as the tokenizer would cut it."""
        text, masks = bytearray(), list[Mask]()
        while len(text) < _LOOKAHEAD:
            byte = int(self.firsts[allowed.argmax()])
            if byte not in self.of_byte or (allowed & (self.firsts != byte)).any():
                break
            matcher = matcher if text else matcher.deep_copy()
            matcher.consume_token(self.of_byte[byte])
            text.append(byte)
            masks.append(allowed)
            allowed = self.allowed(matcher)
        tokens, rest = self.tokenizer.tokenize_partial(bytes(text), recent)
        # The last bytes stay free if an allowed token would join them to what follows.
        ends = range(1, min(len(rest), len(text)) + 1)
        if rest and all(self.lengths[masks[-n]].max() <= n for n in ends):
            tokens += self.tokenizer.tokenize_bytes(rest)
        return tokens


class _Growth:
    """The memory that masks have added to a lexer. llguidance limits only its count of states."""

    def __init__(self) -> None:
        import psutil

        self.size, self._process = 0.0, psutil.Process()

    @contextmanager
    def measured(self) -> Iterator[None]:
        before, start = self._process.memory_info().rss, time.thread_time()
        yield
        most = (time.thread_time() - start) * _BYTES_PER_SECOND  # the rest is another thread's
        self.size += max(-most, min(most, self._process.memory_info().rss - before))


class Grammar(ABC):
    """What one answer may write next. That depends only on its tokens so far."""

    @abstractmethod
    def copy(self) -> "Grammar":
        """A grammar for another answer of the request."""

    @property
    @abstractmethod
    def error(self) -> str | None:
        """Why the grammar failed in the middle of an answer, if it has."""

    @abstractmethod
    def mask(self, logits: Tensor) -> None:
        """Set the logits of the tokens that cannot come next to minus infinity."""

    @abstractmethod
    def advance(self, token: int) -> None:
        """Move past a token that was emitted."""

    @abstractmethod
    def allowed(self, tree: Tree) -> list[int]:
        """The draft nodes that are worth verifying."""

    @abstractmethod
    def force(self, tree: Tree) -> Tree:
        """A chain of the tokens that must come next, and then what `tree` drafted after them."""


class CompiledGrammar(Grammar):
    """Where one answer stands in a grammar of llguidance's."""

    def __init__(self, matcher: "LLMatcher", tokens: _Tokens) -> None:
        self._matcher, self._tokens, self._growth = matcher, tokens, _Growth()
        self._recent: list[int] = []  # the last token
        self._forced: list[int] = []
        self._allowed: Mask | None = None  # at this position, once it has been computed

    def copy(self) -> "CompiledGrammar":
        """Copies share the lexer and its limits."""
        other = copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    @property
    def error(self) -> str | None:
        if self._growth.size > GROWTH_MIB << 20:
            return f"{TOO_AMBIGUOUS} (it took over {GROWTH_MIB} MiB)"
        return reason(self._matcher.get_error()) if self._matcher.is_error() else None

    def mask(self, logits: Tensor) -> None:
        self._look_ahead()
        barred = np.ones(len(logits), np.bool_)
        if self._forced:
            barred[self._forced[0] : self._forced[0] + 1] = False
        elif self._allowed is not None:
            barred = ~self._allowed[: len(logits)]
        if not (self.error or barred.all()):
            logits.masked_fill_(torch.from_numpy(barred).to(logits.device), -torch.inf)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._forced = self._forced[1:] if self._forced[:1] == [token] else []
        self._recent, self._allowed = [token], None

    def _look_ahead(self) -> None:
        if self._forced or self._allowed is not None:
            return
        with self._growth.measured():
            self._allowed = self._tokens.allowed(self._matcher)
            forced = self._tokens.forced(self._matcher, self._allowed, self._recent)
        if forced:
            self._forced = forced[: self._matcher.validate_tokens(forced)]

    def accepts(self, text: str) -> bool:
        """Whether `text` is a whole answer."""
        matcher, tokens = self._matcher.deep_copy(), self._tokens.tokenizer.tokenize_str(text)
        for start in range(0, len(tokens), _JUDGED):
            matcher.compute_bitmask()  # which renews the lexer's fuel
            if not matcher.consume_tokens(tokens[start : start + _JUDGED]):
                return False
        return matcher.is_accepting()

    def allowed(self, tree: Tree) -> list[int]:
        """The nodes whose path from the root the grammar allows, apart from its prompt tokens."""
        kept = {ROOT}
        for node, parent in enumerate(() if self._matcher.is_stopped() else tree.parents):
            path = [tree.tokens[n] for n in tree.path(node) if tree.tokens[n] >= 0]
            if parent in kept and self._matcher.validate_tokens(path) == len(path):
                kept.add(node)
        return sorted(kept - {ROOT})

    def force(self, tree: Tree) -> Tree:
        self._look_ahead()
        ended, end = self._matcher.is_stopped(), self._tokens.tokenizer.eos_token
        forced = [end] if ended else self._forced[:_MOST_FORCED]
        if not forced:
            return tree
        chain = Tree(forced, list(range(ROOT, len(forced) - 1)), [1.0] * len(forced))
        if len(known := tree.follow(forced)) == len(forced):
            renamed = {known[-1]: len(forced) - 1}
            for node, parent in enumerate(tree.parents):
                if parent in renamed:
                    renamed[node] = chain.add(
                        renamed[parent], tree.tokens[node], tree.chances[node]
                    )
        chain.probes = set(range(len(chain)))  # they say nothing of the drafter
        return chain


class Grammars:
    """Compiles for one target. Any thread may call it."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @cached_property
    def _tokens(self) -> _Tokens:
        return _Tokens(self._source)

    def vocabulary(self) -> Vocabulary:
        """The target's vocabulary for llguidance. The first call can take a second."""
        return self._tokens.vocabulary

    def compile(self, rule: str) -> CompiledGrammar:
        """Nothing limits this call, so a client's rule must have passed `Sandbox` first."""
        return CompiledGrammar(new_matcher(self._tokens.tokenizer, rule), self._tokens)
