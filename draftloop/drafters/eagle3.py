"""EAGLE-3 (Li et al., 2025): one decoder layer that continues from the target's own states.

Row t pairs the target's taps at position t with the embedding of token t + 1, and predicts token
t + 2. Deeper in the tree, the layer's previous output stands in for the taps.

Ours differs in two ways. The head is a frozen slice of the target's. And lookup's candidates join
the same softmax: a token of the request's text can be proposed even outside the draft vocabulary,
and `copy_head` learns how far to trust a match of each length.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.drafters.base import Drafter, Lesson, Metrics, Verified
from draftloop.drafters.growth import Growth
from draftloop.drafters.tree import ROOT, Budget, Tree
from draftloop.drafters.unrolled import UnrolledAttention
from draftloop.drafters.vocabulary import Candidates, answer_counts, frequent_tokens
from draftloop.errors import UserError
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.blocks import Attention, Block, FeedForward, Projection, RMSNorm, Shape
from draftloop.models.pages import GrowingCache
from draftloop.models.target import Target
from draftloop.settings import limited

_LONG = 16  # new rows per request


class Layer(Block):
    def __init__(self, shape: Shape, intermediate: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape)
        self.hidden_norm = RMSNorm(shape)
        self.self_attn = Attention(shape.plain(), 2 * shape.hidden)
        self.post_attention_layernorm = RMSNorm(shape)
        self.mlp = FeedForward(shape.hidden, intermediate)

    def project(self, embedding: Tensor, feature: Tensor) -> Tensor:
        joined = torch.cat([self.input_layernorm(embedding), self.hidden_norm(feature)], 1)
        return self.self_attn.qkv(joined)

    def finish(self, attended: Tensor, feature: Tensor) -> Tensor:
        x = self.self_attn.out(attended, feature)
        return self.mlp(self.post_attention_layernorm(x), x)


@dataclass
class State:
    text: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    pages: list[int] = field(default_factory=list)
    output: Tensor = field(init=False)  # [hidden], of the newest row


@dataclass
class Search:
    """A request's growing tree, with the KV offsets and output of each expanded node."""

    state: State
    growth: Growth
    branches: dict[int, list[int]]
    outputs: dict[int, Tensor]


