"""One generation, from prompt to finish."""

import secrets
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from draftloop.drafters.base import Checked, Drafter, Nodes, Origin
from draftloop.engine.grammar import Grammar
from draftloop.engine.options import Sampling
from draftloop.kernels.sampling import Scores, noise
from draftloop.models.text import TextStream
from draftloop.models.vision.spans import ImageSpan

if TYPE_CHECKING:
    from draftloop.engine.relaxed.base import RelaxedRule


class Logprob(NamedTuple):
    """A token's log-probability under the target, before any sampling option changes it."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at its position, best first


def logprobs_of(
    scores: Scores, rows: Sequence[int], tokens: Sequence[int], alternatives: int
) -> list[Logprob]:
    """Those rows of `scores`, which scored `tokens`, with that many of the likeliest each."""
    own, top, best = (x[list(rows)].tolist() for x in scores)
    return [
        Logprob(token, own[at], dict(zip(best[at][:alternatives], top[at], strict=False)))
        for at, token in enumerate(tokens)
    ]


@dataclass(eq=False)
class Request:
    text: list[int]  # the prompt, then the answer so far
    sampling: Sampling
    drafter: Drafter | None  # fixed for the request's life, whatever is swapped in meanwhile
    max_length: int  # of `text`
    end_tokens: frozenset[int]
    decode: Callable[[Sequence[int]], str]
    special_tokens: Mapping[int, str] = field(default_factory=dict)  # `decode` leaves them out
    choice: int = 0  # which of the prompt's `n` answers it is
    call: Hashable = None  # the API call that it came in: the scheduler is fair between calls
    origin: Origin = field(default_factory=Origin)
    record: tuple[int, ...] = ()  # boundaries to hand over, in `recorded`, once it has finished
    node_room: int = 0  # if it records, how many more draft nodes it may keep in `nodes`
    chat: bool = False  # its answer is a text of its own, with no leading space from the prompt's
    grammar: Grammar | None = None
    rule: "RelaxedRule | None" = None  # fixed for its life, as the drafter is. None is exact
    images: Sequence[ImageSpan] = ()  # in order. Text comes before the first and after the last

    finish_reason: Literal["stop", "length", "cancelled", "error"] | None = None
    out_of_memory: bool = False  # the cause of its "error", if that is not its grammar
    started: float | None = None  # when its first pass began
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # from its second token on
    recorded: Tensor | None = None  # [len(text) - 1, record, hidden]
    nodes: list[Nodes] = field(default_factory=list)

    arrival: int = 0  # its place in the scheduler's order of arrival
    cached: int = 0  # tokens of `text` whose KV and taps are in `pages`
    reused: int = 0  # tokens of the prompt that it found cached
    pages: list[int] = field(default_factory=list)
    recent_pages: list[int] = field(default_factory=list)  # see `RecentPages`
    junctions: tuple[int, ...] = ()  # counts of pages after which later texts are likely to differ
    page_keys: list[bytes] = field(default_factory=list)
    slot: int = -1  # its row of the device's tables, while it runs
    stay: int = 0  # how often it has left the batch. Results from an earlier stay are dropped
    ahead: int = 0  # the most tokens that the steps in flight can add to `text`

    weight_slot: Any = None  # from which it is drafted for on the device, if it is
    draft_pages: list[int] = field(default_factory=list)  # of that slot's draft KV
    unobserved: int = 0  # at most that many positions lack their draft KV there
    draft_state: Any = None  # what a drafter on the host keeps for it
    observed: int = 0  # positions whose taps `draft_state` has seen
    checked: Checked | None = None  # the last pass, until the drafter has seen it
    prompted: Tensor | None = None  # likewise, as in `Verified`
    drafter_failed: bool = False
    drafted: int = 0
    drafted_steps: int = 0
    batched: int = 0  # the requests in the batch, added up over its steps
    drafting_passes: float = 0.0  # what its drafts cost, in plain passes of the target
    accepted: list[int] = field(default_factory=list)  # drafts kept, per pass after the prefill
    relaxed: int = 0  # drafts that its rule kept in place of the target's own token

    def __post_init__(self) -> None:
        self.prompt_length = len(self.text)
        if self.drafter is None or self.sampling.adjusts:  # no rule looks at a bias or a penalty
            self.rule = None
        self.taps = tuple(sorted({*self.record, *(self.drafter.taps if self.drafter else ())}))
        seed = self.sampling.seed
        self.seed = secrets.randbits(64) if seed is None else seed % 2**64
        self._stops = AnswerText(self) if self.sampling.stop else None

    @property
    def route(self) -> str:
        return self.origin.route

    @property
    def answer(self) -> list[int]:
        return self.text[self.prompt_length :]

    @property
    def decoding(self) -> bool:
        """Whether the prefill is over, so that only the newest token lacks its KV."""
        return self.ahead > 0 or len(self.text) - 1 == self.cached >= self.prompt_length

    @property
    def awaited(self) -> bool:
        """Whether its next launch has to wait for the tokens that are in flight.

        A grammar and a drafter on the host need them, and they may end the answer.
        """
        return self.ahead > 0 and (
            len(self.text) + self.ahead >= self.max_length
            or self.grammar is not None
            or not (self.drafter is None or self.weight_slot or self.drafter_failed)
        )

    @property
    def has_room(self) -> bool:
        return len(self.text) < self.max_length

    @property
    def steps(self) -> int:
        return len(self.accepted)

    @property
    def draft_room(self) -> int:
        """How many more positions fit in the drafter's context."""
        if self.drafter is None or self.drafter_failed:
            return 0
        return max(0, self.drafter.context - len(self.text) - self.ahead)

    @property
    def unscored(self) -> range:
        """The positions whose logits the prompt's logprobs still need."""
        wanted = self.sampling.prompt_logprobs is not None
        return range(len(self.prompt_logprobs), self.prompt_length - 1 if wanted else 0)

    @cached_property
    def noise_key(self) -> int:
        """With a token's position, it fixes the random number that draws the token."""
        if self.sampling.greedy:
            return 0
        sequence = np.random.SeedSequence(self.seed, spawn_key=[self.choice])
        return int(sequence.generate_state(1, np.uint64).view(np.int64)[0])

    def position_noise(self) -> float:
        """The random number in [0, 1) for the next token."""
        return float(noise(np.array([self.noise_key]), np.array([len(self.text)]))[0])

    @cached_property
    def draft_noise(self) -> np.random.Generator:
        """The generator for drawing and judging drafts, independent of `position_noise`."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=[0, 0]))

    def emit_all(self, tokens: list[int]) -> int:
        """Emit tokens until one ends the answer. Returns how many that took."""
        roomy = len(self.text) + len(tokens) < self.max_length
        if roomy and not (self._stops or self.grammar) and self.end_tokens.isdisjoint(tokens):
            self.text += tokens
            return len(tokens)
        for count, token in enumerate(tokens, 1):
            self.emit(token)
            if self.finish_reason:
                return count
        return len(tokens)

    def emit(self, token: int) -> None:
        if not self.has_room:  # it asked only for its prompt to be scored
            self.finish_reason = "length"
            return
        self.text.append(token)
        if self._stops:
            self._stops.read(len(self.text), finished=False)
        if self.grammar and token not in self.end_tokens:
            self.grammar.advance(token)
        if self.grammar and self.grammar.error:
            self.finish_reason = "error"
        elif token in self.end_tokens or (self._stops and self._stops.stopped):
            self.finish_reason = "stop"
        elif not self.has_room:
            self.finish_reason = "length"

    def answer_text(self) -> str:
        return AnswerText(self).read(len(self.text), finished=True)

    def speculation(self) -> dict[str, Any]:
        """What speculation did for this request, as the API reports it."""
        drafter = self.drafter
        relaxed = {"rule": str(self.rule), "relaxed": self.relaxed} if self.rule else {}
        return {
            "drafter": "none" if drafter is None else drafter.kind,
            "version": None if drafter is None else drafter.version,
            "steps": self.steps,
            "drafted": self.drafted,
            "accepted": sum(self.accepted),
            "exact": self.rule is None,
            **relaxed,
        }


class AnswerText:
    """Reads an answer as text, piece by piece, without the token or string that ended it."""

    def __init__(self, request: Request, markers: Collection[str] = ()) -> None:
        """Special tokens that are among `markers` are spelled out, whatever the request says."""
        self._sampling, self._read = request.sampling, request.prompt_length
        self._text, self._end_tokens = request.text, request.end_tokens
        self._special, self._markers = request.special_tokens, markers
        prompt = [] if request.chat else request.text[: request.prompt_length]
        stops, least = self._sampling.stop, self._sampling.min_tokens
        self._stream = TextStream(request.decode, prompt, stops, least)
        self.offsets: list[int] = []  # where each token of the last `read` begins in the answer

    @property
    def stopped(self) -> bool:
        return self._stream.stopped

    def read(self, length: int, finished: bool) -> str:
        """The new text that is final, now that the request's text has `length` tokens."""
        tokens, self._read = self._text[self._read : length], length
        pieces, self.offsets = [], []
        for token in tokens:
            self.offsets.append(self._stream.length)
            if token not in self._end_tokens:
                pieces.append(self._push(token))
        return "".join(pieces) + self._stream.push([], finished)

    def _push(self, token: int) -> str:
        if (spelling := self._special.get(token)) is not None:
            spelled = not self._sampling.skip_special_tokens
            shown = spelled or spelling in self._markers
            searched = spelled or any(spelling in stop for stop in self._sampling.stop)
            if shown or searched:
                return self._stream.push_special(
                    spelling if searched else "", spelling if shown else ""
                )
        return self._stream.push([token])
