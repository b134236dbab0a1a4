"""Logging in processes that keep running: each fault once, and none of the users' text."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from draftloop.errors import UserError, describe
from draftloop.storage.home import private_file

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


def redact_tracebacks() -> None:
    """From now on, any logger of this process prints a traceback's lines and types alone.

    An exception's message may quote whatever caused it.
    """
    make_record = logging.getLogRecordFactory()

    def redacted(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        if record.exc_info and (error := record.exc_info[1]):
            message = record.getMessage().replace(repr(error), describe(error))
            record.msg, record.args = f"{message}\n{_traceback(error)}", ()
            record.exc_info = None
        return record

    logging.setLogRecordFactory(redacted)


def _traceback(error: BaseException | None) -> str:
    """The error, and then what led to it."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        grouped = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else None
        error = grouped or error.__cause__ or error.__context__
    parts = ("".join(traceback.format_tb(x.__traceback__)) + describe(x) for x in chain)
    return "\nwhich followed\n".join(parts)
