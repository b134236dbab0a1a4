"""Files and folders that only their owner can read.

Modes are set file by file. A umask would also reach the caller's own files and a shared hub cache.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

from draftloop.storage.bucket import in_bucket

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
OTHERS = 0o077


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
