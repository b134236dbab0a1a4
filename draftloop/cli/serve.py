"""The `serve` command."""

import time
from typing import Annotated

from typer import Option

from draftloop.cli import options as o
from draftloop.cli.output import print_dry_run
from draftloop.cli.status import events_on_console
from draftloop.config import Config
from draftloop.pipelines.progress import console
from draftloop.serve.ports import check_port


def serve(
    shared: o.ModelFlags,
    drafter: o.Drafter = None,
    port: Annotated[int | None, Option(help="8000 by default.")] = None,
    host: Annotated[str | None, Option(help="Loopback by default.")] = None,
    replicas: Annotated[str | None, Option(help="N, or MIN:MAX to autoscale.")] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="The model's name in the API. Repeat it for more.")
    ] = None,
    capture: Annotated[bool, Option("--capture", help="Store requests, to retrain on.")] = False,
    learn: Annotated[bool, Option("--learn", help="Capture, retrain and roll out.")] = False,
    api_key: Annotated[list[str] | None, Option(help="Serve only those who send it.")] = None,
    api_key_file: Annotated[str | None, Option(help="A key a line, then any route.")] = None,
    upstreams: o.Upstreams = None,
    backend: Annotated[str | None, Option(help="native, or vllm: each replica runs one.")] = None,
    extractor: o.Extractor = None,
    dry: o.DryRun = False,
) -> None:
    """Serve an OpenAI-compatible API, and swap in each new champion."""
    listening = {"serve.port": port, "serve.host": host, "serve.replicas": replicas}
    names = {"serve.served_model_name": served_model_name or None}
    listed = [{"key": key} for key in api_key] if api_key else None
    keys = {"serve.keys": listed, "serve.keys_file": api_key_file}
    learning = {"serve.capture": capture or None, "serve.learn": learn or None}
    behind = {"kind": backend, "upstreams": upstreams or None, "extractor": extractor}
    flags = {"drafter": drafter} | {f"backend.{name}": value for name, value in behind.items()}
    config = shared.configure(flags | listening | names | keys | learning, dry)
    if dry:
        print_dry_run(config, ["serve"])
    serve_until_stopped(config)


def serve_until_stopped(config: Config) -> None:
    check_port(config.serve.host, config.serve.port)  # before the slow imports
    from draftloop.serve.app import serving

    with serving(config) as address, events_on_console(config):
        console.print(f"Serving {config.target} at {address}/v1. Ctrl-C stops it.")
        try:
            while True:
                time.sleep(60)
        except SystemExit:  # a signal is how a server is meant to end
            console.print("Stopping.")
