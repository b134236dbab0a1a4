"""Private temporary folders, which the next command removes if their owner is killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SHORT_TMP = Path("/tmp")  # for sockets, whose paths must stay below 108 bytes
_PREFIX, _LOCK, _FILES = "draftloop-", "scratch.lock", "tmp"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yields an empty folder, under `parent` or in the system's temporary folder.

    It lies inside a private one, so nothing that is done to its mode lets other users in. Its
    owner holds a lock there, which the system releases however the owner ends.
    """
    remove_abandoned_scratch(*filter(None, [parent]))
    outer = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        descriptor, unnamed = tempfile.mkstemp(dir=outer)
        with os.fdopen(descriptor) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            Path(unnamed).rename(outer / _LOCK)  # only now, so that nobody finds it unlocked
            (outer / _FILES).mkdir(mode=0o700)
            yield outer / _FILES
    finally:
        _remove(outer)


def remove_abandoned_scratch(*parents: Path) -> None:
    """Remove this user's ownerless scratch folders, from the usual places and from `parents`."""
    for parent in {SHORT_TMP, Path(tempfile.gettempdir()), *parents}:
        with suppress(OSError):
            for outer in list(parent.glob(f"{_PREFIX}*")):
                _remove_if_abandoned(outer)


def _remove_if_abandoned(outer: Path) -> None:
    with suppress(OSError):  # it has no lock, so it is not a scratch folder, or its owner lives
        if outer.lstat().st_uid == os.geteuid() and not outer.is_symlink():
            with (outer / _LOCK).open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(outer)


def _remove(outer: Path) -> None:
    """Remove a scratch folder, its lock last, so that a later command can finish the removal."""
    shutil.rmtree(outer / _FILES, ignore_errors=True)
    if not (outer / _FILES).exists():
        shutil.rmtree(outer, ignore_errors=True)
