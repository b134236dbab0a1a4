"""What commands print on stdout."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.style import Style
from rich.table import Table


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
