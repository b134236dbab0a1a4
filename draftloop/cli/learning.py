"""Commands on captured traffic: retrain and forget."""

import re
import time
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

from typer import Option

from draftloop.cli import options as o
from draftloop.cli.output import print_dry_run, print_json
from draftloop.config import Config
from draftloop.errors import UserError
from draftloop.pipelines.progress import progress
from draftloop.pipelines.retention import expire, folder_model

if TYPE_CHECKING:
    from draftloop.pipelines.retrain import Retrained

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MOMENT = "A time, such as 2026-03-01T12:00, or an age, such as 7d."


def retrain(
    shared: o.ModelFlags,
    every: Annotated[str | None, Option(help="Repeat for ever, with a period such as 30m.")] = None,
    wait: Annotated[
        str | None, Option(help="Stay for the challenger's trial, up to 20m, say.")
    ] = None,
    upstreams: o.Upstreams = None,
    extractor: o.Extractor = None,
    dry: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Train on captured traffic. A version that passes the gate becomes the challenger."""
    flags = {
        "learn.every_seconds": _period("--every", every),
        "learn.wait_seconds": _period("--wait", wait),
        "backend.upstreams": upstreams or None,
        "backend.extractor": extractor,
    }
    config = shared.configure(flags, dry)
    if dry:
        print_dry_run(config, ["retrain"], as_json)
    if config.learn.every_seconds:
        retrain_until_stopped(config, as_json)
    else:
        with progress("Retraining"):
            from draftloop.pipelines import learner

            learner.lower_priority()
            result = learner.retrain(config)
        (print_json if as_json else print_retrained)(result)
        if result.error:
            raise UserError(f"Not every server holds its version. {result.error}")


def retrain_until_stopped(config: Config, as_json: bool) -> None:
    if as_json:
        raise UserError("--json prints one value, and retraining with a period never ends.")
    with progress("Starting"):
        from draftloop.pipelines import learner

    learner.lower_priority()
    learner.retrain_every(config, print_retrained)


def print_retrained(result: "Retrained") -> None:
    if result.version is None:
        print(f"Nothing was trained ({result.decision}).", flush=True)
    else:
        role = "the challenger" if result.challenger else "not served"
        role = "the champion" if result.champion else role
        print(f"Version {result.version} is {role} ({result.decision}).", flush=True)


def forget(
    shared: o.RouteFlags,
    user: Annotated[
        str | None, Option(help="The `user` or `safety_identifier` that they gave.")
    ] = None,
    before: Annotated[str | None, Option(help=_MOMENT)] = None,
    after: Annotated[str | None, Option(help=_MOMENT)] = None,
    everything: Annotated[bool, Option("--all", help="With no other choice: all of it.")] = False,
    as_json: o.Json = False,
) -> None:
    """Delete the captured traffic that meets every choice, and list the versions trained on it."""
    config, named = shared.select()
    now = time.time()
    if not (everything or shared.route or user or before or after):
        raise UserError("Say what to forget: --route, --user, --before, --after, or --all.")
    if "" in (user, before, after):
        raise UserError("--user, --before and --after cannot be empty.")
    span = _moment("--after", after, 0.0), min(now, _moment("--before", before, now))
    from draftloop.data.traffic import Selection, user_key
    from draftloop.pipelines import forget as forgetting

    model = config.target and folder_model(config.target)
    selection = Selection(*span, user and user_key(user), named, model)
    result = forgetting.forget(config.locations, selection)
    expire(config)
    if as_json:
        print_json(result)
        return
    print(f"Deleted {result.traces} traces, and their training samples.")
    for entry in result.versions:
        aliases = f" ({', '.join(entry.aliases)})" if entry.aliases else ""
        print(
            f"Trained on them: version {entry.version}{aliases} of {entry.target}, "
            f"route {entry.route}."
        )


def _period(flag: str, text: str | None) -> float | None:
    if text is not None and not _duration(text):
        raise UserError(f"{flag} {text}: give a period such as 90s, 30m, 6h or 1d.")
    return None if text is None else _duration(text)


def _duration(text: str) -> float | None:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", text)
    return float(found[1]) * _UNITS[found[2]] if found else None


def _moment(flag: str, text: str | None, default: float) -> float:
    if text is None:
        return default
    if (age := _duration(text)) is not None:
        return time.time() - age
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        raise UserError(
            f"{flag} {text}: give a time such as 2026-03-01T12:00, or an age such as 7d."
        ) from None
