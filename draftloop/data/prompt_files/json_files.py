"""JSON, as one value or as a long array, which is never held whole."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from draftloop.chat.nesting import NESTING, too_deep
from draftloop.data.prompt_files.records import MOST_CHARACTERS, TOO_LONG, BadRecord, Record
from draftloop.errors import UserError

_TOO_DEEP = f"the record is nested over {NESTING} deep"
_BLOCK = 1 << 20
_SPACE = re.compile(r"\s*")


def parse(text: str) -> Any:
    """Parse one JSON value, or return a BadRecord that says why it cannot be."""
    if len(text) > MOST_CHARACTERS:
        return BadRecord(TOO_LONG)
    try:
        return _within_limits(json.loads(text), text)
    except RecursionError:
        return BadRecord(_TOO_DEEP)
    except ValueError as error:
        return BadRecord(f"not JSON ({getattr(error, 'msg', error)})")


def _within_limits(value: Any, text: str) -> Any:
    if len(text) > MOST_CHARACTERS:
        return BadRecord(TOO_LONG)
    deep = text.count("[") + text.count("{") > NESTING and too_deep(value)
    return BadRecord(_TOO_DEEP) if deep else value


def json_document(file: IO[str], name: str) -> Iterator[Record]:
    """The items of an array, or else objects that follow each other."""
    reader = _Reader(file, name)
    reader.take("\ufeff")
    if not reader.take("["):
        while reader.peek():
            yield reader.record()
        return
    while not reader.take("]"):
        yield reader.record()
        if not reader.take(",") and reader.peek() != "]":
            raise reader.fault("not JSON (the array has no ',' or ']' here)")
    if reader.peek():
        raise reader.fault("more follows the array. A record is an object or a text, not a list")


class _Reader:
    """Reads JSON values one at a time. Unlike ijson, it knows line numbers and bounds an item."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def record(self) -> Record:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except RecursionError:
                raise self.fault(_TOO_DEEP) from None
            except ValueError as error:
                reason = f"not JSON ({getattr(error, 'msg', error)})"
                if len(self._text) - self._at > MOST_CHARACTERS:
                    raise self.fault(f"{reason}, or {TOO_LONG}") from None
                if not self._read_more():
                    raise self.fault(reason) from None
            else:
                record = Record(self._origin(), _within_limits(value, self._text[self._at : end]))
                self._move(end)
                return record

    def fault(self, reason: str) -> UserError:
        return UserError(f"{self._origin()}: {reason}.")

    def _origin(self) -> str:
        return f"{self._name}, line {self._line}"

    def _move(self, to: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, to), to

    def _read_more(self) -> bool:
        more = self._file.read(_BLOCK)
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
