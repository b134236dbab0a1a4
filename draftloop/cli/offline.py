"""Commands that run the engine offline, with no server: generate and check."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from draftloop.cli import options as o
from draftloop.cli.output import print_draft, print_json
from draftloop.cluster.remote import delegate
from draftloop.config import Config, given

if TYPE_CHECKING:
    from draftloop.engine.options import Sampling


def generate(
    shared: o.ModelFlags,
    prompt: Annotated[str, Argument(help="A user's message.")],
    drafter: o.Drafter = None,
    max_tokens: o.MaxTokens = 256,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, Option(help="0 is no limit.")] = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    show_drafts: Annotated[
        bool, Option("--show-drafts", help="Colour the tokens that were accepted drafts.")
    ] = False,
    budget: o.Budget = None,
    as_json: o.Json = False,
) -> None:
    """Write one answer, with no server."""
    config = shared.configure({"drafter": drafter, "engine.budget": budget})
    from draftloop.engine.options import Sampling

    draws = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    sampling = Sampling.checked(given({"max_tokens": max_tokens, **draws}))
    if rule := _printing(config, _answer, prompt, sampling, show_drafts, as_json):
        print(f"This answer is not exact: it was relaxed by {rule}.", file=sys.stderr)


def _printing(config: Config, function: Callable[..., Any], *arguments: Any) -> Any:
    """Run `function` here or on the cluster. Output from there is printed when it has ended."""
    if not config.delegates:
        return function(config, *arguments)
    result, printed = delegate(config, "evaluate", _with_stdout, function, *arguments)
    print(printed, end="")
    return result


def _with_stdout(config: Config, function: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    with redirect_stdout(StringIO()) as printed:
        return function(config, *arguments), printed.getvalue()


def _answer(
    config: Config, prompt: str, sampling: "Sampling", show_drafts: bool, as_json: bool
) -> str | None:
    """Print the answer, and return the relaxed rule that was applied, if any."""
    from draftloop.chat.prompt import encode_chat
    from draftloop.engine.engine import Engine
    from draftloop.engine.request import AnswerText
    from draftloop.registry.gated import passed_rule
    from draftloop.registry.resolve import open_target, resolve_drafter

    model, versions = open_target(config)
    resolved = resolve_drafter(config.drafter, model, versions)
    gated = passed_rule(config, model, versions, resolved)
    rule = gated.pick(resolved, sampling) if gated else None
    engine, source = Engine(model, config.engine), model.source
    tokens = encode_chat(source, [{"role": "user", "content": prompt}])
    request = engine.request(tokens, sampling, resolved, chat=True, rule=rule)
    stream = AnswerText(request)
    engine.add(request)
    while engine.busy:
        known, steps = len(request.text), request.steps
        engine.step()
        if not as_json:
            drafts = sum(request.accepted[steps:]) if show_drafts else 0
            print_draft(stream.read(min(known + drafts, len(request.text)), finished=False))
            print(stream.read(len(request.text), finished=not engine.busy), end="", flush=True)
    if as_json:
        answer = {"text": request.answer_text(), "finish_reason": request.finish_reason}
        print_json(answer | {"tokens": len(request.answer), "speculation": request.speculation()})
    else:
        print()
    return str(request.rule) if request.rule else None


def check(
    shared: o.SharedFlags,
    target: Annotated[str | None, Option(help="A random model by default.")] = None,
    revision: o.Revision = None,
    drafter: o.Drafter = None,
    route: o.Route = None,
    as_json: o.Json = False,
) -> None:
    """Prove losslessness and the fast paths on this machine. Exits 1 if a check fails."""
    flags = {"target": target, "revision": revision, "drafter": drafter, "route": route}
    raise Exit(_printing(shared.configure(flags), _check, drafter, as_json))


def _check(config: Config, drafter: str | None, as_json: bool) -> int:
    from draftloop.check.report import check_and_print
    from draftloop.registry.resolve import open_target, resolve_drafter

    model, resolved = None, None
    if config.target or drafter not in (None, "lookup", "none"):
        model, versions = open_target(config)
        resolved = resolve_drafter(config.drafter, model, versions)
    return check_and_print(config.engine, model, resolved, as_json)
