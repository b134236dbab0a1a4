"""What commands print on stdout."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import yaml
from rich import box
from rich.console import Console
from rich.style import Style
from rich.table import Table
from typer import Exit

from draftloop.config import Config
from draftloop.pipelines.progress import progress


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=asdict))


def print_draft(text: str) -> None:
    """Print accepted draft tokens in green, or between marks where there is no colour."""
    console = Console()
    coloured = console.is_terminal and not console.no_color
    if text:
        print(Style(color="green").render(text) if coloured else f"⟦{text}⟧", end="")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 240
    console.print(table)


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if isinstance(value, list):
        return ", ".join(value)
    return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


def print_dry_run(config: Config, steps: Sequence[str], as_json: bool = False) -> None:
    """Print the settings that a command would run with, and what it would take. Then exit."""
    settings = json.loads(json.dumps(asdict(config), default=str))
    for entry in settings["serve"]["keys"]:
        entry["key"] = "(hidden)"
    if config.bench.api_key:
        settings["bench"]["api_key"] = "(hidden)"
    if uri := config.registry.uri:
        settings["registry"]["uri"] = re.sub(r"(?<=://)[^/]*@|\?.*", "", uri)
    estimates: dict[str, Any] = {}
    if "distill" in steps:
        with progress("Starting"):
            from draftloop.pipelines.dry_run import distillation_cost

            cost = distillation_cost(config)
        estimates["distill"] = {k: round(x, 3) for k, x in asdict(cost).items()}
    if "serve" in steps and (config.serve.capture or config.serve.learn):
        samples = 0 if config.storage.uri else config.capture.lessons_gib
        estimates["capture"] = {"most_gib": config.capture.traces_gib + samples}
    plan = {"config": settings, "estimates": estimates}
    print_json(plan) if as_json else print(yaml.safe_dump(plan, sort_keys=False), end="")
    raise Exit
