"""A file as lines of text, whatever it was saved with."""

import codecs
import gzip
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from draftloop.data.prompt_files.records import MOST_CHARACTERS
from draftloop.errors import UserError

log = logging.getLogger(__name__)

_MARKS = {  # a longer one first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BLOCK = 1 << 20


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def open_text(path: Path, encoding: str | None) -> IO[str]:
    """Bytes that the encoding lacks become lone surrogates, so that their record can be named."""
    return io.TextIOWrapper(open_bytes(path), encoding or _encoding(path), "surrogateescape")


def lines(file: IO[str]) -> Iterator[str]:
    """A line that is too long comes cut, and still too long."""
    while line := file.readline(MOST_CHARACTERS + 1):
        yield line.removeprefix("\ufeff")  # joined files have a mark each
        while line and not line.endswith("\n"):
            line = file.readline(_BLOCK)


def _encoding(path: Path) -> str:
    with open_bytes(path) as file:
        block = file.read(_BLOCK)
        for mark, name in _MARKS.items():
            if block.startswith(mark):
                return name
        if b"\0" in block[:64]:
            raise UserError(
                f"{path}: not text, or UTF-16 with no byte-order mark. Pass --encoding utf-16-le."
            )
        while block and block.isascii():
            block = file.read(_BLOCK)
        block += file.readline(_BLOCK >> 4)
    characters = len(block.decode(errors="surrogateescape"))
    broken = characters - len(block.decode(errors="ignore"))
    beyond_ascii = characters - len(block.decode("ascii", "ignore"))
    if 2 * broken < max(1, beyond_ascii):  # Windows-1252 seldom spells a whole UTF-8 character
        return "utf-8"
    log.warning("%s is not UTF-8, so it is read as Windows-1252. If not, pass --encoding.", path)
    return "cp1252"
