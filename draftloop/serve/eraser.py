"""Carry out `forget` and retention in a replica, whether or not it captures."""

import threading
import time
from collections.abc import Callable, Collection
from functools import partial

from draftloop import storage
from draftloop.cluster.logs import FaultLog
from draftloop.config import CaptureConfig, Locations
from draftloop.data.traffic import Selection, forgotten
from draftloop.data.traffic_files import DAY
from draftloop.drafters.base import Origin
from draftloop.pipelines.retention import Sweeper, folder_model

Erase = Callable[[Callable[[Origin], bool]], None]

_ROUNDS = 100  # in a retention time. Each pauses the engine, to go through all that it remembers
_CLOSING_SECONDS = 10


class Eraser:
    """Deletes forgotten and expired text. `erase` drops the selected requests from memory."""

    def __init__(
        self, locations: Locations, capture: CaptureConfig, target: str, pause: float, erase: Erase
    ) -> None:
        self._locations, self._retention = locations, capture.retention_days * DAY
        self._model, self._erase, self._closed = folder_model(target), erase, threading.Event()
        # Two threads, so that a slow or absent disk does not keep text in memory.
        self._sweeper = Sweeper(locations, capture, target, pause)
        self._sweeper.start()
        threading.Thread(target=self._run, args=(pause,), name="eraser", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._sweeper.close()
        self._sweeper.join(_CLOSING_SECONDS)

    def _run(self, pause: float) -> None:
        fault_log, done, fresh = FaultLog(), set[Selection](), set[Selection]()
        retention, expired = self._retention, time.time()
        interval = retention / _ROUNDS
        while not self._closed.wait(pause):
            with fault_log.survived("Forgetting"):
                asked = set(forgotten(storage.root(self._locations)))
                # Each goes twice, for a request that had yet to reach the engine the first time.
                if ours := [s for s in (asked - done) | fresh if s.model in (None, self._model)]:
                    self._erase(partial(_selected, ours))
                    self._sweeper.wake.set()  # a retrain's samples may lie on this node
                done, fresh = asked, asked - done
            with fault_log.survived("Dropping old requests from memory"):
                if (now := time.time()) - expired >= interval:
                    due = now - retention + interval + pause  # the next round may come that late
                    self._erase(partial(_selected, [Selection(0, due)]))
                    expired = now


def _selected(selections: Collection[Selection], origin: Origin) -> bool:
    return any(s.route in (None, origin.route) and s.holds(origin) for s in selections)
