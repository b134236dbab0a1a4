"""Commands on the registry: promote, rollback, export, import, report and ui."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from draftloop import storage
from draftloop.cli import options as o
from draftloop.cli.output import print_json
from draftloop.config import Config, Locations
from draftloop.errors import UserError
from draftloop.pipelines.progress import console
from draftloop.pipelines.retention import expire
from draftloop.registry.store import NO_TELEMETRY, Store
from draftloop.registry.versions import Version, find_routes, only_route
from draftloop.serve.ports import check_port, url

_WHO_SWAPS = (
    "A running serve or retrain --every takes this to the servers. If neither runs, promote the "
    "champion with --upstream, or pass that to retrain."
)


def promote(
    shared: o.ModelFlags,
    version: Annotated[int, Argument(help="A number from draftloop status.")],
    pin: Annotated[bool, Option("--pin", help="Stop the loop until the next promote.")] = False,
    upstreams: o.Upstreams = None,
    as_json: o.Json = False,
) -> None:
    """Make a version the champion. Running replicas swap it in."""
    config = shared.configure({"backend.upstreams": upstreams or None})
    from draftloop.rollout import promotion

    _report_champion(promotion.promote(config, version, pin), config, as_json)


def rollback(shared: o.ModelFlags, upstreams: o.Upstreams = None, as_json: o.Json = False) -> None:
    """Return to the previous champion."""
    config = shared.configure({"backend.upstreams": upstreams or None})
    from draftloop.rollout import promotion

    _report_champion(promotion.rollback(config), config, as_json)


def _report_champion(new: Version | None, config: Config, as_json: bool) -> None:
    route = only_route(config.locations, config.target, config.route)
    said = f"{route} has no champion now, so its servers go back to the starter."
    if new:
        said = f"Version {new.version} is the champion of {route}."
    unswapped = route.standing().on_servers and not config.backend.upstreams
    _report(new, said, as_json, [_WHO_SWAPS] if unswapped else [])


def report(
    shared: o.RouteFlags,
    file: Annotated[Path, Argument(help="The page to write.")] = Path("draftloop-report.html"),
    as_json: o.Json = False,
) -> None:
    """Write a page on each route's speed, acceptance and promotions."""
    config, named = shared.select()
    storage.check(config.storage)
    expire(config)
    from draftloop.report import figures, page

    sections = figures.sections(Store(config.locations), config.target, named)
    html = page.render(sections)
    try:
        file.expanduser().write_text(html, "utf-8", "replace")
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}.") from error
    _report({"file": str(file), "routes": sections}, str(file), as_json)


def ui(shared: o.RouteFlags, port: Annotated[int, Option(min=1, max=65535)] = 5000) -> None:
    """Serve the MLflow UI for this home, on loopback. It opens on a route's training curves."""
    config, named = shared.select()
    expire(config)
    store, host = Store(config.locations), "127.0.0.1"
    if store.artifacts is None:
        raise UserError("registry.uri names an MLflow server. Open that address for its UI.")
    check_port(host, port)
    os.environ.update(NO_TELEMETRY)
    console.print(f"The MLflow UI is starting at {url(host, port)}. Ctrl-C stops it.")
    from draftloop.report.ui import curves_page, newest_curves_page, serve_ui

    def landing() -> str | None:
        routes = find_routes(store, config.target, named)
        route = min(routes, key=lambda found: found.route != config.route, default=None)
        return curves_page(route) if route else newest_curves_page(store)

    if (named or config.target) and not find_routes(store, config.target, named):
        console.print(
            "That target or route has no version yet, so the UI opens on the newest runs."
        )
    with suppress(SystemExit):  # a signal is how a server is meant to end
        serve_ui(store, host, port, landing)


def export(
    shared: o.ModelFlags,
    drafter: Annotated[str, Argument(help="champion, a version number, a folder, or starter.")],
    folder: Annotated[Path, Argument(help="A new folder.")],
    format_name: Annotated[
        Literal["vllm", "vllm-plugin", "sglang", "speculators"], Option("--format")
    ] = "vllm",
    kind: Annotated[
        str | None, Option("--drafter", help="The starter's kind: eagle3 or dflash.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Write a drafter for another engine, and print the command that serves it there.

    The starter is a blank drafter, for a server that has none yet.
    """
    if kind and drafter != "starter":
        raise UserError("--drafter chooses the kind of a starter. A version has its own.")
    config = shared.configure({"training.kind": kind})
    if drafter == "starter":
        from draftloop.pipelines.starter import export_starter

        exported = export_starter(config, folder, format_name)
    else:
        from draftloop.pipelines.export import export_named

        target = config.target or _target_of(drafter, config.locations, config.route)
        exported = export_named(replace(config, target=target), drafter, folder, format_name)
    _report(exported, exported.command, as_json, exported.notes)


def _target_of(drafter: str, locations: Locations, route: str) -> str:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((Path(drafter).expanduser() / "config.json").read_text())["target"])
    return only_route(locations, None, route).target


def import_(
    shared: o.ModelFlags,
    folder: Annotated[str, Argument(help="A folder, a hub name, or mtp for the target's head.")],
    taps: Annotated[
        str | None, Option(help="Layer boundaries, as 2,16,29, if it states none.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Register an EAGLE-3, DFlash, Medusa, MTP head or draft model that was trained elsewhere."""
    config = shared.configure()
    if taps is not None and not all(tap.strip().isdecimal() for tap in taps.split(",")):
        raise UserError(f"--taps {taps}: give whole numbers, as 2,16,29.")
    from draftloop.pipelines.import_drafter import register_imported

    result = register_imported(config, folder, tuple(map(int, taps.split(","))) if taps else None)
    role = "the champion" if result.champion else "not promoted. Bench it, and then promote it"
    said = f"Version {result.version}, of kind {result.kind}, is {role}."
    _report(result, said, as_json, result.notes)


def _report(result: Any, said: str, as_json: bool, notes: Sequence[str] = ()) -> None:
    for note in notes:
        console.print(note)
    print_json(result) if as_json else print(said)
