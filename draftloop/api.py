"""The public functions. Heavy imports wait until one is called."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from draftloop.loop.distill import Distilled
    from draftloop.loop.retrain import Retrained


def distill(
    target: str | Path | None = None,
    prompts: str | Path | None = None,
    *,
    drafter: str | None = None,
    limit: int | None = None,
    max_tokens: int | None = None,
    route: str | None = None,
    home: str | Path | None = None,
    config: str | Path | Sequence[str | Path] = (),
    settings: Mapping[str, Any] | None = None,
) -> "Distilled":
    """Train a drafter on the target's answers to `prompts`, and register it.

    The arguments are the flags of `draftloop distill`. `config` names YAML files, and `settings`
    maps dotted keys to values, as `--set` does. Bad input raises `UserError`.
    """
    from draftloop.config import load_arguments
    from draftloop.loop import distill as pipeline

    flags = {
        "target": target and str(target),
        "distill.prompts": prompts and str(prompts),
        "training.kind": drafter,
        "distill.limit": limit,
        "distill.max_tokens": max_tokens,
        "route": route,
        "home": home,
    }
    return pipeline.distill(load_arguments(flags, config, settings))


def retrain(
    target: str | Path | None = None,
    *,
    route: str | None = None,
    home: str | Path | None = None,
    config: str | Path | Sequence[str | Path] = (),
    settings: Mapping[str, Any] | None = None,
) -> "Retrained":
    """One cycle on captured traffic. A version that passes the gate becomes the challenger."""
    from draftloop.config import load_arguments
    from draftloop.loop import learner

    flags = {"target": target and str(target), "route": route, "home": home}
    return learner.retrain(load_arguments(flags, config, settings))
