"""A request's sampling options, and the limits on them."""

from dataclasses import field
from functools import cached_property

import numpy as np

from draftloop.drafters.settings import Settings, limited
from draftloop.errors import RequestError
from draftloop.kernels.sampling import MOST_LOGPROBS

_LONGEST_STOP = 1000
_STRONGEST_BIAS = 100


class Sampling(Settings):
    max_tokens: int | None = limited(default=None, ge=0)  # None: until the context is full
    min_tokens: int = limited(default=0, ge=0)
    temperature: float = limited(default=0.0, ge=0)  # 0: greedy
    top_k: int = limited(default=0, ge=0)  # 0: no limit
    top_p: float = limited(default=1.0, ge=0, le=1)  # 0: greedy
    min_p: float = limited(default=0.0, ge=0, le=1)
    seed: int | None = None
    frequency_penalty: float = limited(default=0.0, ge=-2, le=2)
    presence_penalty: float = limited(default=0.0, ge=-2, le=2)
    repetition_penalty: float = limited(default=1.0, ge=0.01, le=100)
    logit_bias: dict[int, float] = field(default_factory=dict)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stop: tuple[str, ...] = limited(default=(), max_length=64)
    stop_token_ids: tuple[int, ...] = limited(default=(), max_length=1024)
    n: int = limited(default=1, ge=1, le=128)
    logprobs: int | None = limited(default=None, ge=0, le=MOST_LOGPROBS)  # alternatives to list
    prompt_logprobs: int | None = limited(default=None, ge=0, le=MOST_LOGPROBS)

    _refusal = staticmethod(RequestError)

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5 or not self.top_p  # a smaller divisor could overflow

    @cached_property
    def adjusts(self) -> bool:
        """Whether a bias, a penalty or `min_tokens` changes the logits."""
        penalties = self.frequency_penalty, self.presence_penalty, self.repetition_penalty - 1
        return bool(self.logit_bias or self.min_tokens or any(penalties))

    @cached_property
    def plain(self) -> bool:
        """Whether all that it wants of the logits is their argmax."""
        return self.greedy and not self.adjusts and self.logprobs is None

    @cached_property
    def bias_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """`logit_bias`'s tokens and values. The `n` answers of a call convert them once."""
        return np.array(list(self.logit_bias)), np.array(list(self.logit_bias.values()), np.float32)

    def columns(self, prompt_length: int) -> np.ndarray:
        """The options as a row of `Samplers.options`."""
        shaping = (
            0 if self.greedy else self.temperature,
            min(self.top_k, 2**30),
            self.top_p,
            self.min_p,
        )
        penalties = self.repetition_penalty, self.frequency_penalty, self.presence_penalty
        rest = prompt_length + self.min_tokens, self.logprobs is not None
        return np.array([*shaping, self.adjusts, *penalties, *rest], np.float64)

    def end_tokens(self, of_the_model: frozenset[int]) -> frozenset[int]:
        return frozenset(self.stop_token_ids) | (frozenset() if self.ignore_eos else of_the_model)

    def check_against(self, vocab: int, end_tokens: frozenset[int], longest: int) -> None:
        """Enforce the limits that depend on the model, the prompt or other options."""
        for name, tokens in (
            ("logit_bias", self.logit_bias),
            ("stop_token_ids", self.stop_token_ids),
        ):
            if not all(0 <= token < vocab for token in tokens):
                raise _refused(name, f"token ids must be from 0 to {vocab - 1}")
        if not all(abs(bias) <= _STRONGEST_BIAS for bias in self.logit_bias.values()):
            raise _refused(
                "logit_bias", f"values must be from -{_STRONGEST_BIAS} to {_STRONGEST_BIAS}"
            )
        if not all(0 < len(stop) <= _LONGEST_STOP for stop in self.stop):
            raise _refused("stop", f"each must have from 1 to {_LONGEST_STOP} characters")
        if self.min_tokens > longest:
            raise _refused("min_tokens", f"this answer can have {longest} tokens at most")
        if self.min_tokens and len(end_tokens) >= vocab:
            raise _refused("min_tokens", "every token would end the answer")


def _refused(option: str, reason: str) -> RequestError:
    return RequestError(f"{option}: {reason}.", option)
