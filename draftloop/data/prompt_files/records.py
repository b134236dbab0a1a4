"""What every format shares: records, each with its place, and files read as lines of text."""

import gzip
import io
import logging
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import chardet

from draftloop.errors import UserError

log = logging.getLogger(__name__)

MOST_CHARACTERS = 16 << 20  # in one record
TOO_LONG = f"the record has over {MOST_CHARACTERS:,} characters"
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"
_BLOCK = 1 << 20
_NAMED = 10  # skipped records that get a line each


class BadRecord(UserError):
    """A record that cannot be used. Its message says what is wrong, but not where."""


class BadRecords:
    """Stops at the first bad record or, with `skip`, names the first few and counts them all."""

    def __init__(self, skip: bool) -> None:
        self._skip, self.count = skip, 0

    def note(self, origin: str, fault: BadRecord) -> None:
        if not self._skip:
            raise UserError(f"{origin}: {fault}. --skip-bad skips such records.") from None
        self.count += 1
        if self.count <= _NAMED:
            log.warning("Skipping %s: %s.", origin, fault)


class Record(NamedTuple):
    origin: str
    value: Any  # a BadRecord, if the file can be read on from behind it


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def open_text(path: Path, encoding: str | None) -> IO[str]:
    """Open as text. Undecodable bytes become surrogates, so that their record can be named."""
    return io.TextIOWrapper(open_bytes(path), encoding or _encoding(path), "surrogateescape")


def lines(file: IO[str]) -> Iterator[str]:
    """A file's lines. One that is too long is cut, but still comes longer than the limit."""
    while line := file.readline(MOST_CHARACTERS + 1):
        yield line.removeprefix("\ufeff")  # joined files have a mark each
        while line and not line.endswith("\n"):
            line = file.readline(_BLOCK)


def line_records(file: IO[str], name: str, read: Callable[[str], Any]) -> Iterator[Record]:
    """A record for each line that is not blank, with the value that `read` finds in it."""
    for number, line in enumerate(lines(file), 1):
        if line.strip():
            yield Record(f"{name}, line {number}", read(line))


def _encoding(path: Path) -> str:
    """chardet's verdict on the first line that is not plain ASCII."""
    with open_bytes(path) as file:
        raw_lines = iter(partial(file.readline, _BLOCK), b"")
        line = next(filter(re.compile(rb"[\0\x80-\xff]").search, raw_lines), b"")
    name = chardet.detect(line, include_encodings=_ENCODINGS, max_bytes=_BLOCK)["encoding"]
    if name is None:
        raise UserError(f"{path}: not text in UTF-8 or Windows-1252. Pass --encoding.")
    if name == "Windows-1252":
        log.warning("%s is not UTF-8, so it is read as %s. If not, pass --encoding.", path, name)
    return name
