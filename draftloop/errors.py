"""The errors that are a user's to fix. The command line prints them without a traceback."""


class UserError(ValueError):
    """Bad input. The message says what was wrong, where, and what to do."""


class RequestError(UserError):
    """One request cannot be served. `field` names the option at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
