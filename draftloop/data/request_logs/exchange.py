"""One logged request with one of its answers, whatever the layout that it came in."""

import hashlib
import json
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

from draftloop.chat.messages import Chat, Turn

Prompt = Chat | str | list[int]  # a conversation, a rendered prompt, or token ids


class Reason(StrEnum):
    """Why a request is not stored. These are the keys of `reasons` in `--json`."""

    ALREADY_INGESTED = "already_ingested"
    BAD = "bad"
    FAILED = "failed"
    FORGOTTEN = "forgotten"
    INCOMPLETE_PROMPT = "incomplete_prompt"
    INEXACT = "inexact"
    NO_ANSWER = "no_answer"
    OTHER_MODEL = "other_model"
    OVER_SIZE_BOUND = "over_size_bound"
    REDACTED = "redacted"
    STORE_FALSE = "store_false"
    TOO_LONG = "too_long"


class Skip(Exception):
    """A sound record that holds nothing to store."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


@dataclass(frozen=True)
class Answer:
    said: Turn | str | list[int]  # an assistant's turn, a raw continuation, or token ids
    finished: bool = True  # it ended by itself, and not at a length limit
    stop: str | int | None = None  # the stop string or token that ended it, which servers cut off
    index: int = 0  # among the request's choices
    prompt_tokens: list[int] | None = None  # where the server reported them


@dataclass(frozen=True)
class Exchange:
    prompt: Prompt
    answer: Answer
    response_id: str | None = None
    created: float | None = None
    models: tuple[str, ...] = ()  # every name that the record gives its model, the truest first
    senders: tuple[str, ...] = ()  # every id that it gives its user
    sampling: str = "{}"
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template

    @cached_property
    def text(self) -> str:
        """The prompt and the answer, as JSON that is the same however the log was formatted."""
        return json.dumps([self.prompt, self.answer.said], sort_keys=True, default=vars)

    @cached_property
    def id(self) -> int:
        """The same in every copy of the record. It fits SQLite's integers."""
        facts: list[object] = [self.response_id, self.created, self.answer.index, self.text]
        if not (self.response_id and self.created):  # else two logs of it need not agree on these
            facts += [self.models, self.senders]
        digest = hashlib.sha256(json.dumps(facts).encode()).digest()
        return int.from_bytes(digest[:8]) >> 1
