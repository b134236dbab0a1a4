"""The home folder: what is kept in it, and the files and folders that only their owner can read.

Modes are set file by file. A umask would also reach the caller's own files and a shared hub cache.
"""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from draftloop.errors import UserError
from draftloop.storage.bucket import in_bucket
from draftloop.storage.scratch import remove_abandoned_scratch

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
OTHERS = 0o077
_FILES = ("mlflow.db", "mlflow.db-journal", "mlflow.db-shm", "mlflow.db-wal", "registry.lock")
_MODEL = r"[\w.-]+\.[a-z0-9_-]+"  # a target and a route
# What we keep in each folder of a home. Under `--home .`, the user's own files may be there too.
_FOLDERS = {
    "artifacts": r"[0-9a-f]{32}|models|copies",
    "lessons": _MODEL,
    "lineage": r".*",
    "logs": r"serve\.log.*|serve-\d+|distill|generate|retrain",
    "status": r"[a-z]+-[0-9a-f]{32}\.json",
    "traces": _MODEL,
    "traffic": r".*",
    "work": _MODEL,
}
_checked_homes: set[Path] = set()


def private_folder(folder: Path) -> Path:
    """Create a folder and its missing parents, all private. `mkdir` would leave parents open."""
    if not folder.parent.exists():
        private_folder(folder.parent)
    folder.mkdir(mode=PRIVATE_FOLDER, exist_ok=True)
    return folder


def private_file(path: Path) -> Path:
    """Create a missing file empty and private, so that a library which opens it keeps it so."""
    private_folder(path.parent)
    with suppress(FileExistsError):  # opening and closing it would release SQLite's locks
        path.touch(PRIVATE_FILE, exist_ok=False)
    return path


def keep_private(path: Path) -> None:
    """Take others' access away from a file, or from a folder and all that is in it.

    Links are not followed. Mount points and other users' files keep their modes.
    """
    if in_bucket(path):
        return
    with suppress(OSError):  # it has just been deleted, or its file system has no modes
        status = path.lstat()
        is_open = status.st_mode & OTHERS and not stat.S_ISLNK(status.st_mode)
        if is_open and status.st_uid == os.geteuid() and not (path.is_dir() and path.is_mount()):
            path.chmod(status.st_mode & PRIVATE_FOLDER)
        if stat.S_ISDIR(status.st_mode):
            for entry in path.iterdir():
                keep_private(entry)


def make_home(home: Path) -> Path:
    """Create the home if it is missing, and take others' access away from what we keep in it.

    A home that exists keeps its own mode, since it may be a mount point or a shared folder.
    """
    try:
        home.mkdir(mode=PRIVATE_FOLDER, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--home {home}: cannot make this folder: {error.strerror}.") from error
    if first := home not in _checked_homes:  # a whole walk takes a while, so it is made once
        _checked_homes.add(home)
        remove_abandoned_scratch(home)
    for name in _FILES:
        keep_private(home / name)
    for name, pattern in _FOLDERS.items():
        with suppress(OSError):
            if first or (home / name).stat().st_mode & OTHERS:
                _keep_ours_private(home / name, pattern)
    return home


def make_folder(root: Path, *names: str) -> Path:
    """A private folder under a home, or a place in a bucket, which needs no folders."""
    if in_bucket(root):
        return root.joinpath(*names)
    return private_folder(make_home(root).joinpath(*names))


def _keep_ours_private(folder: Path, pattern: str) -> None:
    entries = list(folder.iterdir())
    ours = [entry for entry in entries if re.fullmatch(pattern, entry.name)]
    for path in [folder] if ours == entries and not folder.is_symlink() else ours:
        keep_private(path)
