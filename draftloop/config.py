"""Every setting, and how YAML files, flags and `--set` combine. Importing this is cheap."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, Field, PositiveInt

from draftloop.drafters.settings import Settings, limited
from draftloop.engine.config import EngineConfig
from draftloop.errors import UserError

Text = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
_PACKAGE = Path(__file__).parent
_SHIPPED = "configs", "pipelines", "training"
DEFAULT_ROUTE = "default"
ROUTE_PATTERN = r"^[a-z0-9][a-z0-9_-]{0,63}$"


class RegistryConfig(Settings):
    uri: Text | None = field(
        default_factory=lambda: os.environ.get("MLFLOW_TRACKING_URI") or None, repr=False
    )


def _like(pattern: str, example: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"write it as {example}")
        return value

    return AfterValidator(check)


_KEYLESS = ", with credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
BUCKET_PATTERN = r"s3://[\w.-]+(/.*)?"


class StorageConfig(Settings):
    uri: Annotated[str, _like(BUCKET_PATTERN, "s3://bucket/prefix" + _KEYLESS)] | None = None
    endpoint: Annotated[str, _like(r"https?://[^@?]+", "http://host:port" + _KEYLESS)] | None = None


_ADDRESS = _like(
    r"auto|[\w.:\[\]-]+:\d{1,5}",
    "auto or the head's host:6379, on a node of the cluster. From elsewhere, use ray job submit",
)


class ClusterConfig(Settings):
    address: Annotated[str, _ADDRESS] | None = None
    autoscales: bool = False
    wait_seconds: float = limited(default=900.0, gt=0)


class StageResources(Settings):
    """What each of a stage's Ray workers asks for. None leaves it to `cluster.resources`."""

    cpus: float | None = limited(default=None, ge=0.01)
    gpus: float | None = limited(default=None, ge=0, le=1)


class ParallelStageResources(StageResources):
    workers: int = limited(default=1, gt=0)


class StagesConfig(Settings):
    generate: ParallelStageResources = ParallelStageResources()
    taps: ParallelStageResources = ParallelStageResources()
    train: ParallelStageResources = ParallelStageResources()
    evaluate: StageResources = StageResources()
    retrain: StageResources = StageResources()
    serve: StageResources = StageResources()


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("Python knows no such text encoding") from None
    return name


class ReadingConfig(Settings):
    column: Text | None = None
    split: Text | None = None
    format: Literal["jsonl", "json", "table", "unquoted", "parquet", "text"] | None = None
    encoding: Annotated[Text, AfterValidator(_known_encoding)] | None = None
    skip_bad: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


class DistillConfig(Settings):
    prompts: Text | None = None
    limit: int | None = limited(default=None, gt=0)
    max_tokens: int = limited(default=256, ge=2)
    temperature: float = limited(default=0.0, ge=0)
    extra_answers: int = limited(default=0, ge=0)
    extra_temperature: float = limited(default=0.7, gt=0)
    keep_answers: bool = False
    held_out: float = limited(default=0.04, gt=0, lt=1)
    own_drafts: int = limited(default=0, ge=0)
    lesson_cache_gib: float = limited(default=20.0, ge=0)


class TrainingConfig(Settings):
    kind: str = "eagle3"
    options: dict[str, Any] = field(default_factory=dict)
    candidates: tuple[str, ...] = limited(
        default=("eagle3", "hydra", "dflash", "medusa", "kangaroo", "lm"), min_length=1
    )
    audition_steps: int = limited(default=60, gt=0)
    epochs: int = limited(default=2, gt=0)
    steps: int | None = limited(default=None, gt=0)
    batch_size: int = limited(default=4, gt=0)
    learning_rate: float | None = limited(default=None, gt=0)
    average: float = limited(default=0.0, ge=0, le=1)
    validation: int = limited(default=0, ge=0)
    seed: int = limited(default=0, ge=0)
    checkpoint_seconds: float = limited(default=60.0, ge=0)
    optimizer: Literal["shampoo", "adamw"] | None = None
    deepspeed: Text | None = None
    stream_taps: bool = False

    def rate_for(self, hidden: int) -> float:
        """The learning rate. A step moves a layer's output in proportion to its `hidden` width.

        It was tuned on widths up to 960, and on none wider.
        """
        return self.learning_rate or min(3e-3, 1.75 / hidden)


