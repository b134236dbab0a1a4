"""Delete captured traffic that is too old or too large, whatever its model and route.

Trace files never change, so deleting one needs no lock, and no lock can hold retention up. Each
folder is listed once. Importing this is cheap.
"""

import heapq
import json
import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from filelock import Timeout

from draftloop import storage
from draftloop.config import DEFAULT_ROUTE, CaptureConfig, Locations
from draftloop.data import traffic_files as files
from draftloop.data.traffic_files import DAMAGED, DAY, SAMPLES, TRACES
from draftloop.errors import UserError
from draftloop.storage.bucket import in_bucket
from draftloop.storage.home import make_folder

log = logging.getLogger(__name__)

POLICY_FORMAT = 1
RETRAIN_GIB = 4  # of samples that one retrain may use, even where fewer are kept
_DEFAULTS = CaptureConfig()
_ABANDONED = 3600  # seconds after which a partial file has no writer, whoever holds the lock


@dataclass(frozen=True)
class Policy:
    """The capture settings that a model's traffic is kept under, stored beside that traffic.

    Any process may delete old traffic, and most have default settings. With this record, they keep
    to the settings of the server that captured it.
    """

    retention_days: float  # for the files whose names state none
    traces_gib: float
    lessons_gib: float
    routes: tuple[str, ...] = (DEFAULT_ROUTE,)  # the known routes, which no other can crowd out
    guessed_at: float | None = None  # set if these are only the defaults of a command

    @classmethod
    def of(cls, settings: CaptureConfig, routes: Iterable[str] = ()) -> Self:
        known = tuple(sorted({DEFAULT_ROUTE, *routes}))
        return cls(settings.retention_days, settings.traces_gib, settings.lessons_gib, known)


