"""`--dry-run`: the settings that a command would run with, and what it would take."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import yaml
from typer import Exit, Option

from draftloop.cli.output import print_json
from draftloop.config import Config

Flag = Annotated[
    bool, Option("--dry-run", help="Print the settings, and estimates of time and disk.")
]


def show_and_stop(config: Config, steps: Sequence[str], as_json: bool = False) -> None:
    settings = json.loads(json.dumps(asdict(config), default=str))
    for entry in settings["serve"]["keys"]:
        entry["key"] = "(hidden)"
    if config.bench.api_key:
        settings["bench"]["api_key"] = "(hidden)"
    if uri := config.registry.uri:
        settings["registry"]["uri"] = re.sub(r"(?<=://)[^/]*@|\?.*", "", uri)
    estimates: dict[str, Any] = {}
    if "distill" in steps:
        from draftloop.pipelines.estimate import estimate

        estimates["distill"] = {k: round(x, 3) for k, x in asdict(estimate(config)).items()}
    if "serve" in steps and (config.serve.capture or config.serve.learn):
        samples = 0 if config.storage.uri else config.capture.lessons_gib
        estimates["capture"] = {"most_gib": config.capture.traces_gib + samples}
    plan = {"config": settings, "estimates": estimates}
    print_json(plan) if as_json else print(yaml.safe_dump(plan, sort_keys=False), end="")
    raise Exit
