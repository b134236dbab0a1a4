"""Retention for a whole home and its bucket, as commands and servers run it. It needs no torch."""

import logging
import threading
from functools import partial

from draftloop import storage
from draftloop.cluster.logs import FaultLog
from draftloop.config import CaptureConfig, Config, Locations, target_name
from draftloop.data.retention import Failures, Sweep, clear_retrains
from draftloop.data.traffic_files import DAY, route_folders
from draftloop.errors import UserError
from draftloop.registry.store import model_name
from draftloop.storage.scratch import remove_abandoned_scratch

log = logging.getLogger(__name__)


def expire(config: Config, authority: bool = False) -> None:
    """Sweep before a command. A failure is only a warning, since the command has other work."""
    try:
        sweep(config.locations, config.capture, config.target, authority)
    except UserError as error:
        log.warning("Retention could not finish. %s", error)


def sweep(
    locations: Locations, capture: CaptureConfig, target: str | None, authority: bool = True
) -> None:
    """Delete what is too old or too large, of every model and route, or raise `NotDeleted`.

    With `authority`, even default settings hold for traffic that has no recorded policy.
    """
    failures, model = Failures(), target and folder_model(target)
    for root in dict.fromkeys([locations.home, storage.root(locations)]):
        with failures.noted(root):
            Sweep(root, capture, failures, model, authority).run(route_folders(root))
    clear_retrains(locations, failures)
    remove_abandoned_scratch(locations.home)  # a killed ingest's holds the text that it had read
    failures.check()


class Sweeper(threading.Thread):
    """Sweeps again and again, in a process that keeps running. Setting `wake` hastens the next."""

    def __init__(
        self, locations: Locations, capture: CaptureConfig, target: str | None, poll_seconds: float
    ) -> None:
        super().__init__(name="retention", daemon=True)
        self._sweep = partial(sweep, locations, capture, target)
        self._seconds = min(60, max(poll_seconds, capture.retention_days * DAY / 100))
        self.wake, self._closed = threading.Event(), False

    def run(self) -> None:
        fault_log = FaultLog()
        while not self._closed:
            with fault_log.survived("Retention"):
                self._sweep()
            self.wake.wait(self._seconds)
            self.wake.clear()

    def close(self) -> None:
        self._closed = True
        self.wake.set()


def folder_model(target: str) -> str:
    """What the names of a target's folders begin with."""
    return model_name(target_name(target), "").removesuffix(".")
