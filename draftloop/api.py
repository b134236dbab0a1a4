"""The public functions. Heavy imports wait until one is called."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from draftloop.bench.rows import Row
    from draftloop.config import Config
    from draftloop.pipelines.distill import Distilled, Generated
    from draftloop.pipelines.estimate import Estimated
    from draftloop.pipelines.ingest import Ingested
    from draftloop.pipelines.retrain import Retrained
    from draftloop.registry.versions import Version

Name = str | Path | None
Files = str | Path | Sequence[str | Path]
Settings = Mapping[str, Any] | None


def distill(
    target: str | Path | None = None,
    prompts: str | Path | None = None,
    *,
    drafter: str | None = None,
    limit: int | None = None,
    max_tokens: int | None = None,
    route: str | None = None,
    home: str | Path | None = None,
    config: Files = (),
    settings: Mapping[str, Any] | None = None,
) -> "Distilled":
    """Train a drafter on the target's answers to `prompts`, and register it.

    The arguments are the flags of `draftloop distill`. `config` names YAML files, and `settings`
    maps dotted keys to values, as `--set` does. Bad input raises `UserError`.
    """
    from draftloop.pipelines import distill as pipeline

    flags = _prompt_flags("distill", prompts, limit, max_tokens) | {"training.kind": drafter}
    return pipeline.distill(_configure(target, route, home, config, settings, **flags))


def estimate(
    target: str | Path | None = None,
    prompts: str | Path | None = None,
    *,
    concurrency: int | Sequence[int] | None = None,
    upstream: str | None = None,
    drafter: str | None = None,
    limit: int | None = None,
    max_tokens: int | None = None,
    route: str | None = None,
    home: str | Path | None = None,
    config: Files = (),
    settings: Mapping[str, Any] | None = None,
) -> "Estimated":
    """Forecast what `distill` would gain and take, from a sample. Nothing is registered."""
    from draftloop.pipelines import estimate as pipeline

    flags = _prompt_flags("distill", prompts, limit, max_tokens) | {
        "training.kind": drafter,
        "estimate.concurrency": [concurrency] if isinstance(concurrency, int) else concurrency,
        "backend.upstreams": None if upstream is None else [upstream],
    }
    return pipeline.estimate(_configure(target, route, home, config, settings, **flags))


def ingest(
    logs: Files,
    target: str | Path | None = None,
    *,
    models: str | Sequence[str] = (),
    route: str | None = None,
    home: str | Path | None = None,
    config: Files = (),
    settings: Mapping[str, Any] | None = None,
) -> "Ingested":
    """Store request logs as captured traffic. `models` are the target's names in them."""
    from draftloop.pipelines import ingest as pipeline

    names = [str(x) for x in ([logs] if isinstance(logs, str | Path) else logs)]
    aliases = [models] if isinstance(models, str) else models
    return pipeline.ingest(_configure(target, route, home, config, settings), names, aliases)


def retrain(
    target: str | Path | None = None,
    *,
    route: str | None = None,
    home: str | Path | None = None,
    config: Files = (),
    settings: Mapping[str, Any] | None = None,
) -> "Retrained":
    """Retrain once on captured traffic. A version that passes the gate becomes the challenger."""
    from draftloop.pipelines import learner

    return learner.retrain(_configure(target, route, home, config, settings))


def generate_traces(
    target: str | Path | None = None,
    prompts: str | Path | None = None,
    *,
    limit: int | None = None,
    max_tokens: int | None = None,
    route: str | None = None,
    home: str | Path | None = None,
    config: Files = (),
    settings: Mapping[str, Any] | None = None,
) -> "Generated":
    """Generate the target's answers only. `distill`, given the same arguments, then reuses them."""
    from draftloop.pipelines.distill import generate_only

    flags = _prompt_flags("distill", prompts, limit, max_tokens)
    return generate_only(_configure(target, route, home, config, settings, **flags))


def bench(
    target: str | Path | None = None,
    prompts: str | Path | None = None,
    *,
    drafters: Sequence[str] | None = None,
    limit: int | None = None,
    max_tokens: int | None = None,
    route: str | None = None,
    home: str | Path | None = None,
    config: Files = (),
    settings: Mapping[str, Any] | None = None,
) -> list["Row"]:
    """Measure plain decoding and each drafter. Returns their rows, with plain decoding first."""
    from draftloop.bench import run as benchmark

    flags = _prompt_flags("bench", prompts, limit, max_tokens) | {"bench.drafters": drafters}
    return benchmark.bench(_configure(target, route, home, config, settings, **flags))


def promote(
    version: int,
    target: str | Path | None = None,
    *,
    pin: bool = False,
    route: str | None = None,
    home: str | Path | None = None,
    config: Files = (),
    settings: Mapping[str, Any] | None = None,
) -> "Version":
    """Check a version, and make it the champion."""
    from draftloop.rollout import promotion

    return promotion.promote(_configure(target, route, home, config, settings), version, pin)


def _configure(
    target: Name, route: Name, home: Name, files: Files, settings: Settings, **flags: Any
) -> "Config":
    """Load the config and, as every command does first, delete the traffic that has expired."""
    from draftloop.config import load_arguments
    from draftloop.pipelines.retention import expire

    flags |= {"target": target and str(target), "route": route, "home": home}
    expire(config := load_arguments(flags, files, settings))
    return config


def _prompt_flags(
    group: str, prompts: Name, limit: int | None, max_tokens: int | None
) -> dict[str, Any]:
    values = {"prompts": prompts and str(prompts), "limit": limit, "max_tokens": max_tokens}
    return {f"{group}.{key}": value for key, value in values.items()}
