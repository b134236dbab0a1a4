"""What running processes say of themselves, for `status`. No record holds a user's text.

    status/<kind>-<id>.json

Each process rewrites its own file, in the home or the bucket, and deletes it when it ends. A killed
one cannot, so a record counts only while it is fresh.
"""

import json
import logging
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from draftloop import storage
from draftloop.errors import UserError
from draftloop.storage.home import make_folder

log = logging.getLogger(__name__)

FORMAT = 1
_LOOK_SECONDS = 2.0  # between two looks for a change
_REWRITE_SECONDS, _FRESH_SECONDS, _ABANDONED_SECONDS = 10, 40, 3600


@dataclass(frozen=True)
class ReplicaRecord:
    target: str
    name: str
    route: str  # the server's own, which `drafter` and `version` are of
    drafter: str  # its kind
    version: int | None
    routes: dict[str, dict[str, int | None]]  # each one's loaded `champion` and `challenger`
    upstreams: list[dict[str, Any]]  # as in /drafters
    error: str | None


@dataclass(frozen=True)
class LearnerRecord:
    """A learning loop, with the settings that only it knows."""

    target: str
    route: str | None  # None: every route
    started: float
    new_tokens: int
    period_seconds: float
    canary_requests: int
    next_retrain: float | None = None  # if it goes by the clock alone, as `retrain --every` does


@dataclass(frozen=True)
class RetrainRecord:
    target: str
    route: str
    trigger: str
    started: float
    stage: str
    done: int = 0
    total: int = 0  # 0 for a stage that counts nothing
    seconds_left: float | None = None  # in this stage, at its pace so far


Record = ReplicaRecord | LearnerRecord | RetrainRecord
_KINDS = {"replica": ReplicaRecord, "learner": LearnerRecord, "retrain": RetrainRecord}


class Publisher:
    """Keeps one record up to date, on a thread of its own. Nothing waits for it, or fails by it."""

    def __init__(self, root: Path, current: Callable[[], Record]) -> None:
        self._root, self._current, self._closed = root, current, threading.Event()
        kind = next(name for name, own in _KINDS.items() if isinstance(current(), own))
        self._file = root / "status" / f"{kind}-{uuid.uuid4().hex}.json"
        self._thread = threading.Thread(target=self._run, name="status", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_LOOK_SECONDS)  # a bucket may hang

    def _run(self) -> None:
        written, when = None, 0.0
        while not self._closed.is_set():
            try:
                record, now = self._current(), time.time()
                if written is None:
                    _remove_abandoned(self._root)
                if record != written or now - when >= _REWRITE_SECONDS:
                    make_folder(self._root, "status")
                    stored = {"format": FORMAT, "time": now, "record": asdict(record)}
                    storage.write_text(self._file, json.dumps(stored))
                    written, when = record, now
            except Exception:  # a full disk or an outage, which the process's real work reports
                log.debug("The status record was not written.", exc_info=True)
            self._closed.wait(_LOOK_SECONDS)
        with suppress(Exception):  # it will go stale instead
            storage.delete(self._file)


def read_records(root: Path, now: float) -> list[Record]:
    """The records of the processes that are running."""
    records: list[Record] = []
    for file, kind, stored in _stored(root):
        if now - stored["time"] < _FRESH_SECONDS:
            if (found := stored["format"]) != FORMAT:
                raise UserError(f"{file}: status format {found}, but this release reads {FORMAT}.")
            records.append(_KINDS[kind](**stored["record"]))
    return records


def _remove_abandoned(root: Path) -> None:
    for file, _, stored in _stored(root):
        if time.time() - stored["time"] > _ABANDONED_SECONDS:
            storage.delete(file)


def _stored(root: Path) -> list[tuple[Path, str, dict[str, Any]]]:
    found = []
    for file in storage.listing(root / "status", f"*-{'?' * 32}.json"):
        if (kind := file.name.partition("-")[0]) in _KINDS:
            # Its process has just ended, or the power was cut.
            with suppress(FileNotFoundError, json.JSONDecodeError):
                found.append((file, kind, json.loads(file.read_text())))
    return found
