"""What every format gives: records, each with its place."""

from typing import Any, NamedTuple

from draftloop.errors import UserError

MOST_CHARACTERS = 16 << 20  # in one record
TOO_LONG = f"the record has over {MOST_CHARACTERS:,} characters"


class BadRecord(UserError):
    """A record that cannot be used. Its message says what is wrong, but not where."""


class Record(NamedTuple):
    origin: str
    value: Any  # a BadRecord, if the file can be read on from behind it
