"""Commands that run a pipeline: estimate, distill, run and demo."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from draftloop.cli import options as o
from draftloop.cli.bench import print_bench
from draftloop.cli.learning import print_retrained, retrain_until_stopped
from draftloop.cli.output import print_dry_run, print_json, print_table
from draftloop.cli.serve import serve_until_stopped
from draftloop.errors import UserError
from draftloop.pipelines.progress import progress
from draftloop.serve.ports import check_port

if TYPE_CHECKING:
    from draftloop.pipelines.distill import Distilled
    from draftloop.pipelines.estimate import Estimated


def estimate(
    shared: o.ModelFlags,
    reading: o.ReadingFlags,
    prompts: o.Prompts = None,
    concurrency: Annotated[
        list[int] | None,
        Option(help="Requests at once. Repeat it for more. 1, 4 and 16 by default."),
    ] = None,
    drafter: Annotated[str | None, Option(help="The kind to train, or A+B.")] = None,
    limit: o.Limit = None,
    max_tokens: o.MaxTokens = None,
    upstream: Annotated[
        str | None, Option(help="The URL of your vLLM or SGLang, to estimate for that server.")
    ] = None,
    extractor: o.Extractor = None,
    as_json: o.Json = False,
) -> None:
    """Say what a drafter would gain, and what distilling it would take. It registers nothing."""
    flags = {
        "estimate.concurrency": concurrency or None,
        "training.kind": drafter,
        "distill.prompts": prompts,
        "distill.limit": limit,
        "distill.max_tokens": max_tokens,
        "backend.upstreams": None if upstream is None else [upstream],
        "backend.extractor": extractor,
        **o.settings("reading", reading),
    }
    config = shared.configure(flags)
    with progress("Starting"):
        from draftloop.pipelines import estimate as pipeline

    (print_json if as_json else _print_estimated)(pipeline.estimate(config))


def _print_estimated(result: "Estimated") -> None:
    print(
        f"Distilled from {result.prompts} prompts, {result.kind} should make "
        f"{result.tokens_per_step:.2f} tokens per step ({result.low:.2f} to {result.high:.2f}), "
        f"at a budget of {result.budget}.\nThat takes about {result.minutes:.1f} minutes.\n"
    )
    print_table(("At once", f"Speed-up over {result.baseline}"), result.speedup.items())
    print()
    rows: list[Sequence[Any]] = [(n, length, "measured") for n, length in result.measured.items()]
    rows += [
        (x.prompts, x.tokens_per_step, f"{x.low:.2f} to {x.high:.2f}", f"{x.minutes:.1f}")
        for x in result.growth
    ]
    print_table(("Prompts", "Tokens/step", "Range", "Minutes"), rows)


def distill(
    shared: o.ModelFlags,
    reading: o.ReadingFlags,
    prompts: o.Prompts = None,
    drafter: Annotated[str | None, Option(help="The kind to train, A+B, or auto.")] = None,
    limit: o.Limit = None,
    max_tokens: o.MaxTokens = None,
    keep_answers: Annotated[
        bool, Option("--keep-answers", help="Train on the file's answers, not the target's.")
    ] = False,
    upstreams: o.Upstreams = None,
    extractor: o.Extractor = None,
    dry: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Train a drafter on the target's answers, and register it. Run it again to resume."""
    flags = {
        "training.kind": drafter,
        "distill.prompts": prompts,
        "distill.limit": limit,
        "distill.max_tokens": max_tokens,
        "distill.keep_answers": keep_answers or None,
        "backend.upstreams": upstreams or None,
        "backend.extractor": extractor,
        **o.settings("reading", reading),
    }
    config = shared.configure(flags, dry)
    if dry:
        print_dry_run(config, ["distill"], as_json)
    with progress("Starting"):
        from draftloop.pipelines import distill as pipeline

    (print_json if as_json else _print_distilled)(pipeline.distill(config))


def _print_distilled(result: "Distilled") -> None:
    for kind, speed in result.audition.items():
        print(f"{kind} would make {speed:.1f} tokens a second after a short training run.")
    role = "the champion" if result.champion else "not promoted"
    print(
        f"Version {result.version} makes {result.tokens_per_step:.2f} tokens per step on held-out "
        f"prompts, and is {role} ({result.decision})."
    )
    if result.next_step:
        print(result.next_step)


def run(
    shared: o.SharedFlags,
    pipeline: Annotated[Path, Argument(help="A config file that lists steps.")],
    target: o.Target = None,
    revision: o.Revision = None,
    dry: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Run the steps of a pipeline file, in order."""
    config = shared.configure({"target": target, "revision": revision}, dry, base=pipeline)
    if not config.steps:
        raise UserError(f"{pipeline}: it lists no steps. Add, for example, steps: [distill].")
    endless = {"serve", "retrain"} if config.learn.every_seconds else {"serve"}
    for step in endless.intersection(config.steps[:-1]):
        raise UserError(f"{pipeline}: {step} never ends, so it must be the last step.")
    if dry:
        print_dry_run(config, config.steps, as_json)
    with progress("Starting"):
        from draftloop.bench.run import bench
        from draftloop.data.prompts import read_prompts
        from draftloop.pipelines.distill import distill
        from draftloop.pipelines.learner import retrain

    # A later step's bad input should not come to light after an hour of training.
    if "serve" in config.steps:
        check_port(config.serve.host, config.serve.port)
    if "bench" in config.steps:
        name, limit = config.bench.prompts, config.bench.limit
        list(read_prompts(name, limit, config.reading, "bench.prompts", config.storage.endpoint))

    steps: dict[str, Any] = {"distill": (distill, _print_distilled), "bench": (bench, print_bench)}
    steps["retrain"] = retrain, print_retrained
    results = []
    for step in (step for step in config.steps if step not in endless):
        perform, show = steps[step]
        results.append({"step": step, "result": perform(config)})
        if not as_json:
            show(results[-1]["result"])
    if config.steps[-1] == "retrain" and "retrain" in endless:
        retrain_until_stopped(config, as_json)
    if as_json:
        print_json(results)
    if "serve" in config.steps:
        serve_until_stopped(config)


def demo(shared: o.SharedFlags, as_json: o.Json = False) -> None:
    """Distill a drafter for a small model, serve it, swap it in, and let it learn."""
    from draftloop.demo.narrator import Narrator
    from draftloop.pipelines.progress import console

    with Narrator(console) as narrator:
        from draftloop.demo.run import RECIPE, run_demo

        report = run_demo(shared.configure(base=RECIPE), narrator)
    if as_json:
        print_json(report)
    else:
        stages = {
            "Before: lookup": report.before,
            "Distilled": report.after,
            "Distilled, after the shift": report.shifted,
            "Retrained, after the shift": report.learned,
        }
        print_table(
            ("", "Tokens/s", "Plain beside it", "Speed-up", "Tokens/step", "Same text"),
            [
                (name, x.tokens_per_second, x.plain_tokens_per_second, x.speedup,
                 x.tokens_per_step, x.identical)
                for name, x in stages.items() if x
            ],
        )  # fmt: skip
        same = "the same as" if report.identical else "NOT the same as"
        print(
            f"\nThe drafter was swapped in under {report.requests_during_swap} streamed requests. "
            f"Every text was {same} plain decoding's.\n"
            f"Its learning from traffic {report.learning}.\n"
            f"See its speed over time: draftloop report --home {report.home}\n"
            f"See its training: draftloop ui --home {report.home}"
        )
    raise Exit(0 if report.identical else 1)
