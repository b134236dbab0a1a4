"""A file as lines of text, whatever it was saved with."""

import gzip
import io
import logging
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import chardet

from draftloop.data.prompt_files.records import MOST_CHARACTERS
from draftloop.errors import UserError

log = logging.getLogger(__name__)

_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"
_BLOCK = 1 << 20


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
