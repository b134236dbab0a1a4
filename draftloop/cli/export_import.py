"""Commands that move drafters to and from other engines: export and import."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from draftloop.cli import options as o
from draftloop.cli.output import print_json
from draftloop.config import Config
from draftloop.errors import UserError
from draftloop.pipelines.progress import console
from draftloop.rollout.promotion import only_route


def export(
    shared: o.SharedFlags,
    drafter: Annotated[str, Argument(help="champion, a version number, or a folder.")],
    folder: Annotated[Path, Argument(help="A new folder.")],
    format_name: Annotated[Literal["vllm", "sglang", "speculators"], Option("--format")] = "vllm",
    target: o.Target = None,
    revision: o.Revision = None,
    route: o.Route = None,
    as_json: o.Json = False,
) -> None:
    """Write a drafter for another engine, and print the command that serves it there."""
    flags = {"target": target, "revision": revision, "route": route}
    config = shared.configure(flags)
    config = replace(config, target=config.target or _target_of(drafter, config))
    from draftloop.registry.portable import export_drafter
    from draftloop.registry.resolve import find_drafter, open_target

    exported = export_drafter(find_drafter(drafter, *open_target(config)), folder, format_name)
    _print_notes(exported.notes)
    print_json(exported) if as_json else print(exported.command)


def _target_of(drafter: str, config: Config) -> str:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((Path(drafter).expanduser() / "config.json").read_text())["target"])
    return only_route(config).target


def import_(
    shared: o.SharedFlags,
    folder: Annotated[str, Argument(help="A checkpoint: a folder or a hub name.")],
    taps: Annotated[
        str | None, Option(help="Layer boundaries, as 2,16,29, if it states none.")
    ] = None,
    target: o.Target = None,
    revision: o.Revision = None,
    route: o.Route = None,
    as_json: o.Json = False,
) -> None:
    """Register an EAGLE-3, DFlash, Medusa or draft model that was trained elsewhere."""
    flags = {"target": target, "revision": revision, "route": route}
    config = shared.configure(flags)
    if taps is not None and not all(tap.strip().isdecimal() for tap in taps.split(",")):
        raise UserError(f"--taps {taps}: give whole numbers, as 2,16,29.")
    from draftloop.pipelines.import_drafter import register_imported

    result = register_imported(config, folder, tuple(map(int, taps.split(","))) if taps else None)
    _print_notes(result.notes)
    role = "the champion" if result.champion else "not promoted. Bench it, and then promote it"
    said = f"Version {result.version}, of kind {result.kind}, is {role}."
    print_json(result) if as_json else print(said)


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        console.print(note, markup=False, soft_wrap=True)
