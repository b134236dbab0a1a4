"""The `prompts` command."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterable
from typing import Annotated, Any

from typer import Argument, Option

from draftloop.cli import options as o
from draftloop.cli.output import print_table
from draftloop.data.prompts import Prompt, read_prompts

_SHOWN = 10


def prompts(
    shared: o.SharedFlags,
    reading: o.ReadingFlags,
    name: Annotated[str, Argument(help="A file, a folder, a glob or a hub dataset.")],
    limit: Annotated[int | None, Option(help="Read only the first N.", min=1)] = None,
    as_json: o.Json = False,
) -> None:
    """Show what is understood of a file of prompts."""
    config = shared.configure(o.settings("reading", reading))
    found = read_prompts(name, limit, config.reading, endpoint=config.storage.endpoint, images=True)
    (_print_all if as_json else _print_summary)(found)


def _print_all(found: Iterable[Prompt]) -> None:
    """Print JSON by way of a file: it may not fit in memory, and a bad record must print none."""
    with tempfile.TemporaryFile("w+") as spool:
        for number, prompt in enumerate(found):
            later = [{"role": "user", "content": text} for text in prompt.follow_ups]
            entry: dict[str, Any] = {"messages": prompt.messages + later, "tools": prompt.tools}
            entry |= {"answer": prompt.answer, "origin": prompt.origin}
            entry |= {"chat_template_kwargs": prompt.variables} if prompt.variables else {}
            spool.write(f"{',' if number else '['}\n{json.dumps(entry, default=str)}")
        spool.write("\n]\n")
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout)


def _print_summary(found: Iterable[Prompt]) -> None:
    rows, count, answers = [], 0, 0
    for prompt in found:
        count, answers = count + 1, answers + bool(prompt.answer)
        if count <= _SHOWN:
            turns = len(prompt.messages) + len(prompt.follow_ups)
            asked = prompt.messages[-1]["content"]
            if not isinstance(asked, str):
                asked = " ".join(part.get("text", "[image]") for part in asked)
            text = " ".join(asked[:1000].split())
            shown = "".join(filter(str.isprintable, text[:80])) + "..." * (len(text) > 80)
            rows.append((prompt.origin.rpartition("/")[2], turns, len(prompt.tools), shown))
    print_table(("Record", "Turns", "Tools", "Asks"), rows)
    print(f"\n{count:,} prompts, {answers:,} with an answer of their own.")
