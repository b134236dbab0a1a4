"""The flags that commands share."""

from collections.abc import Mapping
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

Home = Annotated[
    Path | None, Option("--home", help="Where state lives: DRAFTLOOP_HOME, or ~/.draftloop.")
]
Address = Annotated[
    str | None, Option("--address", help="An existing Ray cluster: auto, or its head's host:6379.")
]
Files = Annotated[list[Path] | None, Option("--config", help="A YAML file. Later ones win.")]
Sets = Annotated[list[str] | None, Option("--set", help="Any setting, as a.b=c.")]


def configure(
    home: Home,
    address: Address,
    files: Files,
    sets: Sets,
    flags: Mapping[str, Any],
    dry: bool = False,
) -> Config:
    """Unless it is a `dry` run, every command begins by deleting the traffic that has expired."""
    config = Config.checked(said(home, address, files, sets, flags))
    if not dry:
        expire(config)
    return config


def said(
    home: Home, address: Address, files: Files, sets: Sets, flags: Mapping[str, Any]
) -> dict[str, Any]:
    assignments = dict(map(parse_assignment, sets or []))
    return stated(
        files or [], given({"home": home, "cluster.address": address, **flags}) | assignments
    )