class EstimateConfig(Settings):
    concurrency: Annotated[list[Annotated[int, Field(gt=0, le=256)]], Field(min_length=1)] = field(
        default_factory=lambda: [1, 4, 16]
    )
    training: int = limited(default=128, ge=8)
    held_out: int = limited(default=48, ge=4)

    @property
    def prompts(self) -> int:
        return self.training + self.held_out


class BenchConfig(Settings):
    prompts: Text | None = None
    drafters: list[Text] = field(default_factory=lambda: ["champion"])
    limit: int = limited(default=20, gt=0)
    max_tokens: int = limited(default=128, ge=2)
    concurrency: PositiveInt | Annotated[list[PositiveInt], Field(min_length=1)] = 1
    repeats: int = limited(default=2, gt=0)
    temperature: float = limited(default=0.0, ge=0)
    by_category: bool = False
    urls: list[Text] = field(default_factory=list)
    model: Text | None = None
    api_key: Text | None = None
    mlflow: bool = False

    @property
    def concurrencies(self) -> list[int]:
        return self.concurrency if isinstance(self.concurrency, list) else [self.concurrency]


class QualityConfig(Settings):
    """The quality gate of `bench --acceptance`, and the labelling of `judge`."""

    prompts: Text | None = None
    limit: int | None = limited(default=None, gt=0)
    max_tokens: int = limited(default=512, ge=2)
    temperature: float = limited(default=0.0, ge=0)
    check: Text = "number"
    most_loss: float | None = limited(default=None, gt=0, lt=1)
    confidence: float = limited(default=0.95, ge=0.5, lt=1)
    timed: int = limited(default=8, gt=0)
    labels: int = limited(default=8, gt=0)


class CaptureConfig(Settings):
    rate: float = limited(default=1.0, gt=0, le=1)
    retention_days: float = limited(default=7.0, gt=0)
    traces_gib: float = limited(default=1.0, gt=0)
    lessons_gib: float = limited(default=8.0, ge=0)
    flush_seconds: float = limited(default=10.0, gt=0)
    images: bool = False
    branches: bool = False


class LearnConfig(Settings):
    new_tokens: int = limited(default=20000, gt=0)
    period_seconds: float = limited(default=3600.0, gt=0)
    fall: float = limited(default=0.15, gt=0, le=1)
    rise: float = limited(default=0.05, gt=0)
    every_seconds: float | None = limited(default=None, gt=0)
    wait_seconds: float = limited(default=0.0, ge=0)
    poll_seconds: float = limited(default=5.0, gt=0)
    most_traces: int = limited(default=2000, gt=0)
    replay: float = limited(default=1.0, ge=0)
    epochs: int = limited(default=1, gt=0)
    least_traces: int = limited(default=150, ge=0)
    average_steps: int = limited(default=100, ge=0)
    focus: float = limited(default=0.0, ge=0, le=1)
    held_out: float = limited(default=0.2, gt=0, lt=1)
    least_answers: int = limited(default=12, ge=4)
    least_gain: float = limited(default=0.02, ge=0)
    most_forgetting: float = limited(default=0.03, ge=0, le=1)
    canary_share: float = limited(default=0.5, gt=0, le=0.5)
    canary_requests: int = limited(default=32, ge=4)
    watch_share: float = limited(default=0.1, gt=0, le=0.4)
    approval: bool = False
    keep_versions: int = limited(default=20, gt=0)


class ApiKey(Settings):
    key: Text = field(repr=False)
    route: Text | None = limited(default=None, pattern=ROUTE_PATTERN)


