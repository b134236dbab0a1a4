"""Where traces and work in progress are kept: under the home, or in a bucket that nodes share.

Either way a place is a path. One in a bucket is a `UPath`, which behaves as a `Path` does, and
these functions cover the few things that differ.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from draftloop.storage import bucket
from draftloop.storage.bucket import in_bucket
from draftloop.storage.home import PRIVATE_FILE, private_file
from draftloop.storage.lease import SECONDS, leased
from draftloop.storage.scratch import scratch_folder

if TYPE_CHECKING:
    from draftloop.config import Locations, StorageConfig


def root(locations: "Locations") -> Path:
    """The bucket's prefix if one is set, and otherwise the home."""
    uri = locations.storage.uri
    return locations.home if uri is None else bucket.path(uri, locations.storage.endpoint)


def check(settings: "StorageConfig") -> None:
    """Try the bucket, if one is set. Call it before long work, to name a wrong setting at once."""
    if settings.uri:
        bucket.check(bucket.path(settings.uri, settings.endpoint))


def locked(path: Path, timeout: float = -1) -> AbstractContextManager[object]:
    """A file lock, or a lease in a bucket. Entering it may raise filelock's `Timeout`."""
    if in_bucket(path):
        return leased(path, timeout)
    return FileLock(private_file(path), timeout, mode=PRIVATE_FILE)


def lock_lingers(path: Path) -> float:
    """For how many seconds a lock at `path` can outlive its holder."""
    return SECONDS + 2 if in_bucket(path) else 0


def listing(folder: Path, pattern: str = "*") -> list[Path]:
    """The matching paths in a folder, sorted. Unlike `glob`, it raises if it cannot read it."""
    return [folder / name for name in sorted(names(folder)) if fnmatchcase(name, pattern)]


def names(folder: Path) -> list[str]:
    """The names in a folder. A missing folder has none."""
    if in_bucket(folder):
        return list(_objects(folder))
    return [entry.name for entry in _entries(folder)]


def subfolders(folder: Path) -> list[Path]:
    if in_bucket(folder):
        found = [name for name, entry in _objects(folder).items() if entry["type"] == "directory"]
    else:
        found = [entry.name for entry in _entries(folder) if entry.is_dir()]
    return [folder / name for name in sorted(found)]


def sizes(folder: Path) -> dict[str, int]:
    """The size of each file in a folder, by name. A bucket tells them all in one listing."""
    if in_bucket(folder):
        return {name: entry["size"] for name, entry in _objects(folder).items()}
    found = {}
    for entry in _entries(folder):
        with suppress(FileNotFoundError):  # it has just been deleted
            found[entry.name] = entry.stat().st_size
    return found


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except FileNotFoundError:
        return []


def _objects(folder: Path) -> dict[str, dict[str, Any]]:
    try:
        listed = filesystem(folder).ls(key(folder), detail=True)
    except FileNotFoundError:
        return {}
    return {name: entry for entry in listed if (name := entry["name"].rpartition("/")[2])}


def exists(file: Path) -> bool:
    """Whether a file exists. Unlike `Path.exists`, it raises when a request fails."""
    try:
        bucket.call("head_object", file) if in_bucket(file) else file.stat()
    except FileNotFoundError:
        return False
    return True


def delete(file: Path) -> None:
    """Delete a file that was written once, for good, or raise. One that is missing is no fault."""
    with suppress(FileNotFoundError):
        bucket.delete(file) if in_bucket(file) else file.unlink()


def delete_folder(folder: Path) -> None:
    """Delete a folder and all that is in it, or raise. One that is missing is no fault."""
    if in_bucket(folder):
        bucket.delete_under(folder)
        return
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)
    if folder.exists():  # a file that vanished meanwhile has ended the walk early
        shutil.rmtree(folder)


@contextmanager
def fetched(folder: Path) -> Iterator[Path]:
    """The folder itself, or a copy of its files on this node."""
    if not in_bucket(folder):
        yield folder
        return
    with scratch_folder() as copy:
        for file in listing(folder):
            filesystem(file).get_file(key(file), str(copy / file.name))
        yield copy


def filesystem(path: Any) -> Any:
    """The fsspec filesystem of a path in a bucket."""
    return path.fs


def key(path: Any) -> str:
    """The name of a path in a bucket, as its fsspec filesystem takes it."""
    return str(path.path)
