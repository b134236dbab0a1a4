"""The errors that are a user's to fix, and how any error is described in a log."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

_DEVICE_ERRORS = ("OutOfMemoryError", "AcceleratorError")  # torch's, which is slow to import


class UserError(ValueError):
    """Bad input. The message says what was wrong, where, and what to do.

    The command line prints it without a traceback.
    """


class RequestError(UserError):
    """One request cannot be served. `field` names the option at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


def describe(error: BaseException) -> str:
    """The error's type, with its message only if such an error never quotes a request."""
    name = type(error).__name__
    harmless = isinstance(error, OSError | MemoryError | UserError) or name in _DEVICE_ERRORS
    return f"{name}: {error}" if harmless and not isinstance(error, RequestError) else name


def check_installed(module: str, extra: str, setting: str) -> None:
    """Refuse a `setting` that needs an optional `extra`, if its `module` is not installed."""
    if find_spec(module) is None:
        raise UserError(
            f"{setting}: this needs the extra '{extra}'. Install draftloop again, as "
            f"draftloop[{extra}]."
        )


def import_extra(module: str, extra: str, setting: str) -> ModuleType:
    check_installed(module, extra, setting)
    return import_module(module)
