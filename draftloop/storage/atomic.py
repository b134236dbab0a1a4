"""Atomic writes: a crash leaves the old file or the new one, and never a part."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from draftloop.storage.bucket import in_bucket
from draftloop.storage.home import PRIVATE_FILE, keep_private, private_folder
from draftloop.storage.scratch import scratch_folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which becomes the private file `path` once the block has finished."""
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


def remove_partial_files(folder: Path) -> None:
    """Clear up after writers that were killed. No other may be at work in `folder`."""
    if in_bucket(folder):
        return
    for path in (*folder.glob(".*.partial"), *folder.glob(".tmp*")):  # ours, and safetensors'
        path.unlink()
