"""Captured traffic: a folder per target and route, and a file of traces per batch.

A file is named `<fingerprint>-<first arrival>-<id>.parquet`, and never changes. Its lessons, a
cache, lie beside it, unless it is in a bucket.
Whoever adds or deletes a file holds the folder's lock.
"""

import hashlib
import json
import logging
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import Timeout
from safetensors import SafetensorError

from draftloop.config import CaptureConfig
from draftloop.data.lessons import trim_cache, write_lessons
from draftloop.data.traces import DamagedTraces, Trace, read_traces, split_key, write_traces
from draftloop.drafters.base import Lesson, Origin
from draftloop.files import in_bucket, make_folder, remove_partial_files, replacing
from draftloop.storage import is_folder, listing, locked, sizes

log = logging.getLogger(__name__)

_DAY = 86400
_PATIENCE = 5.0  # seconds that a replica waits for the lock, before it turns to other work
_READERS = 8
_FORGOTTEN = "forgotten.json"


def user_key(user: str) -> str:
    """What a trace holds in place of a request's `user` or `safety_identifier`."""
    return hashlib.sha256(user.encode(errors="surrogatepass")).hexdigest()[:32]


@dataclass(frozen=True)
class Selection:
    """Traces, by when their requests arrived and by whom."""

    after: float
    before: float
    user: str | None = None  # a `user_key`
    route: str | None = None
    model: str | None = None  # a folder's name, without its route

    def covers(self, folder: Path) -> bool:
        model, _, route = folder.name.rpartition(".")
        return self.route in (None, route) and self.model in (None, model)

    def holds(self, trace: Trace | Origin) -> bool:
        identifiers = None, trace.user, trace.safety_identifier
        return self.after <= trace.created <= self.before and self.user in identifiers


@dataclass(frozen=True, slots=True)
class Entry:
    """What the loop's decisions need of a trace. It holds no text."""

    id: str
    file: Path
    row: int
    created: float
    split_key: float
    tokens: int  # after the first
    steps: int
    passes: float
    arm: str | None
    version: int | None
    length: int = 0  # with the prompt
    drafted_steps: int | None = None  # of its `steps`. None in traces of formats 1 and 2


class Traffic:
    def __init__(self, root: Path, name: str) -> None:
        self.folder, self._root = root / "traffic" / name, root
        self._known: dict[Path, list[Entry]] = {}

    @classmethod
    def all(cls, root: Path) -> list["Traffic"]:
        folders = (path for path in listing(root / "traffic") if is_folder(path))
        return [cls(root, path.name) for path in folders]

    def lock(self, timeout: float = -1) -> AbstractContextManager[object]:
        return locked(make_folder(self._root, "traffic", self.folder.name) / "lock", timeout)

    def retraining(self, timeout: float) -> AbstractContextManager[object]:
        """The lock that a retrain holds."""
        return locked(make_folder(self._root, "work", self.folder.name) / "retrain.lock", timeout)

    @property
    def empty(self) -> bool:
        return not self._files()

    def newest_fingerprint(self) -> str | None:
        """That of the weights which the replicas ran last."""
        files = self._files()
        return max(files, key=_first_arrival).name.split("-")[0] if files else None

    def add(
        self,
        fingerprint: str,
        traces: Sequence[Trace],
        lessons: Sequence[Lesson],
        taps: Sequence[int],
    ) -> None:
        """`lessons` are those of all the traces, or there are none."""
        with self.lock(_PATIENCE):
            barred = [s for s in forgotten(self._root) if s.covers(self.folder)]
            kept = [trace for trace in traces if not any(s.holds(trace) for s in barred)]
            if kept:
                file = self._write(fingerprint, kept)
                if len(lessons) == len(kept) == len(traces):
                    with suppress(OSError, SafetensorError):  # they can be rebuilt
                        write_lessons(lessons_file(file, taps), lessons)

    def entries(self, fingerprint: str) -> list[Entry]:
        """Oldest first. A file never changes, so each is read once."""
        files = listing(self.folder, f"{fingerprint}-*.parquet")
        new = [file for file in files if not self._known.get(file)]
        with ThreadPoolExecutor(_READERS) as readers:
            read = readers.map(lambda file: _summarise(file, self._read(file)), new)
            known = self._known | dict(zip(new, read, strict=True))
        self._known = {file: known[file] for file in files}
        # A `forget` that was killed leaves a trace in both its old file and its new one.
        by_id = {entry.id: entry for file in self._known.values() for entry in file}
        return sorted(by_id.values(), key=lambda entry: entry.created)

    def traces(self) -> Iterator[Trace]:
        """Of every target's weights, in no order."""
        return (trace for file in self._files() for trace in self._read(file))

    def forget(self, selection: Selection) -> list[str]:
        """Returns the ids of what it deleted."""
        deleted = []
        with self.lock():
            remove_partial_files(self.folder)
            for file in self._files():
                traces = self._read(file)
                if gone := [str(trace.id) for trace in traces if selection.holds(trace)]:
                    _delete_lessons(file)  # first, which also makes room on a full disk
                    if kept := [trace for trace in traces if not selection.holds(trace)]:
                        self._write(file.name.partition("-")[0], kept)
                    _delete(file)
                    deleted += gone
            for damaged in listing(self.folder, "*.damaged"):  # nobody can tell whose text is in it
                damaged.unlink()
        return deleted

    def trim(self, config: CaptureConfig) -> None:
        """To the retention time and the size bounds, oldest first. Not under a retrain's feet."""
        with suppress(Timeout), self.retraining(timeout=0), self.lock(_PATIENCE):
            remove_partial_files(self.folder)
            listed = sizes(self.folder)
            files = [file for file in listed if file.suffix in (".parquet", ".damaged")]
            room, oldest = config.traces_gib * 2**30, time.time() - config.retention_days * _DAY
            for file in sorted(files, key=_first_arrival, reverse=True):
                room -= listed[file]
                if room < 0 or _first_arrival(file) < oldest:
                    _delete(file)
            if not in_bucket(self.folder):
                trim_cache(self.folder, config.lessons_gib * 2**30)

    def _files(self) -> list[Path]:
        return listing(self.folder, "*.parquet")

    def _write(self, fingerprint: str, traces: Sequence[Trace]) -> Path:
        first = int(min(trace.created for trace in traces))
        file = self.folder / f"{fingerprint}-{first}-{uuid.uuid4().hex[:12]}.parquet"
        write_traces(file, traces)
        return file

    def _read(self, file: Path) -> list[Trace]:
        try:
            return read_traces(file)
        except FileNotFoundError:  # trimmed or forgotten just now
            return []
        except DamagedTraces:
            log.warning("%s is damaged. It is set aside, as *.damaged.", file)
            _delete_lessons(file)
            file.rename(file.with_suffix(".damaged"))
            return []


