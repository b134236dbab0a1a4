"""The `bench` command, and its tables."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from draftloop.cli import options as o
from draftloop.cli.output import print_json, print_table
from draftloop.cli.quality import GateFlags, run_gate
from draftloop.errors import UserError

if TYPE_CHECKING:
    from draftloop.bench.rows import Row

_DRAFTERS_HELP = f"{o.DRAFTER_HELP} May be repeated."
_POSITIONS = 8  # how many draft positions a table shows the acceptance of


@dataclass(frozen=True)
class BenchFlags:
    prompts: o.Prompts = None
    drafters: Annotated[list[str] | None, Option("--drafter", help=_DRAFTERS_HELP)] = None
    limit: o.Limit = None
    max_tokens: o.MaxTokens = None
    concurrency: Annotated[
        list[int] | None, Option(help="Requests at once. Repeat it to sweep.")
    ] = None
    repeats: Annotated[int | None, Option(help="Times through the prompts. 2 by default.")] = None
    temperature: Annotated[float | None, Option(help="0, which is greedy, by default.")] = None
    by_category: Annotated[
        bool, Option("--by-category", help="Take --limit from each, and report each.")
    ] = False
    urls: Annotated[
        list[str] | None,
        Option("--url", help="Measure this OpenAI server instead. May be repeated."),
    ] = None
    api_key: Annotated[str | None, Option(help="For --url.")] = None
    mlflow: Annotated[bool, Option("--mlflow", help="Log the results as MLflow runs.")] = False


def bench(
    own: BenchFlags,
    shared: o.ModelFlags,
    reading: o.ReadingFlags,
    gate: GateFlags,
    budget: o.Budget = None,
    as_json: o.Json = False,
) -> None:
    """Measure plain decoding beside each drafter, any OpenAI server, or relaxed rules."""
    if gate != GateFlags():
        return run_gate(gate, own, shared, reading, budget, as_json)
    if own.urls and (own.drafters or budget is not None):
        raise UserError("--url: a server has its own drafter and budget, so give neither.")
    flags = o.settings("bench", own) | o.settings("reading", reading)
    config = shared.configure(flags | {"engine.budget": budget})
    from draftloop.bench import run as benchmark

    (print_json if as_json else print_bench)(benchmark.bench(config))


def print_bench(rows: list["Row"]) -> None:
    headings = "Tokens/s", "With prefill", "Speed-up", "By repeat", "Tokens/step", "Same text"
    _table(
        rows,
        headings,
        lambda row: (
            row.tokens_per_second,
            row.end_to_end_tokens_per_second,
            row.speedup,
            _spread(row),
            row.tokens_per_step,
            row.identical,
        ),
    )
    latencies = "First token, ms: p50 p90 p99", "Per token, ms: p50 p90 p99", "Prompt cached"
    _table(
        rows,
        latencies,
        lambda row: (
            *(_listed(times.values(), ".1f") for times in (row.first_token_ms, row.per_token_ms)),
            None if row.prompt_reused is None else f"{row.prompt_reused:.0%}",
        ),
    )
    if timed := [row for row in rows if row.step_shares]:
        parts = [part.capitalize() for part in timed[0].step_shares]
        _table(
            timed,
            (*parts, "Accepted, by position"),
            lambda row: (
                *(f"{share:.0%}" for share in row.step_shares.values()),
                _listed(row.acceptance_by_position[:_POSITIONS], ".0%"),
            ),
        )
    if categories := list(rows[0].categories):
        _table(rows, categories, lambda row: [own.speedup for own in row.categories.values()])


def _table(
    rows: list["Row"], headings: Sequence[str], cells: Callable[["Row"], Sequence[Any]]
) -> None:
    print_table(
        ("Drafter", "At once", *headings), ((x.name, x.concurrency, *cells(x)) for x in rows)
    )
    print()


def _spread(row: "Row") -> str:
    speedups = [repeat.speedup for repeat in row.repeats]
    return f"{min(speedups):.2f} to {max(speedups):.2f}" if len(speedups) > 1 else ""


def _listed(values: Iterable[float], form: str) -> str:
    return " ".join(format(value, form) for value in values)
