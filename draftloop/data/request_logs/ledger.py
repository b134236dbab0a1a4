"""Which requests have been ingested, so that none is stored twice. It holds no text.

It outlives the traces. So a log that is read again brings back nothing that has expired or was
forgotten. It is one SQLite file, which is changed in a copy and then replaced, as a bucket needs.
"""

import hashlib
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from draftloop import storage
from draftloop.data.traffic import Traffic
from draftloop.data.traffic_files import LOCK
from draftloop.errors import UserError
from draftloop.storage.home import make_folder

FORMAT = 1
_WRITING, _DONE, _INTERRUPTED = range(3)
_SCHEMA = f"""
    PRAGMA user_version = {FORMAT};
    CREATE TABLE requests (
        id INTEGER, place INTEGER, seen REAL, state INTEGER, PRIMARY KEY (id, place)
    ) WITHOUT ROWID;
    CREATE INDEX writing ON requests (place) WHERE state = {_WRITING};
"""


class Known(NamedTuple):
    seen: float | None  # when it was first ingested, for any target and route
    done: bool  # for this target and route


class Ledger:
    """The ledger as one target and route see it. `opened` makes one."""

    def __init__(self, path: Path, copy: Path, database: sqlite3.Connection, place: str) -> None:
        self._path, self._copy, self._database = path, copy, database
        self._place = int.from_bytes(hashlib.sha256(place.encode()).digest()[:4])

    def trace_id(self, request: int) -> str:
        """Unique to the route, or forgetting one route's copy would taint another's versions."""
        return f"{self._place:08x}{request:016x}"

    def look_up(self, request: int) -> Known:
        query = f"SELECT min(seen), max(place = ? AND state = {_DONE}) FROM requests WHERE id = ?"
        seen, done = self._database.execute(query, (self._place, request)).fetchone()
        return Known(seen, bool(done))

    @contextmanager
    def writing(self, requests: Iterable[int], now: float) -> Iterator[None]:
        """Note the requests before their traces are written, and as done afterwards."""
        noted = self._database.executemany(
            f"INSERT INTO requests VALUES (?, ?, ?, {_WRITING}) "
            f"ON CONFLICT (id, place) DO UPDATE SET state = {_WRITING}",
            ((request, self._place, now) for request in requests),
        )
        if noted.rowcount > 0:
            self._save()
        yield
        if self._end_writing(_DONE):
            self._save()

    def recover(self, traffic: Traffic) -> None:
        """After an ingest that was killed, find out which of its traces it had written."""
        if self._end_writing(_INTERRUPTED):
            ours = f"{self._place:08x}"
            ids = (str(trace.id) for trace in traffic.traces() if trace.ingested)
            self._database.executemany(
                f"UPDATE requests SET state = {_DONE} WHERE id = ? AND place = ?",
                ((int(x.removeprefix(ours), 16), self._place) for x in ids if x.startswith(ours)),
            )
            self._save()

    def _end_writing(self, state: int) -> int:
        query = f"UPDATE requests SET state = ? WHERE place = ? AND state = {_WRITING}"
        return self._database.execute(query, (state, self._place)).rowcount

    def _save(self) -> None:
        self._database.commit()
        with storage.replacing(self._path) as scratch:
            shutil.copyfile(self._copy, scratch)


@contextmanager
def opened(root: Path, traffic: Traffic, fingerprint: str, scratch: Path) -> Iterator[Ledger]:
    """Yields the ledger, once any other ingest under this root has ended."""
    folder = make_folder(root, "traffic", "ingested")
    path, copy = folder / "requests.db", scratch / "requests.db"
    with storage.locked(folder / LOCK):
        storage.remove_partial_files(folder)
        with suppress(FileNotFoundError), path.open("rb") as stored, copy.open("wb") as copied:
            shutil.copyfileobj(stored, copied)
        with closing(sqlite3.connect(copy)) as database:
            _prepare(database, path)
            ledger = Ledger(path, copy, database, f"{traffic.folder.name} {fingerprint}")
            ledger.recover(traffic)
            yield ledger


def _prepare(database: sqlite3.Connection, path: Path) -> None:
    try:
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        [found] = database.execute("PRAGMA user_version").fetchone()
    except sqlite3.DatabaseError as error:
        raise UserError(
            f"{path}: it is damaged ({error}). If you delete it, logs that were ingested before "
            "will count as new."
        ) from error
    if found == 0:
        database.executescript(_SCHEMA)
    elif found != FORMAT:
        raise UserError(f"{path}: ledger format {found}, but this release reads {FORMAT}.")
