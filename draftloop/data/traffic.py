"""Captured traffic: a folder per target and route, and a file of traces per batch.

`traffic_files` has their names. Whoever writes a file holds the folder's lock.
"""

import hashlib
import json
import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from safetensors import SafetensorError

from draftloop import storage
from draftloop.config import CaptureConfig
from draftloop.data import traffic_files as files
from draftloop.data.retention import Failures, Sweep
from draftloop.data.samples import write_samples
from draftloop.data.traces import DamagedTraces, Trace, read_traces, split_key, write_traces
from draftloop.data.traffic_files import DAMAGED, DAY, SAMPLES, TRACES, samples_file
from draftloop.drafters.base import Origin, Sample
from draftloop.storage.home import make_folder

log = logging.getLogger(__name__)

_PATIENCE = 5.0  # seconds that a replica waits for the lock, before it turns to other work
_FORGET_PATIENCE = 300.0
_RETRAIN_SECONDS = 3600  # a generous guess
_READERS = 8
_FORGOTTEN = "forgotten.json"
_SELECTIONS_KEPT = 1000


def user_key(user: str) -> str:
    """What a trace holds in place of a request's `user` or `safety_identifier`."""
    return hashlib.sha256(user.encode(errors="surrogatepass")).hexdigest()[:32]


@dataclass(frozen=True)
class Selection:
    """Selects traces by when their requests arrived, and by who sent them."""

    after: float
    before: float
    user: str | None = None  # a `user_key`
    route: str | None = None
    model: str | None = None  # a folder's name, without its route

    def covers(self, folder: Path) -> bool:
        model, route = files.model_and_route(folder.name)
        return self.route in (None, route) and self.model in (None, model)

    def holds(self, trace: Trace | Origin) -> bool:
        others = trace.other_senders if isinstance(trace, Trace) else ()
        identifiers = None, trace.user, trace.safety_identifier, *others
        return self.after <= trace.created <= self.before and self.user in identifiers


@dataclass(frozen=True, slots=True)
class Entry:
    """The facts about a trace that the loop's decisions need. It holds no text.

    One with no `steps` comes from a log, or from a server that reports no acceptance. It is traffic
    to train on, but no evidence about a drafter, so it has no `arm` or `version` either.
    """

    id: str
    file: Path
    row: int
    created: float  # when it joined the traffic, so an old log is new once it is ingested
    split_key: float
    tokens: int  # after the first
    steps: int
    passes: float
    arm: str | None
    version: int | None
    length: int = 0  # with the prompt
    drafted_steps: int | None = None  # of its `steps`. None in traces of formats 1 and 2
    senders: tuple[str, ...] = ()  # its `user` and `safety_identifier`, as hashes
    requested: float | None = None  # when its request arrived, which `forget` goes by


