"""The `status` command, and the same news on `serve`'s console."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.live import Live
from rich.text import Text
from typer import Option

from draftloop.cli import options as o
from draftloop.cli.output import print_json
from draftloop.config import Config
from draftloop.errors import UserError
from draftloop.pipelines.progress import console
from draftloop.pipelines.retention import expire
from draftloop.registry.outage import reason
from draftloop.registry.store import Store
from draftloop.registry.versions import Version, find_routes

if TYPE_CHECKING:
    from draftloop.report.status import RouteStatus, StatusReader

_WATCHED = 5  # the newest versions and moves of a route, so that a live view fits the screen


def status(
    shared: o.RouteFlags,
    watch: Annotated[bool, Option("--watch", help="Keep it up to date, until Ctrl-C.")] = False,
    full: Annotated[
        bool, Option("--full", help="With --json: each route's status, not only the versions.")
    ] = False,
    as_json: o.Json = False,
) -> None:
    """Show what is served, captured, retrained and on trial, and every version and move."""
    if watch and as_json:
        raise UserError("--json prints one value, and --watch never ends.")
    config, named = shared.select()
    expire(config)
    store = Store(config.locations)
    if as_json and not full:
        print_json(
            [x for route in find_routes(store, config.target, named) for x in route.versions()]
        )
        return
    from draftloop.report.status import StatusReader

    reader = StatusReader(store, config.target, named, config.learn)
    stdout = Console(soft_wrap=not Console().is_terminal)
    if as_json:
        print_json(reader.read())
    elif watch:
        _watch(reader, stdout, config.serve.poll_seconds)
    else:
        stdout.print(_view(reader.read()))


def _watch(reader: "StatusReader", stdout: Console, seconds: float) -> None:
    """Redraw the view on a terminal. Elsewhere, print it again whenever it has changed."""
    shown, view = None, _view(reader.read(), _WATCHED)  # a first failure is the user's to mend
    with Live(console=stdout, auto_refresh=False, transient=not stdout.is_terminal) as live:
        while True:
            if stdout.is_terminal:
                live.update(view, refresh=True)
            elif view != shown:
                stdout.print(shown := view, end="\n\n")
            time.sleep(seconds)
            try:
                view = _view(reader.read(), _WATCHED)
            except Exception as error:  # each store fails in its own way
                view = Text(_unreadable(error))


def _view(routes: Sequence["RouteStatus"], newest: int | None = None) -> Text:
    from draftloop.report.status_lines import move, present

    if not routes:
        return Text("No drafter is registered yet. Train one with draftloop distill.")
    blocks = []
    for route in routes:
        parts = {
            f"{route.target}, route {route.route}": list(present(route)),
            "Versions": [_version(x) for x in route.versions[::-1][:newest]],
            "Moves": [move(event) for event in route.events[:newest]],
        }
        for title, lines in parts.items():
            if lines:
                blocks.append(Text.assemble((title, "bold"), *(f"\n  {line}" for line in lines)))
    return Text("\n\n").join(blocks)


def _version(version: Version) -> str:
    score = version.tokens_per_step and f"{version.tokens_per_step:.2f} tokens per step"
    facts = ", ".join(x for x in (*version.aliases, version.kind, score) if x)
    return f"{version.version:<3} {facts}" + (f"; {version.decision}" if version.decision else "")


@contextmanager
def events_on_console(config: Config) -> Iterator[None]:
    """Print a line for each event of the target's routes, for the length of the block."""
    from draftloop.report.status import StatusReader
    from draftloop.report.status_lines import changes

    reader, ended = (
        StatusReader(Store(config.locations), config.target, None, None),
        threading.Event(),
    )

    def follow() -> None:
        known, fault = None, None
        while not ended.is_set():
            try:
                found = reader.read()
                if known is None:  # earlier versions and moves are no news
                    known = [replace(x, replicas=[], retrain=None) for x in found]
                lines, known, fault = list(changes(known, found)), found, None
            except Exception as error:  # each store fails in its own way, and serving goes on
                lines, fault = [] if fault else [_unreadable(error)], error
            for line in () if ended.is_set() else lines:
                console.print(time.strftime("%T"), line)
            ended.wait(config.serve.poll_seconds)

    threading.Thread(target=follow, name="events", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _unreadable(error: Exception) -> str:
    return f"The status cannot be read, and will be tried again: {reason(error)}"
