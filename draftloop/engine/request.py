"""One generation, from prompt to finish."""

import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from draftloop.drafters.base import Drafter
from draftloop.settings import Settings


class Sampling(Settings):
    max_tokens: PositiveInt | None = None  # None: until the context is full
    temperature: NonNegativeFloat = 0.0  # 0: greedy
    top_k: NonNegativeInt = 0  # 0: no limit
    top_p: float = Field(default=1.0, gt=0, le=1)
    seed: int | None = None
    ignore_eos: bool = False


@dataclass(eq=False)
class Request:
    text: list[int]  # the prompt, then the answer so far
    sampling: Sampling
    drafter: Drafter | None  # fixed for the request's life, whatever is swapped in meanwhile
    max_length: int  # of `text`
    finish_reason: Literal["stop", "length", "cancelled"] | None = None

    cached: int = 0  # tokens of `text` whose KV is in `pages`
    pages: list[int] = field(default_factory=list)
    draft_state: Any = None  # None while waiting, and once its drafter has failed

    drafted: int = 0
    accepted: list[int] = field(default_factory=list)  # drafts kept, per pass after the prefill

    def __post_init__(self) -> None:
        self.prompt_length = len(self.text)
        seed = self.sampling.seed
        self.seed = secrets.randbits(64) if seed is None else seed % 2**64

    @property
    def answer(self) -> list[int]:
        return self.text[self.prompt_length :]

    @property
    def decoding(self) -> bool:
        """The prefill is over: only the newest token has yet to be read."""
        return self.cached == len(self.text) - 1 and self.cached >= self.prompt_length

    @property
    def steps(self) -> int:
        return len(self.accepted)

    def emit(self, token: int, end_tokens: frozenset[int]) -> None:
        self.text.append(token)
        if token in end_tokens and not self.sampling.ignore_eos:
            self.finish_reason = "stop"
        elif len(self.text) == self.max_length:
            self.finish_reason = "length"

    def speculation(self) -> dict[str, Any]:
        """What speculation did for this request, as the API reports it."""
        drafter = self.drafter
        return {
            "drafter": "none" if drafter is None else drafter.kind,
            "version": None if drafter is None else drafter.version,
            "steps": self.steps,
            "drafted": self.drafted,
            "accepted": sum(self.accepted),
        }