class Traffic:
    def __init__(self, root: Path, name: str) -> None:
        self.folder, self._root = root / "traffic" / name, root
        self._known: dict[Path, list[Entry]] = {}

    @classmethod
    def all(cls, root: Path) -> list["Traffic"]:
        return [cls(root, folder.name) for folder in files.route_folders(root)]

    def lock(self, timeout: float = -1) -> AbstractContextManager[object]:
        folder = make_folder(self._root, "traffic", self.folder.name)
        return storage.locked(folder / files.LOCK, timeout)

    def retraining(self, timeout: float) -> AbstractContextManager[object]:
        """The lock that a retrain holds."""
        folder = make_folder(self._root, "work", self.folder.name)
        return storage.locked(folder / files.RETRAIN_LOCK, timeout)

    def newest_fingerprint(self) -> str | None:
        """The fingerprint of the target weights that the replicas ran last."""
        names = [name for name in storage.names(self.folder) if name.endswith(TRACES)]
        newest = max(sorted(names), key=files.first_arrival, default=None)
        return newest and newest.partition("-")[0]

    def add(
        self,
        fingerprint: str,
        traces: Sequence[Trace],
        samples: Sequence[Sample],
        taps: Sequence[int],
        retention_seconds: float | None = None,
        patience: float = _PATIENCE,
    ) -> Path | None:
        """Store a batch of traces, with a sample for each of them or for none. Returns its file."""
        with self.lock(patience):
            barred, file = self.barred(), None
            if kept := [trace for trace in traces if not any(s.holds(trace) for s in barred)]:
                file = self._write(fingerprint, kept, retention_seconds)
                if len(samples) == len(kept) == len(traces):
                    with suppress(OSError, SafetensorError):  # they can be rebuilt
                        write_samples(samples_file(file, taps), samples)
            return file

    def barred(self) -> list[Selection]:
        """What `forget` was asked to delete here, which must not be stored again."""
        return [selection for selection in forgotten(self._root) if selection.covers(self.folder)]

    def entries(self, fingerprint: str) -> list[Entry]:
        """The stored traces' entries, oldest first. A file never changes, so each is read once."""
        listed = storage.listing(self.folder, f"{fingerprint}-*{TRACES}")
        new = [file for file in listed if file not in self._known]
        with ThreadPoolExecutor(_READERS) as readers:
            read = readers.map(lambda file: _summarise(file, self._read(file)), new)
            known = self._known | dict(zip(new, read, strict=True))
        self._known = {file: known[file] for file in listed}
        # A `forget` that was killed leaves a trace in both its old file and its new one.
        by_id = {entry.id: entry for file in self._known.values() for entry in file}
        return sorted(by_id.values(), key=lambda entry: entry.created)

    def traces(self) -> Iterator[Trace]:
        """Every stored trace, whichever weights wrote it, in no order."""
        listed = storage.listing(self.folder, f"*{TRACES}")
        return (trace for file in listed for trace in self._read(file))

    def forget(self, selection: Selection, deleted: set[str], failures: Failures) -> None:
        """Delete the selected traces, adding their ids to `deleted`. No failure stops it."""
        with self.lock(_FORGET_PATIENCE):
            names = storage.names(self.folder)
            samples: dict[str, list[str]] = {}
            for name in names:
                if name.endswith(SAMPLES):
                    samples.setdefault(files.traces_of(name), []).append(name)
            for name in names:
                if name.endswith(TRACES):  # however new: an ingested one holds older requests
                    with failures.noted(file := self.folder / name):
                        deleted.update(self._forget_in(file, samples.get(name, []), selection))
            # Nobody can tell whose text is in the rest.
            names = storage.names(self.folder)
            unfit = [name for name in names if name.endswith(DAMAGED) or files.is_partial(name)]
            failures.delete(self.folder, unfit + files.orphans(names, names))

    def _forget_in(self, file: Path, samples: list[str], selection: Selection) -> list[str]:
        try:
            traces = read_traces(file)
        except FileNotFoundError:
            return []
        except DamagedTraces:
            storage.delete(file)
            return []
        if gone := [str(trace.id) for trace in traces if selection.holds(trace)]:
            for name in samples:  # first, which also makes room on a full disk
                with suppress(OSError):  # as an orphan, it is tried again and reported
                    storage.delete(self.folder / name)
            if kept := [trace for trace in traces if not selection.holds(trace)]:
                self._write(file.name.partition("-")[0], kept, files.stated_retention(file.name))
            storage.delete(file)
        return gone

    def lasting(self, entries: Sequence[Entry], config: CaptureConfig) -> list[Entry]:
        """The entries that retention will not delete under a retrain that starts now."""
        sweep, now = Sweep(self._root, config, Failures()), time.time()

        @cache
        def lasts(file: Path) -> bool:
            deadline = sweep.deadline(self.folder, file.name)
            lifetime = deadline - files.first_arrival(file.name)
            return deadline - now > min(_RETRAIN_SECONDS, lifetime / 10)

        return [entry for entry in entries if lasts(entry.file)]

    def _write(self, fingerprint: str, traces: Sequence[Trace], retention: float | None) -> Path:
        first = min(trace.joined for trace in traces)
        file = self.folder / files.traces_name(fingerprint, first, retention)
        write_traces(file, traces)
        return file

    def _read(self, file: Path) -> list[Trace]:
        try:
            return read_traces(file)
        except FileNotFoundError:  # trimmed or forgotten just now
            return []
        except DamagedTraces:
            log.warning("%s is damaged. It is set aside, as *%s.", file, DAMAGED)
            with suppress(OSError):  # under either name, `forget` and retention find it
                file.rename(file.with_suffix(DAMAGED))
            return []


def forget(root: Path, selection: Selection) -> set[str]:
    """Delete the selected traces and return their ids, or raise `NotDeleted`."""
    deleted, failures = set[str](), Failures()
    delete_selected(root, selection, deleted, failures)
    failures.check()
    return deleted


def delete_selected(
    root: Path, selection: Selection, deleted: set[str], failures: Failures
) -> None:
    """Delete the selected traces, and tell replicas to drop what they hold of them."""

    def delete(failures: Failures) -> None:
        with failures.noted(root / "traffic"):
            for traffic in Traffic.all(root):
                if selection.covers(traffic.folder):
                    with failures.noted(traffic.folder):
                        traffic.forget(selection, deleted, failures)

    try:
        _bar(root, selection)
    except OSError:  # a full disk, on which deleting makes room
        delete(Failures())  # each of these is met again below
        with failures.noted(root / "traffic" / _FORGOTTEN):
            _bar(root, selection)
    delete(failures)


def _bar(root: Path, selection: Selection) -> None:
    folder = make_folder(root, "traffic")
    with storage.locked(folder / files.LOCK), storage.replacing(folder / _FORGOTTEN) as scratch:
        asked = [*forgotten(root), selection]
        recent = [s for s in asked[:-_SELECTIONS_KEPT] if s.before > time.time() - DAY]
        scratch.write_text(json.dumps([asdict(s) for s in recent + asked[-_SELECTIONS_KEPT:]]))


def forgotten(root: Path) -> list[Selection]:
    """The selections that `forget` was given: the last day's, and the last thousand."""
    path = root / "traffic" / _FORGOTTEN
    try:
        return [Selection(**fields) for fields in json.loads(path.read_text())]
    except (FileNotFoundError, json.JSONDecodeError):  # a power cut, which no replica outlives
        return []


def _summarise(file: Path, traces: list[Trace]) -> list[Entry]:
    return [
        Entry(
            id=str(trace.id),
            file=file,
            row=row,
            created=trace.joined,
            split_key=trace.conversation or split_key(trace.prompt),
            tokens=len(trace.text) - trace.prompt_length - 1,
            steps=len(trace.accepted),
            passes=trace.passes or len(trace.accepted),
            arm=trace.arm if trace.accepted else None,
            version=trace.drafter_version if trace.accepted else None,
            length=len(trace.text),
            drafted_steps=trace.drafted_steps,
            senders=trace.senders,
            requested=trace.created,
        )
        for row, trace in enumerate(traces)
        # An answer of one token leaves nothing to draft.
        if trace.accepted or len(trace.text) - trace.prompt_length > 1
    ]
