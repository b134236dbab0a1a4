"""The home folder, and writes that a crash cannot leave half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from draftloop.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which becomes `path` once the block has finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Clear up after writers that were killed. No other may be at work in `folder`."""
    for path in (*folder.glob(".*.partial"), *folder.glob(".tmp*")):  # ours, and safetensors'
        path.unlink()


def make_home(home: Path) -> Path:
    """Traces hold users' text, so a new home is private to its owner."""
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--home {home}: cannot make this folder: {error.strerror}.") from error
    return home
