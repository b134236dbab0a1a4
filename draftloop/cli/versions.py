"""Commands on the registry: status, promote, rollback, report and ui."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from draftloop import storage
from draftloop.cli import options as o
from draftloop.cli.output import print_json, print_table
from draftloop.errors import UserError
from draftloop.pipelines.progress import console
from draftloop.pipelines.retention import expire
from draftloop.registry.store import NO_TELEMETRY, Store
from draftloop.registry.versions import Version, find_routes
from draftloop.rollout import promotion
from draftloop.serve.ports import check_port, url


def status(
    shared: o.SharedFlags,
    target: o.Target = None,
    route: o.Route = None,
    as_json: o.Json = False,
) -> None:
    """List the registered versions."""
    config, named = shared.select(target, route)
    expire(config)
    routes = find_routes(Store(config.locations), config.target, named)
    versions = [version for found in routes for version in found.versions()]
    if as_json:
        print_json(versions)
    elif versions:
        headings = "Target", "Route", "Version", "Kind", "Aliases", "Tokens/step", "Decision"
        print_table(headings, map(astuple, versions))
    else:
        print("No drafter is registered yet. Train one with draftloop distill.")


def promote(
    shared: o.SharedFlags,
    version: Annotated[int, Argument(help="A number from draftloop status.")],
    pin: Annotated[bool, Option("--pin", help="Stop the loop until the next promote.")] = False,
    target: o.Target = None,
    revision: o.Revision = None,
    route: o.Route = None,
    as_json: o.Json = False,
) -> None:
    """Make a version the champion. Running replicas swap it in."""
    flags = {"target": target, "revision": revision, "route": route}
    config = shared.configure(flags)
    _report(promotion.promote(config, version, pin), as_json)


def rollback(
    shared: o.SharedFlags,
    target: o.Target = None,
    revision: o.Revision = None,
    route: o.Route = None,
    as_json: o.Json = False,
) -> None:
    """Return to the previous champion."""
    flags = {"target": target, "revision": revision, "route": route}
    config = shared.configure(flags)
    _report(promotion.rollback(config), as_json)


def _report(champion: Version, as_json: bool) -> None:
    said = (
        f"Version {champion.version} is the champion of {champion.target} (route {champion.route})."
    )
    print_json(champion) if as_json else print(said)


def report(
    shared: o.SharedFlags,
    file: Annotated[Path, Argument(help="The page to write.")] = Path("draftloop-report.html"),
    target: o.Target = None,
    route: o.Route = None,
    as_json: o.Json = False,
) -> None:
    """Write a page on each route's speed, acceptance and promotions."""
    config, named = shared.select(target, route)
    storage.check(config.storage)
    expire(config)
    from draftloop.report import figures, page

    sections = figures.sections(Store(config.locations), config.target, named)
    html = page.render(sections)
    try:
        file.expanduser().write_text(html, "utf-8", "replace")
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}.") from error
    print_json({"file": str(file), "routes": sections}) if as_json else print(file)


def ui(shared: o.SharedFlags, port: Annotated[int, Option(min=1, max=65535)] = 5000) -> None:
    """Serve the MLflow UI for this home, on loopback."""
    store, host = Store(shared.configure({}).locations), "127.0.0.1"
    if store.artifacts is None:
        raise UserError("registry.uri names an MLflow server. Open that address for its UI.")
    check_port(host, port)
    command = [sys.executable, "-m", "mlflow", "server", "--host", host, "--port", str(port)]
    settings = {
        "MLFLOW_BACKEND_STORE_URI": store.client.tracking_uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    console.print(f"The MLflow UI is starting at {url(host, port)}. Ctrl-C stops it.")
    # Its own process group, so that its workers can be ended along with it.
    server = subprocess.Popen(
        [*command, "--workers", "1"],
        env=os.environ | NO_TELEMETRY | settings,
        cwd=store.home,
        start_new_session=True,
        umask=0o077,  # it writes in the home
    )
    try:
        with suppress(SystemExit):  # a signal is how a server is meant to end
            raise Exit(server.wait())
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(server.pid, number)
                server.wait(10)
