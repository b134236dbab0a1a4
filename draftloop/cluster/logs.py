"""Logging for loops that meet the same fault every few seconds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from draftloop.errors import UserError, describe
from draftloop.storage.permissions import private_file

log = logging.getLogger("draftloop")


class FaultLog:
    """Logs each task's fault when it begins, and again only if it changes or comes back."""

    def __init__(self) -> None:
        self.faults: dict[str, str] = {}

    @contextmanager
    def survived(self, task: str) -> Iterator[None]:
        """Log an exception from the block, and suppress it, so that the caller's loop goes on."""
        try:
            yield
        except Exception as error:
            # Not the file's name: a full disk is one fault, whichever write meets it.
            cause = getattr(error, "strerror", None) or str(error).partition("\n")[0] or repr(error)
            if isinstance(error, ValueError | LookupError) and not isinstance(error, UserError):
                cause = describe(error)  # these quote the value, which may be a user's text
            if self.faults.get(task) != cause:
                foreseen = isinstance(error, UserError | OSError)
                log.warning(
                    "%s failed, and will be tried again: %s", task, cause, exc_info=not foreseen
                )
            self.faults[task] = cause
        else:
            if self.faults.pop(task, None):
                log.info("%s works again.", task)


def log_to_file(home: Path) -> None:
    """Also log to the home's `logs/serve.log`, since nobody watches a Ray actor's output."""
    log.setLevel(logging.INFO)
    with suppress(OSError):
        handler = logging.FileHandler(private_file(home / "logs" / "serve.log"))
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
