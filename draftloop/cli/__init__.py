"""The command line. Commands import what they need when they run, so that help is quick."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from importlib import metadata
from types import FrameType
from typing import Annotated

import typer

from draftloop.cli import (
    bench,
    ingest,
    learning,
    offline,
    pipelines,
    prompts,
    quality,
    serve,
    status,
    versions,
)
from draftloop.cli.options import with_flag_groups
from draftloop.cluster.collector import collect_less_often
from draftloop.errors import UserError
from draftloop.storage.scratch import remove_abandoned_scratch
from draftloop.storage.signals import STOP_SIGNALS

app = typer.Typer(
    help="Serve a language model faster, with the same output.",
    epilog="To see it all at work: draftloop demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
EXAMPLES: dict[Callable[..., None], str] = {
    pipelines.demo: "",
    prompts.prompts: "tickets.csv --column question",
    pipelines.estimate: "--target MODEL --prompts prompts.jsonl --concurrency 1 --concurrency 8",
    pipelines.distill: "--target MODEL --prompts prompts.jsonl --limit 1500",
    serve.serve: "--target MODEL --learn",
    ingest.ingest: "requests.jsonl --target MODEL",
    learning.retrain: "--target MODEL --wait 20m",
    learning.forget: "--user ann",
    offline.generate: '--target MODEL --show-drafts "What is 12 times 12?"',
    bench.bench: "--target MODEL --prompts other_prompts.jsonl --drafter lookup",
    quality.judge: "--target MODEL --prompts prompts.jsonl --drafter champion",
    offline.check: "--target MODEL",
    status.status: "--route support",
    versions.promote: "2 --pin",
    versions.rollback: "--route support",
    versions.report: "report.html",
    versions.export: "champion out/ --format vllm",
    versions.import_: "out/ --target MODEL",
    versions.ui: "--port 5001",
    pipelines.run: "pipelines/always_on.yaml --target MODEL",
}
for command, example in EXAMPLES.items():
    name = command.__name__.rstrip("_")
    app.command(name, epilog=f"Example: draftloop {name} {example}")(with_flag_groups(command))


def _print_version(asked: bool) -> None:
    if asked:
        print("draftloop", metadata.version("draftloop"))
        raise typer.Exit


@app.callback()
def _shared(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    collect_less_often()
    logging.basicConfig(format="%(message)s")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    for number in STOP_SIGNALS:
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, _stop)
    remove_abandoned_scratch()
    try:
        app(prog_name="draftloop")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def _stop(number: int, frame: FrameType | None) -> None:
    """Unwind the stack, so that every block cleans up after itself."""
    sys.exit(128 + number)
