"""Retention for a whole home and its bucket, as commands and servers run it. It needs no torch."""

import logging

from draftloop import storage
from draftloop.config import Config, target_name
from draftloop.data.retention import Failures, Sweep, clear_retrains
from draftloop.data.traffic_files import DAY, route_folders
from draftloop.errors import UserError
from draftloop.registry.store import model_name

log = logging.getLogger(__name__)


def expire(config: Config, authority: bool = False) -> None:
    """Sweep before a command. A failure is only a warning, since the command has other work."""
    try:
        sweep(config, authority)
    except UserError as error:
        log.warning("Retention could not finish. %s", error)


def sweep(config: Config, authority: bool = True) -> None:
    """Delete what is too old or too large, of every model and route, or raise `NotDeleted`.

    With `authority`, even default settings hold for traffic that has no recorded policy.
    """
    failures, model = Failures(), config.target and folder_model(config.target)
    for root in dict.fromkeys([config.home, storage.root(config.locations)]):
        with failures.noted(root):
            Sweep(root, config.capture, failures, model, authority).run(route_folders(root))
    clear_retrains(config.locations, failures)
    failures.check()


def sweep_seconds(config: Config) -> float:
    """How often a process that keeps running should sweep."""
    return min(60, max(config.serve.poll_seconds, config.capture.retention_days * DAY / 100))


def folder_model(target: str) -> str:
    """What the names of a target's folders begin with."""
    return model_name(target_name(target), "").removesuffix(".")