def _count_or_range(value: str) -> str:
    found = re.fullmatch(r"([1-9]\d*)(?::(\d+))?", value)
    if not found or int(found[1]) > int(found[2] or found[1]):
        raise ValueError("give N or MIN:MAX, with 1 <= MIN <= MAX")
    return value


class ServeConfig(Settings):
    host: str = "127.0.0.1"
    port: int = limited(default=8000, ge=1, le=65535)
    replicas: Annotated[Text, AfterValidator(_count_or_range)] = "1"
    poll_seconds: float = limited(default=2.0, gt=0)
    capture: bool = False
    learn: bool = False
    keys: list[ApiKey] = field(default_factory=list)
    keys_file: Text | None = None
    generation_config: bool = True
    served_model_name: list[Text] = field(default_factory=list)
    max_queue: int = limited(default=256, ge=0)
    chunk_seconds: float = limited(default=0.05, ge=0)
    stall_seconds: float = limited(default=120.0, gt=0)
    drain_seconds: float = limited(default=600.0, gt=0)
    target_requests: float | None = limited(default=None, gt=0)
    upscale_seconds: float = limited(default=10.0, gt=0)
    downscale_seconds: float = limited(default=300.0, gt=0)

    @property
    def replica_range(self) -> tuple[int, int]:
        counts = self.replicas.split(":")
        return int(counts[0]), int(counts[-1])


UPSTREAM_KEY = "DRAFTLOOP_UPSTREAM_KEY"  # a variable, so that no config or run ever holds the key


def _server_root(url: str) -> str:
    """A server's address, without the `/v1` that OpenAI's clients are given."""
    if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
        raise ValueError(f"write it as http://host:port, with any key in {UPSTREAM_KEY}")
    return url.rstrip("/").removesuffix("/v1")


ServerUrl = Annotated[str, AfterValidator(_server_root)]


class BackendConfig(Settings):
    """What generates text: our engine, a vLLM in each replica, or the user's own servers."""

    kind: Literal["native", "vllm"] = "native"
    upstreams: list[ServerUrl] = field(default_factory=list)
    extractor: ServerUrl | None = None
    python: Text | None = None
    args: list[Text] = field(default_factory=list)
    start_seconds: float = limited(default=900.0, gt=0)
    turn_seconds: float = limited(default=60.0, gt=0)

    @property
    def native(self) -> bool:
        return self.kind == "native" and not self.upstreams


def _absolute(path: Path) -> Path:
    return path.expanduser().resolve()


def default_home() -> Path:
    return _absolute(Path(os.environ.get("DRAFTLOOP_HOME") or "~/.draftloop"))


class Locations(Settings):
    """Where state is kept: the home, and any bucket and MLflow server that nodes share."""

    home: Path
    storage: StorageConfig
    registry: RegistryConfig


