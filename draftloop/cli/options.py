"""The flags that commands share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import partial, wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from draftloop.config import Config, given, parse_assignment, stated
from draftloop.pipelines.retention import expire

DRAFTER_HELP = "champion (the default), a version number, a folder, a kind, A+B, A@B, or none."

Target = Annotated[str | None, Option("--target", help="The model: a hub name or a folder.")]
Revision = Annotated[
    str | None, Option("--revision", help="A branch, tag or commit of a model on the hub.")
]
Dtype = Annotated[str | None, Option("--dtype", help="auto, bfloat16, float16 or float32.")]
MaxModelLen = Annotated[
    int | None, Option("--max-model-len", help="The most tokens in a prompt and its answer.")
]
Quantization = Annotated[
    str | None, Option("--quantization", help="int8 rounds the weights as they load.")
]
Route = Annotated[str | None, Option("--route", help="A slice of traffic with its own drafter.")]
Drafter = Annotated[str | None, Option("--drafter", help=DRAFTER_HELP)]
Prompts = Annotated[str | None, Option("--prompts", help="A file, folder, glob or hub dataset.")]
Limit = Annotated[int | None, Option("--limit", help="Use only the first N prompts.")]
MaxTokens = Annotated[int | None, Option("--max-tokens", help="The longest answer.")]
Budget = Annotated[int | None, Option("--budget", help="Fixed draft nodes per request and step.")]
Upstreams = Annotated[
    list[str] | None,
    Option("--upstream", help="The URL of your vLLM or SGLang. Repeat it for more."),
]
Extractor = Annotated[
    str | None, Option("--extractor", help="The URL of a vLLM that extracts hidden states.")
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Print the settings, and estimates of time and disk.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON value on stdout.")]

_SETTINGS = "target", "revision", "route", "home"  # flags that are named as their settings are
_ENGINE_SETTINGS = "dtype", "max_model_len", "quantization"
_LAST = "as_json", "home", "address", "files", "sets"  # in the help
_reading = partial(Option, rich_help_panel="Reading prompts")


@dataclass(frozen=True)
class SharedFlags:
    """The flags that every command takes."""

    home: Annotated[
        Path | None, Option("--home", help="Where state lives: DRAFTLOOP_HOME, or ~/.draftloop.")
    ] = None
    address: Annotated[
        str | None, Option(help="An existing Ray cluster: auto, or its head's host:6379.")
    ] = None
    files: Annotated[list[Path] | None, Option("--config", help="A YAML file. Later ones win.")] = (
        None
    )
    sets: Annotated[list[str] | None, Option("--set", help="Any setting, as a.b=c.")] = None

    def configure(
        self, flags: Mapping[str, Any] = {}, dry: bool = False, base: Path | None = None
    ) -> Config:
        """The config of a command with these `flags`. `base` is a file that all others override.

        Unless it is a `dry` run, every command begins by deleting the traffic that has expired.
        """
        config = Config.checked(self._stated(flags, base))
        if not dry:
            expire(config)
        return config

    def _stated(self, flags: Mapping[str, Any], base: Path | None = None) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name in _SETTINGS}
        own |= {f"engine.{name}": getattr(self, name, None) for name in _ENGINE_SETTINGS}
        overrides = given(own | {"cluster.address": self.address, **flags})
        overrides |= dict(map(parse_assignment, self.sets or []))
        return stated([*filter(None, [base]), *(self.files or [])], overrides)


@dataclass(frozen=True)
class RouteFlags(SharedFlags):
    """The flags of a command on all routes, which `--target` and `--route` narrow down."""

    target: Target = None
    route: Route = None

    def select(self) -> tuple[Config, str | None]:
        """The command's config, and the route that it was limited to, if any."""
        config = Config.checked(values := self._stated({}))
        return config, config.route if "route" in values else None


@dataclass(frozen=True)
class ModelFlags(RouteFlags):
    """The flags of a command that loads the target."""

    revision: Revision = None
    dtype: Dtype = None
    max_model_len: MaxModelLen = None
    quantization: Quantization = None


@dataclass(frozen=True)
class ReadingFlags:
    """The flags of every command that reads prompts."""

    column: Annotated[str | None, _reading(help="The field with the prompt.")] = None
    split: Annotated[str | None, _reading(help="Of a hub dataset.")] = None
    format: Annotated[
        str | None, _reading(help="jsonl, json, table, unquoted, parquet or text.")
    ] = None
    encoding: Annotated[str | None, _reading(help="Such as cp1251.")] = None
    skip_bad: Annotated[bool, _reading("--skip-bad", help="Skip bad records, and count them.")] = (
        False
    )


def settings(group: str, flags: object) -> dict[str, Any]:
    """The settings that a dataclass of flags states. A switch that is off states none."""
    return {f"{group}.{name}": value for name, value in vars(flags).items() if value is not False}


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter, as flags. Help names the model first."""
    parameters = signature(command).parameters
    groups: dict[str, Any] = {
        name: own.annotation for name, own in parameters.items() if is_dataclass(own.annotation)
    }
    flags = [own for name, own in parameters.items() if name not in groups]
    flags += [flag for group in groups.values() for flag in signature(group).parameters.values()]
    flags = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags]  # so that any order will do
    flags.sort(
        key=lambda flag: (flag.name != "target", flag.name != "revision", flag.name in _LAST)
    )

    @wraps(command)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{x.name: values.pop(x.name) for x in fields(group)})
        command(**values)

    call.__signature__ = Signature(flags)  # type: ignore[attr-defined]
    call.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return call
