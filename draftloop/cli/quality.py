"""Relaxed acceptance on the command line: the gate of `bench --acceptance`, and `judge`."""

import os
import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from draftloop.cli import options as o
from draftloop.cli.output import print_json, print_table
from draftloop.errors import UserError

if TYPE_CHECKING:
    from draftloop.bench.quality import Gated
    from draftloop.cli.bench import BenchFlags

_CHECK_HELP = "What scores an answer: number (the default), text, or FILE.py:FUNCTION."
_gating = partial(Option, rich_help_panel="The quality gate of relaxed rules")


@dataclass(frozen=True)
class GateFlags:
    acceptance: Annotated[
        list[str] | None, _gating(help="A rule, such as bild:rollback=3. May be repeated.")
    ] = None
    most_loss: Annotated[float | None, _gating(help="Of quality: 0.02 is 2 points.")] = None
    check: Annotated[str | None, _gating(help=_CHECK_HELP)] = None
    plot: Annotated[Path | None, _gating(help="Draw speed against quality: .svg or .png.")] = None


def run_gate(
    gate: GateFlags,
    own: "BenchFlags",
    shared: o.ModelFlags,
    reading: o.ReadingFlags,
    budget: int | None,
    as_json: bool,
) -> None:
    if not gate.acceptance:
        raise UserError("--most-loss, --check and --plot are for a rule. Give --acceptance too.")
    if own.urls or own.api_key or own.repeats or own.by_category or own.mlflow:
        raise UserError("--acceptance takes none of --url, --repeats, --by-category and --mlflow.")
    if max(len(own.drafters or ()), len(own.concurrency or ())) > 1:
        raise UserError("--acceptance takes one --drafter and one --concurrency.")
    plot = gate.plot
    if plot and not (plot.suffix in (".svg", ".png") and os.access(plot.parent, os.W_OK)):
        raise UserError(f"--plot {plot}: name a .svg or .png file in a folder that you can write.")
    quality = {key: getattr(own, key) for key in ("prompts", "limit", "max_tokens", "temperature")}
    quality |= {"most_loss": gate.most_loss, "check": gate.check}
    flags = {f"quality.{key}": value for key, value in quality.items()}
    flags |= {"drafter": own.drafters[0] if own.drafters else None, "engine.budget": budget}
    flags |= {"bench.concurrency": own.concurrency or None}
    config = shared.configure(flags | o.settings("reading", reading))
    from draftloop.bench import quality as gating

    result = gating.gate(config, gate.acceptance)
    print_json(result) if as_json else _print_gated(result, config.route)
    if plot:
        _draw(result, plot)


def _print_gated(result: "Gated", route: str) -> None:
    headings = "Rule", "Quality", "Loss", "At most", "Passed", "Speed-up", "Tokens/s", "Tokens/step"
    rows = [
        (
            x.name,
            *(f"{value:.3f}" for value in (x.quality, x.loss, x.bound)),
            *(x.passed, x.speedup, x.tokens_per_second, x.tokens_per_step),
            *(round(x.tokens), f"{x.relaxed:.1%}"),
        )
        for x in result.rows
    ]
    print_table((*headings, "Tokens", "Relaxed"), rows)
    print(f"\nOn {result.prompts} prompts, all bounds hold at {result.confidence:.1%} confidence.")
    if result.fastest == result.rows[0].name:
        print(f"No rule is both within {result.most_loss:g} and faster than exact speculation.")
    else:
        setting = shlex.quote(f"engine.acceptance.{route}={result.fastest}")
        print(f"To serve the fastest that is within {result.most_loss:g}, add: --set {setting}")


def _draw(result: "Gated", path: Path) -> None:
    from draftloop.bench.plot import Point, draw

    exact = result.rows[0].quality
    points = [Point(x.name, x.speedup, x.quality, exact - x.bound, x.quality) for x in result.rows]
    caption = f"{result.prompts} prompts. Each bar reaches down to the bound on its loss."
    draw(points, exact - result.most_loss, caption, path)


def judge(
    shared: o.ModelFlags,
    reading: o.ReadingFlags,
    prompts: o.Prompts = None,
    drafter: o.Drafter = None,
    rule: Annotated[str, Option(help="judge or router, with any options.")] = "judge",
    check: Annotated[str | None, Option(help=_CHECK_HELP)] = None,
    limit: o.Limit = None,
    max_tokens: o.MaxTokens = None,
    as_json: o.Json = False,
) -> None:
    """Distill a head that tells harmless drafts from harmful ones, for relaxed acceptance."""
    quality = {"prompts": prompts, "limit": limit, "max_tokens": max_tokens, "check": check}
    flags = {f"quality.{key}": value for key, value in quality.items()}
    config = shared.configure(flags | {"drafter": drafter} | o.settings("reading", reading))
    from draftloop.pipelines.judge import distill_head

    result = distill_head(config, rule)
    if as_json:
        return print_json(result)
    auc = "" if result.auc is None else f" Its AUC on held-out prompts is {result.auc:.2f}."
    print(
        f"Registered version {result.version} of the {result.rule}, from {result.labels} "
        f"model-labelled drafts, of which {result.harmful:.0%} changed the answer.{auc}\n"
        f"It serves once it has passed `draftloop bench --acceptance {rule}` on other prompts."
    )