class Config(Settings):
    """Every setting. Entry points take it, and hand each part the groups that it uses."""

    home: Annotated[Path, AfterValidator(_absolute)] = field(default_factory=default_home)
    target: Text | None = None
    revision: Text | None = None
    route: Text = limited(default=DEFAULT_ROUTE, pattern=ROUTE_PATTERN)
    drafter: Text = "champion"
    steps: list[Literal["distill", "bench", "retrain", "serve"]] = field(default_factory=list)
    engine: EngineConfig = EngineConfig()
    registry: RegistryConfig = field(default_factory=RegistryConfig)
    storage: StorageConfig = StorageConfig()
    cluster: ClusterConfig = ClusterConfig()
    stages: StagesConfig = StagesConfig()
    reading: ReadingConfig = ReadingConfig()
    distill: DistillConfig = DistillConfig()
    training: TrainingConfig = TrainingConfig()
    estimate: EstimateConfig = EstimateConfig()
    bench: BenchConfig = BenchConfig()
    quality: QualityConfig = QualityConfig()
    serve: ServeConfig = ServeConfig()
    backend: BackendConfig = BackendConfig()
    capture: CaptureConfig = CaptureConfig()
    learn: LearnConfig = LearnConfig()

    def need_target(self) -> str:
        if self.target is None:
            raise UserError("No model was named. Pass --target, with a hub name or a folder.")
        return self.target

    @property
    def relaxed_routes(self) -> dict[str, str]:
        """The relaxed rule of each route that has one. A rule that names no route is `route`'s."""
        given = self.engine.acceptance
        rules = given if isinstance(given, dict) else {self.route: given}
        return {route: rule for route, rule in rules.items() if rule != "exact"}

    @property
    def streams_taps(self) -> bool:
        """Whether hidden states are computed as training needs them, and never stored."""
        return self.training.stream_taps or self.storage.uri is not None

    @property
    def delegates(self) -> bool:
        """Whether work that needs one process runs on a node of the cluster, and not here.

        Jobs and RAY_ADDRESS name a cluster too, but only shared storage says it has other nodes.
        """
        return bool(self.cluster.address or (os.environ.get("RAY_ADDRESS") and self.storage.uri))

    @property
    def locations(self) -> Locations:
        return Locations(home=self.home, storage=self.storage, registry=self.registry)

    @property
    def model_folders(self) -> dict[Path, str]:
        """The local folders that are named as a target or a drafter, each with its setting."""
        named = [("target", self.target), ("drafter", self.drafter)]
        named += [("bench.drafters", name) for name in self.bench.drafters]
        paths = {Path(name).expanduser().resolve(): key for key, name in named if name}
        return {path: key for path, key in paths.items() if path.is_dir()}


def target_name(target: str) -> str:
    """A hub name as it is, and a folder as its absolute path, so that it has one name anywhere."""
    path = Path(target).expanduser()
    return str(path.resolve()) if path.is_dir() else target


def load_config(
    files: Sequence[str | Path] = (), overrides: Mapping[str, Any] | None = None
) -> Config:
    """Later files win over earlier ones, and `overrides`, by dotted key, win over all."""
    return Config.checked(stated(files, overrides))


def own_or_shipped(name: str | Path) -> Path:
    """The user's file of that name, or else the shipped one, such as `configs/laptop.yaml`."""
    path = Path(name).expanduser()
    if path.exists() or len(path.parts) != 2 or path.parts[0] not in _SHIPPED:
        return path
    # A wheel has them inside the package, and a checkout beside it.
    places = _PACKAGE / "defaults" / path, _PACKAGE.parent / path
    return next(filter(Path.exists, places), path)


def stated(files: Sequence[str | Path], overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """The values in the files and the overrides, merged and unchecked, with no defaults."""
    values: dict[str, Any] = {}
    for file in files:
        values = _merged(values, _read(own_or_shipped(file)))
    for key, value in (overrides or {}).items():
        for part in reversed(key.split(".")):
            value = {part: value}
        values = _merged(values, value)
    return values


def load_arguments(
    flags: Mapping[str, Any],
    files: str | Path | Sequence[str | Path],
    settings: Mapping[str, Any] | None,
) -> Config:
    """Load the config from the arguments that the public functions share."""
    files = [files] if isinstance(files, str | Path) else files
    return load_config(files, given(flags) | dict(settings or {}))


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were passed. One that was left out must not hide a file's value."""
    return {key: value for key, value in flags.items() if value is not None}


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse `a.b=c`. Lists, mappings and null are YAML. Other values take the key's own type."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise UserError(f"--set {text}: write it as key=value.")
    try:
        is_yaml = value.startswith(("[", "{")) or value == "null"
        return key, yaml.load(value, _Loader) if is_yaml else value
    except yaml.YAMLError as error:
        raise UserError(f"--set {text}: the value is not valid YAML.") from error


class _Loader(yaml.SafeLoader):
    """Leaves whole numbers as text, for each setting to read: to YAML, 1:4 is 64 and 010 is 8."""


_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: node.value)


def _read(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), _Loader)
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
