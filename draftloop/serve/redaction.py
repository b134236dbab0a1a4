"""Keep users' text out of logs. An exception's message may quote whatever caused it."""

import logging
import traceback
from typing import Any

from draftloop.errors import describe


def redact_tracebacks() -> None:
    """From now on, any logger of this process prints a traceback's lines and types alone."""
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