def forget(root: Path, selection: Selection) -> set[str]:
    """Returns the ids deleted. Replicas will also drop what they have yet to write."""
    folders = [traffic for traffic in Traffic.all(root) if selection.covers(traffic.folder)]
    deleted: set[str] = set()
    try:
        _bar(root, selection)
    except OSError:  # a full disk, on which deleting makes room
        deleted.update(*(traffic.forget(selection) for traffic in folders))
        _bar(root, selection)
    folders = [traffic for traffic in Traffic.all(root) if selection.covers(traffic.folder)]
    return deleted.union(*(traffic.forget(selection) for traffic in folders))


def _bar(root: Path, selection: Selection) -> None:
    folder = make_folder(root, "traffic")
    with locked(folder / "lock"), replacing(folder / _FORGOTTEN) as scratch:
        recent = [s for s in forgotten(root) if s.before > time.time() - _DAY]
        scratch.write_text(json.dumps([asdict(s) for s in (*recent, selection)]))


def lessons_file(traces: Path, taps: Sequence[int]) -> Path:
    return traces.with_name(f"{traces.stem}-{'_'.join(map(str, taps))}.safetensors")


def forgotten(root: Path) -> list[Selection]:
    """What `forget` has been asked for, within the last day at least."""
    path = root / "traffic" / _FORGOTTEN
    try:
        return [Selection(**fields) for fields in json.loads(path.read_text())]
    except FileNotFoundError:
        return []


def _first_arrival(file: Path) -> float:
    parts = file.name.split("-")
    return float(parts[1]) if parts[1:] and parts[1].isdecimal() else file.stat().st_mtime


def _delete_lessons(file: Path) -> None:
    for path in () if in_bucket(file) else file.parent.glob(f"{file.stem}-*.safetensors"):
        path.unlink(missing_ok=True)


def _delete(file: Path) -> None:
    _delete_lessons(file)
    file.unlink(missing_ok=True)


def _summarise(file: Path, traces: list[Trace]) -> list[Entry]:
    return [
        Entry(
            id=str(trace.id),
            file=file,
            row=row,
            created=trace.created,
            split_key=split_key(trace.text[: trace.prompt_length]),
            tokens=len(trace.text) - trace.prompt_length - 1,
            steps=len(trace.accepted),
            passes=trace.passes or len(trace.accepted),
            arm=trace.arm,
            version=trace.drafter_version,
            length=len(trace.text),
            drafted_steps=trace.drafted_steps,
        )
        for row, trace in enumerate(traces)
        if trace.accepted  # an answer of one token leaves nothing to draft
    ]
