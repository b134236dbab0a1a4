"""Carry out `forget` and retention in a replica, whether or not it captures."""

import threading
import time
from collections.abc import Callable, Collection
from functools import partial

from draftloop import storage
from draftloop.cluster.logs import FaultLog
from draftloop.config import Config
from draftloop.data.traffic import Selection, forgotten
from draftloop.data.traffic_files import DAY
from draftloop.drafters.base import Origin
from draftloop.pipelines.retention import folder_model, sweep, sweep_seconds

_ROUNDS = 100  # in a retention time. Each pauses the engine, to go through all that it remembers
_CLOSING_SECONDS = 10


class Eraser:
    """Deletes forgotten and expired text. `erase` drops the selected requests from memory."""

    def __init__(
        self, config: Config, target: str, erase: Callable[[Callable[[Origin], bool]], None]
    ) -> None:
        self._config, self._model, self._erase = config, folder_model(target), erase
        self._closed, self._sweep_now = threading.Event(), threading.Event()
        # Two threads, so that a slow or absent disk does not keep text in memory.
        self._sweeper = threading.Thread(target=self._clear_disk, name="retention", daemon=True)
        self._sweeper.start()
        threading.Thread(target=self._clear_memory, name="eraser", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._sweep_now.set()
        self._sweeper.join(_CLOSING_SECONDS)

    def _clear_disk(self) -> None:
        fault_log = FaultLog()
        while True:
            self._sweep_now.clear()
            with fault_log.survived("Retention"):
                sweep(self._config)
            if not self._closed.is_set():
                self._sweep_now.wait(sweep_seconds(self._config))
            if self._closed.is_set():
                return

    def _clear_memory(self) -> None:
        fault_log, done, fresh = FaultLog(), set[Selection](), set[Selection]()
        retention, expired = self._config.capture.retention_days * DAY, time.time()
        while not self._closed.wait(self._config.serve.poll_seconds):
            with fault_log.survived("Forgetting"):
                asked = set(forgotten(storage.root(self._config.locations)))
                # Each goes twice, for a request that had yet to reach the engine the first time.
                if ours := [s for s in (asked - done) | fresh if s.model in (None, self._model)]:
                    self._erase(partial(_selected, ours))
                    self._sweep_now.set()  # a retrain's samples may lie on this node
                done, fresh = asked, asked - done
            with fault_log.survived("Dropping old requests from memory"):
                if (now := time.time()) - expired >= retention / _ROUNDS:
                    due = now - retention + retention / _ROUNDS  # before the next round
                    self._erase(partial(_selected, [Selection(0, due)]))
                    expired = now


def _selected(selections: Collection[Selection], origin: Origin) -> bool:
    return any(s.route in (None, origin.route) and s.holds(origin) for s in selections)
