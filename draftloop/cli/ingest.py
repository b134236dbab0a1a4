"""The `ingest` command."""

from typing import Annotated

from typer import Argument, Option

from draftloop.cli import options as o
from draftloop.cli.output import print_json


def ingest(
    shared: o.ModelFlags,
    reading: o.ReadingFlags,
    logs: Annotated[list[str], Argument(help="Files, folders or globs, also under s3://.")],
    models: Annotated[
        list[str] | None, Option("--model", help="The target's name in the log. Repeatable.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Store request logs as captured traffic, for retrain to learn from."""
    config = shared.configure(o.settings("reading", reading))
    from draftloop.pipelines import ingest as pipeline

    result = pipeline.ingest(config, logs, models or ())
    if as_json:
        print_json(result)
        return
    kept = f" They are kept for {result.retention_days:g} days." if result.traces else ""
    print(f"Added {result.traces:,} traces to route {result.route}.{kept}")
    if result.skipped:
        reasons = (f"{count:,} {name.replace('_', ' ')}" for name, count in result.reasons.items())
        print(f"Skipped {result.skipped:,}: {', '.join(reasons)}.")