class Eagle3(Drafter):
    class Config(Drafter.Config):
        taps: tuple[int, ...] | None = None  # None: chosen from the target's depth
        vocab_size: int = limited(default=32000, gt=0)  # at most; a checkpoint holds the real size
        vocab_coverage: float = limited(default=0.97, gt=0, le=1)  # of the answers' tokens
        mlp_ratio: int = limited(default=1, gt=0)  # the MLP's width, in hidden sizes
        longest_match: int = limited(default=6, gt=0)
        unroll: int = limited(default=3, gt=0)  # draft steps trained
        unroll_decay: float = limited(default=0.8, gt=0)
        teacher_temperature: float = limited(default=0.5, gt=0)  # much traffic is greedy
        min_gain: float = limited(default=0.1, ge=0)  # tokens that another pass must promise

    kind = "eagle3"
    trainable = True
    d2t: Tensor
    t2d: Tensor
    tap_scale: Tensor
    rotations: Tensor

    def __init__(self, target: Target, config: Config | None = None) -> None:
        super().__init__(target, config)
        shape = target.shape
        self.taps = self.taps_for(shape, self.config)
        features, size = len(self.taps) * shape.hidden, min(self.config.vocab_size, shape.vocab)
        self.fc = nn.Linear(features, shape.hidden, bias=False)
        self.midlayer = Layer(shape, self.config.mlp_ratio * shape.hidden)
        self.norm = RMSNorm(shape)
        self.lm_head = nn.Linear(shape.hidden, size, bias=False).requires_grad_(False)
        self.copy_head = nn.Linear(shape.hidden, self.config.longest_match + 1)
        self.register_buffer("d2t", torch.zeros(size, dtype=torch.int64))
        self.register_buffer("t2d", torch.zeros(shape.vocab, dtype=torch.bool))
        self.register_buffer("tap_scale", torch.ones(features))
        self.register_buffer("rotations", shape.rotations(), persistent=False)
        self.fuse, self.head = Projection(self.fc), Projection(self.lm_head)
        self._cache = GrowingCache(shape, layers=1)
        self._set_vocabulary(torch.arange(size))

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        last = shape.layers
        taps = config.taps or sorted({min(2, last), last // 2, max(0, last - 3)})
        if list(taps) != sorted(set(taps)) or taps[0] < 0 or taps[-1] > last:
            raise UserError(f"taps: give ascending layer boundaries from 0 to {last}, not {taps}.")
        return tuple(taps)

    def _set_vocabulary(self, tokens: Tensor) -> None:
        self._vocabulary = tokens.cpu().numpy()
        self.d2t.copy_(tokens - torch.arange(len(tokens)))
        self.t2d.zero_()[tokens] = True
        self.lm_head.weight.copy_(self.target.head_weight[tokens])

    def tensors(self) -> dict[str, Tensor]:
        # Other engines apply `fc` to raw taps. The scales are powers of two, so folding is exact.
        return self.state_dict() | {"fc.weight": self.fc.weight.detach() * self.tap_scale}

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        self.load_state_dict(tensors | {"fc.weight": tensors["fc.weight"] / tensors["tap_scale"]})
        self._vocabulary = self.d2t.cpu().numpy() + np.arange(len(self.d2t))
        if not np.array_equal(self._vocabulary, self.t2d.cpu().numpy().nonzero()[0]):
            raise ValueError("its d2t and t2d name different tokens")

    def _features(self, taps: Tensor) -> Tensor:
        # Lessons hold bfloat16. Rounding here too gives serving the very inputs of training.
        return self.fuse(taps.flatten(1).bfloat16().to(self.tap_scale) * self.tap_scale)

    def _project(self, tokens: Sequence[int], features: Tensor) -> Tensor:
        embedded = self.target.embedding[list(tokens)].to(self.tap_scale)
        return self.midlayer.project(embedded, features)

    def _candidates(self, texts: Sequence[np.ndarray]) -> Candidates:
        return Candidates(texts, self._vocabulary, self.config.longest_match, self.d2t.device)

    def _score(self, outputs: Tensor, groups: Sequence[tuple[Candidates, int]]) -> list[Tensor]:
        """Logits for each group, which has that many of its candidates' last rows."""
        hidden = self.norm(outputs)
        sizes = [size for _, size in groups]
        parts = (x.split(sizes) for x in (self.head(hidden), hidden, self.copy_head(hidden)))
        return [
            candidates.favour(candidates.logits(common, own, self.target.head_weight), bonuses)
            for (candidates, _), common, own, bonuses in zip(groups, *parts, strict=True)
        ]

    # Drafting

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self.copy_head.to(kernels.device, kernels.dtype)
        self.tap_scale = self.tap_scale.to(kernels.device, kernels.dtype)
        self.d2t, self.rotations = self.d2t.to(kernels.device), self.rotations.to(kernels.device)

    def new_state(self) -> State:
        return State()

    def release(self, state: State) -> None:
        self._cache.pool.release(state.pages)

    def observe(self, states: Sequence[State], verified: Sequence[Verified]) -> None:
        tokens, segments = [], []
        for state, news in zip(states, verified, strict=True):
            state.text, end = np.array(news.text), len(news.text) - 1
            self._cache.extend(state.pages, end, self.kernels)
            tokens += news.text[-len(news.taps) :]
            segments.append(Segment(state.pages, range(end - len(news.taps), end)))
        features = self._features(torch.cat([news.taps for news in verified]))
        last = (np.cumsum([len(news.taps) for news in verified]) - 1).tolist()
        qkv = self._project(tokens, features)
        if len(tokens) > _LONG * len(states):
            # Only the last rows' outputs are used. The others just have to store their KV.
            self._attend(qkv, segments, window=1)
            attended = self._attend(qkv[last], [Segment(s.pages, s.text[-1:]) for s in segments])
        else:
            attended = self._attend(qkv, segments)[last]
        outputs = self.midlayer.finish(attended, features[last])
        for state, output in zip(states, outputs, strict=True):
            state.output = output

    def propose(self, states: Sequence[State], budgets: Sequence[Budget]) -> list[Tree]:
        tuning = self.config.min_gain, self.config.teacher_temperature
        searches = [
            Search(state, Growth(budget, *tuning), {ROOT: []}, {ROOT: state.output})
            for state, budget in zip(states, budgets, strict=True)
        ]
        growing = [search for search in searches if search.growth.frontier]
        while growing:
            self._add_children(growing)
            if growing := [search for search in growing if search.growth.frontier]:
                self._run_frontier(growing)
        return [search.growth.result() for search in searches]

    def _add_children(self, searches: list[Search]) -> None:
        outputs, groups = [], []
        for search in searches:
            tree, frontier = search.growth.tree, search.growth.frontier
            outputs += [search.outputs[node] for node in frontier]
            paths = (np.array([tree.tokens[n] for n in tree.path(node)], int) for node in frontier)
            texts = [np.concatenate([search.state.text, path]) for path in paths]
            groups.append((self._candidates(texts), len(texts)))
        scores = self._score(torch.stack(outputs), groups)
        for search, (candidates, _), logits in zip(searches, groups, scores, strict=True):
            count = min(search.growth.width, len(self._vocabulary))
            shares, columns = logits.float().softmax(1).topk(count)
            search.growth.extend(candidates.tokens[columns.tolist()].tolist(), shares.tolist())

    def _run_frontier(self, searches: list[Search]) -> None:
        tokens, inputs, segments = [], [], []
        for search in searches:
            tree, frontier = search.growth.tree, search.growth.frontier
            end, branches = len(search.state.text) - 1, search.branches
            for node in frontier:
                branches[node] = [*branches[tree.parents[node]], end + len(branches) - 1]
                tokens.append(tree.tokens[node])
                inputs.append(search.outputs[tree.parents[node]])
            pages = search.state.pages
            self._cache.extend(pages, end + len(branches), self.kernels)
            segments.append(Segment(pages, range(end, end), [branches[node] for node in frontier]))
        features = torch.stack(inputs)
        attended = self._attend(self._project(tokens, features), segments)
        outputs = iter(self.midlayer.finish(attended, features))
        for search in searches:
            search.outputs.update(zip(search.growth.frontier, outputs, strict=False))

    def _attend(self, qkv: Tensor, segments: list[Segment], window: int = 0) -> Tensor:
        rows = Rows.of(segments, qkv.device)
        return self.kernels.attend(qkv, self.rotations, self._cache.tensor[0], rows, window)

    # Training

    @classmethod
    def untrained(cls, target: Target, config: Config, lessons: Iterable[Lesson]) -> Self:
        counts = answer_counts(lessons, target.shape.vocab)
        tokens = frequent_tokens(counts, config.vocab_coverage, config.vocab_size)
        drafter = cls(
            target, replace(config, vocab_size=len(tokens), taps=cls.taps_for(target.shape, config))
        )
        with torch.no_grad():
            drafter._set_vocabulary(tokens)
            # Tap channels differ in size by orders of magnitude, which no learning rate suits.
            taps = [lesson.taps[lesson.prompt_length - 1 :] for lesson in islice(lessons, 32)]
            size = torch.cat(taps).flatten(1).float().square().mean(0).sqrt().clamp(min=1e-6)
            drafter.tap_scale.copy_(torch.exp2(-size.log2().round()))
            # A quarter of the target's gain: a drafter that starts out sure learns more slowly.
            drafter.norm.weight.copy_(target.final_gain / 4)
            drafter.copy_head.weight.zero_()
            drafter.copy_head.bias.copy_(torch.linspace(1, 5, config.longest_match + 1))
        return drafter

    @torch.no_grad()
    def continued(self, config: Config, lessons: Iterable[Lesson]) -> Self:
        """It keeps its vocabulary, and adds to it. The head is frozen, so nothing else changes."""
        counts = answer_counts(lessons, self.target.shape.vocab)
        wanted = frequent_tokens(counts, config.vocab_coverage, config.vocab_size)
        wanted = wanted[~self.t2d.cpu()[wanted] & (counts[wanted] > 0)]
        room = max(0, config.vocab_size - len(self._vocabulary))
        added = wanted[counts[wanted].argsort(descending=True, stable=True)[:room]]
        tokens = torch.cat([torch.from_numpy(self._vocabulary), added]).sort().values
        copy = type(self)(self.target, replace(self.config, vocab_size=len(tokens)))
        copy._set_vocabulary(tokens)
        rows = {name: copy.state_dict()[name] for name in ("lm_head.weight", "d2t", "t2d")}
        copy.load_state_dict(self.state_dict() | rows)
        return copy

    def forward(self, lessons: Sequence[Lesson], focus: float = 0.0) -> tuple[Tensor, Metrics]:
        """Cross-entropy to the target's distribution, over every unrolled step."""
        candidates = [self.answer_candidates(lesson) for lesson in lessons]
        with torch.no_grad():
            teachers = [self._teacher(*pair) for pair in zip(lessons, candidates, strict=True)]
        losses, metrics = [], {}
        for step, scores in enumerate(self.unroll(lessons, candidates)):
            pairs = [(logits, p[step:]) for logits, p in zip(scores, teachers, strict=True)]
            each = torch.cat([F.cross_entropy(logits, p, reduction="none") for logits, p in pairs])
            right = torch.cat([logits.max(1).indices == p.max(1).indices for logits, p in pairs])
            shares = 1 - focus * right
            losses.append(each @ shares / shares.sum().clamp(min=1))
            metrics[f"accuracy_{step + 1}"] = float(right.sum()) / max(1, len(right))
        weights = self.config.unroll_decay ** torch.arange(len(losses), device=self.d2t.device)
        return torch.stack(losses) @ weights / weights.sum(), metrics

    def answer_candidates(self, lesson: Lesson) -> Candidates:
        """One row for each answer token after the first, which the prefill gives."""
        text = np.array(lesson.text)
        return self._candidates([text[:end] for end in range(lesson.prompt_length + 1, len(text))])

    def _teacher(self, lesson: Lesson, candidates: Candidates) -> Tensor:
        hidden = lesson.hidden[1:].to(self.tap_scale)
        logits = candidates.logits(self.head(hidden), hidden, self.target.head_weight)
        no_bonus = hidden.new_zeros(len(hidden), self.config.longest_match + 1)
        return (candidates.favour(logits, no_bonus) / self.config.teacher_temperature).softmax(1)

    def unroll(
        self, lessons: Sequence[Lesson], candidates: Sequence[Candidates]
    ) -> list[list[Tensor]]:
        """Logits by step and lesson, as drafting would give them along the true answer.

        Row i of step s drafts from answer token i, s tokens deep, and predicts token i + s + 1.
        """
        features = self._features(torch.cat([lesson.taps for lesson in lessons]))
        inputs = features.split([len(lesson.taps) for lesson in lessons])
        contexts = [UnrolledAttention(self.target.shape, self.rotations) for _ in lessons]
        steps = []
        for step in range(self.config.unroll):
            tokens, sizes = [], [max(0, len(lesson.hidden) - 1 - step) for lesson in lessons]
            starts = [0 if step == 0 else lesson.prompt_length - 1 + step for lesson in lessons]
            inputs = [x[: -1 if step == 0 else size] for x, size in zip(inputs, sizes, strict=True)]
            for lesson, start, x in zip(lessons, starts, inputs, strict=True):
                tokens += lesson.text[start + 1 : start + 1 + len(x)]
            qkv = self._project(tokens, torch.cat(inputs))
            parts = zip(contexts, qkv.split([len(x) for x in inputs]), starts, sizes, strict=True)
            attended = [context.step(part, start, size) for context, part, start, size in parts]
            residuals = [x[len(x) - size :] for x, size in zip(inputs, sizes, strict=True)]
            outputs = self.midlayer.finish(torch.cat(attended), torch.cat(residuals))
            steps.append(self._score(outputs, list(zip(candidates, sizes, strict=True))))
            inputs = outputs.split(sizes)
        return steps
