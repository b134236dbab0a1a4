"""Every setting, and how YAML files, flags and `--set` combine. Importing this is cheap."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from draftloop.errors import UserError
from draftloop.settings import Settings

Text = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Budget = Annotated[int, Field(ge=0, le=256)]


class EngineConfig(Settings):
    device: str = "auto"
    tuned: bool = True
    threads: PositiveInt | None = None
    budget: Budget | None = None
    max_requests: PositiveInt = 32
    prefill_rows: PositiveInt = 256
    kv_gib: PositiveFloat = 4.0


class RegistryConfig(Settings):
    uri: Text | None = Field(default_factory=lambda: os.environ.get("MLFLOW_TRACKING_URI") or None)


class DistillConfig(Settings):
    prompts: Text | None = None
    limit: PositiveInt | None = None
    max_tokens: int = Field(default=256, ge=2)
    temperature: NonNegativeFloat = 0.0
    held_out: float = Field(default=0.04, gt=0, lt=1)
    lesson_cache_gib: NonNegativeFloat = 20.0


class TrainingConfig(Settings):
    kind: str = "eagle3"
    options: dict[str, Any] = Field(default_factory=dict)
    epochs: PositiveInt = 2
    batch_size: PositiveInt = 4
    learning_rate: PositiveFloat = 3e-3
    seed: int = Field(default=0, ge=0)
    checkpoint_seconds: NonNegativeFloat = 60.0


class BenchConfig(Settings):
    prompts: Text | None = None
    drafters: list[Text] = Field(default=["champion"])
    limit: PositiveInt = 20
    max_tokens: int = Field(default=128, ge=2)
    concurrency: PositiveInt = 1


class ServeConfig(Settings):
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=1, le=65535)
    replicas: Text = "1"
    poll_seconds: PositiveFloat = 2.0

    @field_validator("replicas")
    @classmethod
    def _count_or_range(cls, value: str) -> str:
        found = re.fullmatch(r"([1-9]\d*)(?::(\d+))?", value)
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise ValueError("give N or MIN:MAX, with 1 <= MIN <= MAX")
        return value

    @property
    def replica_range(self) -> tuple[int, int]:
        counts = self.replicas.split(":")
        return int(counts[0]), int(counts[-1])


class Config(Settings):
    home: Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())] = Field(
        default_factory=lambda: Path(os.environ.get("DRAFTLOOP_HOME") or "~/.draftloop"),
        validate_default=True,
    )
    target: Text | None = None
    route: Text = Field(default="default", pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")
    drafter: Text = "champion"
    steps: list[Literal["distill", "bench", "serve"]] = Field(default_factory=list)
    engine: EngineConfig = EngineConfig()
    registry: RegistryConfig = Field(default_factory=RegistryConfig)
    distill: DistillConfig = DistillConfig()
    training: TrainingConfig = TrainingConfig()
    bench: BenchConfig = BenchConfig()
    serve: ServeConfig = ServeConfig()

    def need_target(self) -> str:
        if self.target is None:
            raise UserError("No model was named. Pass --target, with a hub name or a folder.")
        return self.target


def load_config(
    files: Sequence[str | Path] = (), overrides: Mapping[str, Any] | None = None
) -> Config:
    """Later files win over earlier ones, and `overrides`, by dotted key, win over all."""
    values: dict[str, Any] = {}
    for file in files:
        values = _merged(values, _read(Path(file)))
    for key, value in (overrides or {}).items():
        for part in reversed(key.split(".")):
            value = {part: value}
        values = _merged(values, value)
    return Config.checked(values)


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were passed. One that was left out must not hide a file's value."""
    return {key: value for key, value in flags.items() if value is not None}


def parse_assignment(text: str) -> tuple[str, Any]:
    """`a.b=c`. Lists, mappings and null are YAML. Other values are read as the key's own type."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise UserError(f"--set {text}: write it as key=value.")
    try:
        return key, _parse(value) if value.startswith(("[", "{")) or value == "null" else value
    except yaml.YAMLError as error:
        raise UserError(f"--set {text}: the value is not valid YAML.") from error


class _Loader(yaml.SafeLoader):
    """Leaves whole numbers as text, for each setting to read: to YAML, 1:4 is 64 and 010 is 8."""


_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: node.value)


def _parse(text: str | bytes) -> Any:
    return yaml.load(text, _Loader)


def _read(path: Path) -> dict[str, Any]:
    try:
        values = _parse(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path}: not valid YAML: {error}") from error
    if not isinstance(values, dict | None):
        raise UserError(f"{path}: expected a mapping of settings.")
    return values or {}


def _merged(base: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in update.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both else value
    return merged
