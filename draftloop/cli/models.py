"""Commands that run the target: serve, generate and check."""

import time
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from draftloop.cli import dry_run
from draftloop.cli import options as o
from draftloop.cli.output import print_draft, print_json
from draftloop.cluster.remote import delegate
from draftloop.config import Config, given
from draftloop.pipelines.progress import console
from draftloop.serve.ports import check_port

if TYPE_CHECKING:
    from draftloop.engine.options import Sampling


def serve(
    target: o.Target = None,
    revision: o.Revision = None,
    drafter: o.Drafter = None,
    port: Annotated[int | None, Option(help="8000 by default.")] = None,
    host: Annotated[str | None, Option(help="Loopback by default.")] = None,
    replicas: Annotated[str | None, Option(help="N, or MIN:MAX to autoscale.")] = None,
    capture: Annotated[bool, Option("--capture", help="Store requests, to retrain on.")] = False,
    learn: Annotated[bool, Option("--learn", help="Capture, retrain and roll out.")] = False,
    api_key: Annotated[list[str] | None, Option(help="Serve only those who send it.")] = None,
    api_key_file: Annotated[str | None, Option(help="A key a line, then any route.")] = None,
    route: o.Route = None,
    dry: dry_run.Flag = False,
    home: o.Home = None,
    address: o.Address = None,
    files: o.Files = None,
    sets: o.Sets = None,
) -> None:
    """Serve an OpenAI-compatible API, and swap in each new champion."""
    flags = {"target": target, "revision": revision, "drafter": drafter, "route": route}
    listening = {"serve.port": port, "serve.host": host, "serve.replicas": replicas}
    listed = [{"key": key} for key in api_key] if api_key else None
    keys = {"serve.keys": listed, "serve.keys_file": api_key_file}
    learning = {"serve.capture": capture or None, "serve.learn": learn or None}
    config = o.configure(home, address, files, sets, flags | listening | keys | learning, dry)
    if dry:
        dry_run.show_and_stop(config, ["serve"])
    serve_until_stopped(config)


def serve_until_stopped(config: Config) -> None:
    check_port(config.serve.host, config.serve.port)  # before the slow imports
    from draftloop.serve.app import serving

    with serving(config) as address:
        console.print(f"Serving {config.target} at {address}/v1. Ctrl-C stops it.")
        try:
            while True:
                time.sleep(60)
        except SystemExit:  # a signal is how a server is meant to end
            console.print("Stopping.")


def generate(
    prompt: Annotated[str, Argument(help="A user's message.")],
    target: o.Target = None,
    revision: o.Revision = None,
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
    route: o.Route = None,
    as_json: o.Json = False,
    home: o.Home = None,
    address: o.Address = None,
    files: o.Files = None,
    sets: o.Sets = None,
) -> None:
    """Write one answer, with no server."""
    flags = {"target": target, "revision": revision, "drafter": drafter, "route": route}
    config = o.configure(home, address, files, sets, flags | {"engine.budget": budget})
    from draftloop.engine.options import Sampling

    draws = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    sampling = Sampling.checked(given({"max_tokens": max_tokens, **draws}))
    _printing(config, _answer, prompt, sampling, show_drafts, as_json)


def _printing(config: Config, function: Callable[..., Any], *arguments: Any) -> Any:
    """What it prints on a cluster is printed here, once it has ended."""
    if not config.delegates:
        return function(config, *arguments)
    result, printed = delegate(config, "evaluate", _recorded, function, *arguments)
    print(printed, end="")
    return result


def _recorded(config: Config, function: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    with redirect_stdout(StringIO()) as printed:
        return function(config, *arguments), printed.getvalue()


def _answer(
    config: Config, prompt: str, sampling: "Sampling", show_drafts: bool, as_json: bool
) -> None:
    from draftloop.chat.prompt import encode_chat
    from draftloop.engine.engine import Engine
    from draftloop.engine.request import AnswerText
    from draftloop.registry.resolve import open_target, resolve_drafter

    model, versions = open_target(config)
    resolved = resolve_drafter(config.drafter, model, versions)
    engine, source = Engine(model, config.engine), model.source
    tokens = encode_chat(source, [{"role": "user", "content": prompt}])
    request = engine.request(tokens, sampling, resolved, chat=True)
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


def check(
    target: Annotated[str | None, Option(help="A random model by default.")] = None,
    revision: o.Revision = None,
    drafter: o.Drafter = None,
    route: o.Route = None,
    as_json: o.Json = False,
    home: o.Home = None,
    address: o.Address = None,
    files: o.Files = None,
    sets: o.Sets = None,
) -> None:
    """Prove losslessness and the fast paths on this machine. Exits 1 if a check fails."""
    flags = {"target": target, "revision": revision, "drafter": drafter, "route": route}
    config = o.configure(home, address, files, sets, flags)
    raise Exit(_printing(config, _check, drafter, as_json))


def _check(config: Config, drafter: str | None, as_json: bool) -> int:
    from draftloop.check.report import check_and_print
    from draftloop.registry.resolve import open_target, resolve_drafter

    model, resolved = None, None
    if config.target or drafter not in (None, "lookup", "none"):
        model, versions = open_target(config)
        resolved = resolve_drafter(config.drafter, model, versions)
    return check_and_print(config.engine, model, resolved, as_json)
