"""The record of an answer that every back end produces, for capture, metrics and the access log."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from draftloop.drafters.base import Origin


@dataclass(frozen=True, slots=True)
class Answer:
    origin: Origin
    finish_reason: str | None  # None if its client hung up first
    prompt_length: int
    length: int  # in tokens, without the prompt
    text: list[int] | None  # the prompt, then the answer. None if the back end did not tell
    sampling: Mapping[str, Any]
    drafter: str  # its kind
    version: int | None
    accepted: list[int] | None  # drafts kept, per pass after the prefill. None if it did not tell
    drafted: int = 0
    drafted_steps: int = 0
    averaged: bool = False  # `accepted` has the true length and sum, spread evenly over the steps
    passes: float | None = None  # the decoding time, drafting included, in plain passes
    choice: int = 0  # which of the prompt's `n` answers it is
    reused: int = 0  # tokens of the prompt that were found cached
    concurrency: float | None = None  # the mean number of requests in its steps, itself included
