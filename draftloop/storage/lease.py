"""A lock in a bucket, which expires unless its holder keeps renewing it.

Every change is a conditional write, and age is by the store's own clock, so the nodes' clocks
need not agree. An empty object is a free lock.
"""

import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path

from filelock import Timeout

from draftloop.errors import UserError
from draftloop.storage.bucket import call, put_if

SECONDS = 30
_held = threading.local()  # this thread's leases, by path


class Lease:
    def __init__(self, path: Path, seconds: float) -> None:
        self._path, self._seconds = path, seconds
        self._tag: str | None = None
        self._owner, self._safe_until = uuid.uuid4().hex, 0.0

    def take(self, own_only: bool = False) -> bool:
        try:
            found = call("head_object", self._path)
        except FileNotFoundError:
            return not own_only and self._write(None)
        now = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])
        stated = {name.lower(): value for name, value in found["Metadata"].items()}
        if stated.get("owner") == self._owner:  # a write arrived, and its reply was lost
            return self._write(found["ETag"])
        # Both times are whole seconds, so an age can seem one too high.
        age = (now - found["LastModified"]).total_seconds() - 1
        free = not found["ContentLength"] or age >= float(stated.get("seconds", SECONDS))
        return free and not own_only and self._write(found["ETag"])

    def renew_until(self, released: threading.Event) -> None:
        while not released.wait(self._seconds / 5):
            with suppress(Exception):  # the next try may be in time
                if not (self._write(self._tag) or self.take(own_only=True)):
                    self._safe_until = 0.0

    def confirm(self) -> None:
        if time.monotonic() > self._safe_until:
            raise UserError(f"The lock {self._path} could not be renewed in time. Try again.")

    def release(self) -> None:
        with suppress(Exception):  # it will expire
            put_if(self._path, self._tag, b"")

    def _write(self, over: str | None) -> bool:
        began = time.monotonic()
        stated = {"owner": self._owner, "seconds": str(self._seconds)}
        if tag := put_if(self._path, over, uuid.uuid4().bytes, **stated):
            self._tag, self._safe_until = tag, began + self._seconds
        return tag is not None


@contextmanager
def leased(path: Path, timeout: float, seconds: float = SECONDS) -> Iterator[None]:
    """Hold the lease at `path` for the block. A negative `timeout` waits for ever."""
    lease, deadline = Lease(path, seconds), time.monotonic() + timeout
    while not lease.take():
        if timeout >= 0 and time.monotonic() >= deadline:
            raise Timeout(str(path))
        time.sleep(random.uniform(0.05, 0.4))
    released = threading.Event()
    renewer = threading.Thread(target=lease.renew_until, args=(released,), daemon=True)
    renewer.start()
    vars(_held)[str(path)] = lease
    try:
        yield
    finally:
        del vars(_held)[str(path)]
        released.set()
        renewer.join()
        lease.release()


def holds(path: Path) -> bool:
    return str(path) in vars(_held)


def confirm_all() -> None:
    """Raises if this thread has lost any lock that it believes it holds."""
    for lease in vars(_held).values():
        lease.confirm()
