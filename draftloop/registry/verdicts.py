"""What the quality gate found for each relaxed rule, kept as tags of the route's model."""

import hashlib
from contextlib import suppress
from dataclasses import asdict
from typing import Literal

from pydantic import BaseModel, ValidationError

from draftloop.drafters.base import Drafter
from draftloop.engine.config import EngineConfig
from draftloop.models.source import Source
from draftloop.registry.versions import Route

_TAG = "quality."


class Verdict(BaseModel, frozen=True):
    """It holds for one target, drafter, rule and temperature. A later one for those replaces it."""

    format: Literal[1] = 1
    target: str  # as `target_key` gives it
    drafter: str  # as `drafter_key` gives it
    rule: str  # with all its options
    temperature: float
    digest: str | None  # of the rule's own weights
    passed: bool
    check: str
    prompts: int
    loss: float
    bound: float
    most_loss: float
    confidence: float
    created: float


def target_key(source: Source, config: EngineConfig) -> str:
    """Identifies the weights as they are computed with."""
    return f"{source.fingerprint}/{config.dtype}/{config.quantization or 'unquantized'}"


def drafter_key(drafter: Drafter) -> str:
    """Identifies what it drafts, whatever name, folder or version number it was found under."""
    if drafter.digest:
        return f"{drafter.kind}/{drafter.digest}"
    usual, own = asdict(drafter.Config()), asdict(drafter.config)
    return f"{drafter.kind}:" + ",".join(f"{k}={v}" for k, v in own.items() if v != usual[k])


def record(route: Route, verdict: Verdict) -> None:
    subject = verdict.model_dump_json(include={"target", "drafter", "rule", "temperature"})
    name = _TAG + hashlib.sha256(subject.encode()).hexdigest()[:32]
    route.set_tag(name, verdict.model_dump_json())


def verdicts(route: Route) -> list[Verdict]:
    """The route's verdicts, oldest first. One that this release cannot read passes nothing."""
    found = []
    for name, text in route.tags().items():
        if name.startswith(_TAG):
            with suppress(ValidationError):
                found.append(Verdict.model_validate_json(text))
    return sorted(found, key=lambda verdict: verdict.created)
