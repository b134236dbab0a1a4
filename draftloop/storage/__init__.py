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
from draftloop.storage.home import PRIVATE_FILE, keep_private, private_file, private_folder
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


def _objects(folder: Any) -> dict[str, dict[str, Any]]:
    try:
        listed = folder.fs.ls(folder.path, detail=True)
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
def fetched(folder: Any) -> Iterator[Path]:
    """The folder itself, or a copy of its files on this node."""
    if not in_bucket(folder):
        yield folder
        return
    with scratch_folder() as copy:
        for name in names(folder):
            folder.fs.get_file((folder / name).path, str(copy / name))
        yield copy


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which becomes the private file `path` once the block has finished.

    So a crash leaves the old file or the new one, and never a part.
    """
    if in_bucket(path):  # where an object appears whole or not at all
        place: Any = path
        with scratch_folder() as folder:
            yield folder / path.name
            place.fs.put_file(str(folder / path.name), place.path)
        return
    scratch = private_folder(path.parent) / f".{path.name}.{os.getpid()}.partial"
    try:
        scratch.touch(PRIVATE_FILE)
        yield scratch
        keep_private(scratch)  # some writers replace the file that they are given
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text)


def remove_partial_files(folder: Path) -> None:
    """Clear up after writers that were killed. No other may be at work in `folder`."""
    if in_bucket(folder):
        return
    for path in (*folder.glob(".*.partial"), *folder.glob(".tmp*")):  # ours, and safetensors'
        path.unlink()
