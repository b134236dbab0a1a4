"""Replicas tell training that they are busy, and training then mostly waits."""

import time
from contextlib import suppress
from pathlib import Path

from draftloop.storage.home import private_file

_BEAT = 0.5  # seconds between a busy replica's marks
_REST = 3  # times as long as the work before it
_LONGEST_REST = 10.0
_MARKER = "traffic/busy"


class Heartbeat:
    def __init__(self, home: Path) -> None:
        self._path, self._last = home / _MARKER, 0.0

    def beat(self) -> None:
        if (now := time.monotonic()) - self._last > _BEAT:
            self._last = now
            with suppress(OSError):
                private_file(self._path).touch()


class Courtesy:
    """Makes training rest while replicas are busy.

    Priorities would not do: a GPU has none, and a CPU's stop at a control group's edge.
    """

    def __init__(self, home: Path) -> None:
        self._path, self._resumed = home / _MARKER, time.monotonic()

    def give_way(self) -> None:
        """Rest if a replica is busy. Call this between small pieces of work."""
        now = time.monotonic()
        until = now + min(_LONGEST_REST, _REST * (now - self._resumed))
        while (left := until - time.monotonic()) > 0 and self._serving():
            time.sleep(min(left, _BEAT / 2))
        self._resumed = time.monotonic()

    def _serving(self) -> bool:
        try:
            return time.time() - self._path.stat().st_mtime < 3 * _BEAT
        except OSError:
            return False