def read_policy(root: Path, model: str) -> Policy | None:
    """A model's recorded policy, or None if it is missing or damaged."""
    path = root / "traffic" / f"{model}.policy.json"
    try:
        fields = json.loads(path.read_text())
        if (found := fields.pop("draftloop_format")) != POLICY_FORMAT:
            raise UserError(
                f"{path}: policy format {found}, but this release reads {POLICY_FORMAT}."
            )
        return Policy(**fields | {"routes": tuple(fields["routes"])})
    except (FileNotFoundError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        return None


def write_policy(root: Path, model: str, policy: Policy) -> None:
    path = make_folder(root, "traffic") / f"{model}.policy.json"
    storage.write_text(path, json.dumps({"draftloop_format": POLICY_FORMAT} | asdict(policy)))


class NotDeleted(UserError):
    """Some text that should have gone is still stored."""


class Failures:
    """Collects what could not be deleted, so that one bad file does not protect the others."""

    def __init__(self) -> None:
        self.found: list[str] = []

    @contextmanager
    def noted(self, place: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            number = getattr(error, "errno", None)  # a store's own words can quote a key
            cause = os.strerror(number) if number else type(error).__name__
            self.found.append(f"{place} ({error if isinstance(error, UserError) else cause})")

    def delete(self, folder: Path, names: Iterable[str]) -> None:
        for name in names:
            with self.noted(folder / name):
                storage.delete(folder / name)

    def __str__(self) -> str:
        found = list(dict.fromkeys(self.found))
        return ", ".join(found[:3]) + (f" and {len(found) - 3} more" if found[3:] else "")

    def check(self) -> None:
        if self.found:
            raise NotDeleted(f"Captured text may remain in {self}.")


class Sweep:
    """One pass of retention over folders of traffic.

    `model` is the one that `settings` are meant for, or None for all. With `authority`, which a
    server and a retrain have, even default settings hold for traffic that has no recorded policy.
    """

    def __init__(
        self,
        root: Path,
        settings: CaptureConfig,
        failures: Failures,
        model: str | None = None,
        authority: bool = True,
    ) -> None:
        self._root, self._settings, self._failures = root, settings, failures
        self._model, self._authority = model, authority
        self._policies: dict[str, Policy] = {}
        self._left: dict[Path, dict[str, int]] = {}  # each folder's files, with their sizes

    def run(self, folders: Sequence[Path]) -> None:
        for folder in folders:
            with self._failures.noted(folder):
                self._expire(folder)
        self._fit((TRACES, DAMAGED), self._bound("traces_gib"), 0)
        for folder, left in self._left.items():
            self._delete(folder, files.orphans(left, left))
        self._fit((SAMPLES,), self._bound("lessons_gib"), RETRAIN_GIB * 2**30)
        for folder, left in self._left.items():
            with self._failures.noted(folder):
                if not left.keys() - {files.LOCK}:
                    _remove_if_empty(self._root, folder)

    def deadline(self, folder: Path, name: str) -> float:
        """When a trace file must go. A setting that was given can shorten its time."""
        policy, stated = self._policy(folder), files.stated_retention(name)
        seconds = stated or policy.retention_days * DAY
        if self._retention_given(files.model_and_route(folder.name)[0]):
            seconds = min(seconds, self._settings.retention_days * DAY)
        start = files.first_arrival(name) or (folder / name).stat().st_mtime
        return seconds + (start if stated else max(start, policy.guessed_at or 0))

    def _retention_given(self, model: str) -> bool:
        differs = self._settings.retention_days != _DEFAULTS.retention_days
        return differs and self._model in (None, model)

    def _policy(self, folder: Path) -> Policy:
        model = files.model_and_route(folder.name)[0]
        if model not in self._policies:
            policy = read_policy(self._root, model)
            authority = self._authority or self._retention_given(model)
            if policy is None or (policy.guessed_at and authority):
                policy = Policy.of(self._settings if authority else _DEFAULTS)
                if not authority and _predates_policies(folder):
                    policy = replace(policy, guessed_at=time.time())
                if authority or policy.guessed_at:
                    self._record(model, policy)
            self._policies[model] = policy
        return self._policies[model]

    def _record(self, model: str, policy: Policy) -> None:
        with suppress(OSError):  # a full disk, on which deleting makes room
            write_policy(self._root, model, policy)
        if policy.guessed_at:
            log.warning(
                "An earlier release captured the traffic of %s, and did not record how long to "
                "keep it. The next serve or retrain applies its own capture.retention_days. "
                "Failing that, it is deleted in %g days.",
                *(model, policy.retention_days),
            )

    def _expire(self, folder: Path) -> None:
        self._policy(folder)
        self._left[folder] = left = storage.sizes(folder)
        now, traces = time.time(), [name for name in left if name.endswith((TRACES, DAMAGED))]
        self._delete(folder, [name for name in traces if self.deadline(folder, name) < now])
        if partial := list(filter(files.is_partial, left)):
            try:
                with storage.locked(folder / files.LOCK, timeout=0):
                    self._delete(folder, partial)
            except Timeout:
                old = [name for name in partial if 0 < _written(folder / name) < now - _ABANDONED]
                self._delete(folder, old)

    def _bound(self, setting: str) -> float:
        """A bound in bytes: the largest that any server was given, or a smaller one set here."""
        given = getattr(self._settings, setting)
        recorded = (
            math.inf if x.guessed_at else getattr(x, setting) for x in self._policies.values()
        )
        gib = max(recorded, default=given)
        return (gib if given == getattr(_DEFAULTS, setting) else min(gib, given)) * 2**30

    def _fit(self, kinds: tuple[str, ...], bound: float, slack: float) -> None:
        """Delete files down to a bound. A route in a retrain is spared, up to twice the bound."""
        held = {
            folder: {name: size for name, size in left.items() if name.endswith(kinds)}
            for folder, left in self._left.items()
        }
        if (total := sum(sum(sizes.values()) for sizes in held.values())) <= bound:
            return
        queues = {
            folder: sorted(sizes.items(), key=lambda file: _last_use(folder, file[0]))
            for folder, sizes in held.items()
        }
        known = {f for f in held if files.model_and_route(f.name)[1] in self._policy(f).routes}
        for folder, names in surplus(queues, known, bound).items():
            with self._failures.noted(folder):
                if total > 2 * bound + slack or not _being_retrained(self._root, folder):
                    self._delete(folder, names)

    def _delete(self, folder: Path, names: list[str]) -> None:
        self._failures.delete(folder, names)
        for name in names:
            del self._left[folder][name]


def surplus(
    queues: Mapping[Path, Sequence[tuple[str, int]]], known: set[Path], bound: float
) -> dict[Path, list[str]]:
    """The files that must go so that the rest fit, from each folder's queue of names and sizes.

    The largest folder gives way first. But anyone can make up routes, so the `known` ones give way
    to the others only while they hold more than half of the bound between them.
    """
    heaps: dict[bool, list[tuple[int, str, Path]]] = {True: [], False: []}
    held = dict.fromkeys(heaps, 0)
    for folder, queue in queues.items():
        if total := sum(size for _, size in queue):
            heapq.heappush(heaps[folder in known], (-total, folder.name, folder))
            held[folder in known] += total
    going = defaultdict[Path, list[str]](list)
    while held[True] + held[False] > bound:
        side = not held[False] or (held[True] > bound / 2 and heaps[True][0] < heaps[False][0])
        negative, _, folder = heaps[side][0]
        name, size = queues[folder][len(going[folder])]
        going[folder].append(name)
        held[side] -= size
        heapq.heapreplace(heaps[side], (negative + size, folder.name, folder))
    return going


def evict_routes(root: Path, folders: Sequence[Path], count: int) -> list[Path]:
    """Delete the traffic of the `count` folders that are least used, and return those.

    Use is the bytes of traces, which count half as much with each day of age.
    """
    now, failures = time.time(), Failures()
    held = {folder: storage.sizes(folder) for folder in folders}

    def use(folder: Path) -> float:
        traces = [(name, size) for name, size in held[folder].items() if name.endswith(TRACES)]
        ages = (max(0, now - files.first_arrival(name)) / DAY for name, _ in traces)
        return sum(size * 0.5**age for (_, size), age in zip(traces, ages, strict=True))

    evicted = sorted(folders, key=use)[:count]
    for folder in evicted:
        failures.delete(folder, [x for x in held[folder] if x.endswith((TRACES, DAMAGED, SAMPLES))])
        _remove_if_empty(root, folder)
    failures.check()
    return evicted


def _being_retrained(root: Path, folder: Path) -> bool:
    lock = root / "work" / folder.name / files.RETRAIN_LOCK
    if not storage.exists(lock):
        return False
    with suppress(Timeout), storage.locked(lock, timeout=0):
        return False
    return True


def _remove_if_empty(root: Path, folder: Path) -> None:
    """Remove a route's folder and its work folder, if they hold nothing but a free lock."""
    _remove_bare(folder, files.LOCK)
    _remove_bare(root / "work" / folder.name, files.RETRAIN_LOCK)


def _remove_bare(folder: Path, lock: str) -> None:
    if not (found := storage.names(folder)) and not in_bucket(folder):
        with suppress(OSError):  # it is gone, or a writer has just arrived
            folder.rmdir()
    elif found == [lock]:
        with suppress(Timeout), storage.locked(folder / lock, timeout=0):
            if storage.names(folder) == [lock]:
                (folder / lock).unlink()
                with suppress(OSError):
                    folder.rmdir()


def clear_retrains(locations: Locations, failures: Failures) -> None:
    """Delete what killed retrains left on this node, and running ones' samples of deleted text."""
    home, root = locations.home, storage.root(locations)
    with failures.noted(home / "work"):
        works = files.route_folders(home, "work")
        for work in works:
            with failures.noted(folder := files.retrain_folder(home, work.name)):
                if storage.exists(folder):
                    _clear_retrain(folder, root / "traffic" / work.name, failures)
        stored = {folder.name for folder in files.route_folders(root)} if works else set()
        for work in works:
            if work.name not in stored and storage.names(work) == [files.RETRAIN_LOCK]:
                _remove_bare(work, files.RETRAIN_LOCK)


def _clear_retrain(folder: Path, traffic: Path, failures: Failures) -> None:
    try:
        with storage.locked(folder.with_name(files.RETRAIN_LOCK), timeout=0):
            storage.delete_folder(folder)
    except Timeout:
        failures.delete(folder, files.orphans(storage.names(folder), storage.names(traffic)))


def _last_use(folder: Path, name: str) -> tuple[float, str]:
    """When a file was last used. A retrain touches its samples, so that others go first."""
    touched = name.endswith(SAMPLES) and not in_bucket(folder)
    return (_written(folder / name) if touched else files.first_arrival(name)), name


def _written(file: Path) -> float:
    try:
        return file.stat().st_mtime
    except FileNotFoundError:
        return 0.0


def _predates_policies(folder: Path) -> bool:
    """Whether a release that recorded no policy captured this folder: its traces are older."""
    from draftloop.data.traces import trace_format

    oldest = storage.listing(folder, f"*{TRACES}")[:1]
    return any(trace_format(file) in ("1", "2", None) for file in oldest)
