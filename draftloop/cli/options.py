"""The flags that commands share."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import partial, wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from draftloop.config import Config, given, parse_assignment, stated
from draftloop.pipelines.retention import expire

DRAFTER_HELP = "champion (the default), a version number, a folder, a kind, A+B, or none."

Target = Annotated[str | None, Option("--target", help="The model: a hub name or a folder.")]
Revision = Annotated[
    str | None, Option("--revision", help="A branch, tag or commit of a model on the hub.")
]
Route = Annotated[str | None, Option("--route", help="A slice of traffic with its own drafter.")]
Drafter = Annotated[str | None, Option("--drafter", help=DRAFTER_HELP)]
Prompts = Annotated[str | None, Option("--prompts", help="A file, folder, glob or hub dataset.")]
Limit = Annotated[int | None, Option("--limit", help="Use only the first N prompts.")]
MaxTokens = Annotated[int | None, Option("--max-tokens", help="The longest answer.")]
Budget = Annotated[int | None, Option("--budget", help="Fixed draft nodes per request and step.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value on stdout.")]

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
        self, flags: Mapping[str, Any], dry: bool = False, base: Path | None = None
    ) -> Config:
        """The config of a command with these `flags`. `base` is a file that all others override.

        Unless it is a `dry` run, every command begins by deleting the traffic that has expired.
        """
        config = Config.checked(self._stated(flags, base))
        if not dry:
            expire(config)
        return config

    def select(self, target: Target, route: Route) -> tuple[Config, str | None]:
        """The config of a command on all routes, and the route that it was limited to, if any."""
        values = self._stated({"target": target, "route": route})
        config = Config.checked(values)
        return config, config.route if "route" in values else None

    def _stated(self, flags: Mapping[str, Any], base: Path | None = None) -> dict[str, Any]:
        overrides = given({"home": self.home, "cluster.address": self.address, **flags})
        overrides |= dict(map(parse_assignment, self.sets or []))
        return stated([*filter(None, [base]), *(self.files or [])], overrides)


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

    def settings(self) -> dict[str, Any]:
        values = asdict(self) | {"skip_bad": self.skip_bad or None}
        return {f"reading.{key}": value for key, value in values.items()}


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter, as flags after the command's own."""
    parameters = signature(command).parameters
    groups: dict[str, Any] = {
        name: own.annotation for name, own in parameters.items() if is_dataclass(own.annotation)
    }
    flags = [own for name, own in parameters.items() if name not in groups]
    flags += [flag for group in groups.values() for flag in signature(group).parameters.values()]

    @wraps(command)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{x.name: values.pop(x.name) for x in fields(group)})
        command(**values)

    call.__signature__ = Signature(flags)  # type: ignore[attr-defined]
    call.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return call
