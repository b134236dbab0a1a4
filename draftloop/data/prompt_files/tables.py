"""CSV and TSV. Every cell stays text."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import IO, NamedTuple

from draftloop.data.prompt_files.records import MOST_CHARACTERS, TOO_LONG, BadRecord, Record, lines
from draftloop.errors import UserError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"
_MOST_TITLE_LINES = 20


class Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return _names(self.cells)

    @property
    def spaced(self) -> bool:
        """Whether spaces follow the separators, as in prose or in a table that was typed."""
        return any(cell.startswith(" ") for cell in self.cells[1:2])


def table(file: IO[str], name: str, columns: Collection[str], quoted: bool) -> Iterator[Record]:
    """A table's records. Its header is the first row that names one of `columns`."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    rest = lines(file)
    head = list(islice(rest, _MOST_TITLE_LINES + 1))
    header = _header(head, name, columns)
    names, separator = header.names, header.separator if len(header.cells) > 1 else _NO_SEPARATOR
    rows = csv.reader(
        chain(head[header.line :], rest),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.spaced,
        strict=True,
    )
    while True:
        origin = f"{name}, line {header.line + rows.line_num + 1}"
        try:
            cells = next(rows, None)
        except csv.Error as error:  # a stray quote can swallow any number of rows, so none skips
            raise UserError(
                f"{origin}: a cell is too long, or its quotes do not pair ({error}). "
                "If quotes are only text in this file, pass --format unquoted."
            ) from None
        if cells is None:
            return
        if not any(map(str.strip, cells)) or (len(names) > 1 and _names(cells) == names):
            continue
        if sum(map(len, cells)) + len(cells) > MOST_CHARACTERS:
            yield Record(origin, BadRecord(TOO_LONG))
        elif len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            reason = f"{len(cells)} cells under {len(names)} headings"
            yield Record(origin, BadRecord(f"{reason}: quote any '{separator}' or newline"))
        else:
            filled = {key: cell or None for key, cell in zip(names, cells, strict=False)}
            yield Record(origin, filled)


def _header(head: list[str], name: str, columns: Collection[str]) -> Header:
    rows = [
        Header(number, separator, next(csv.reader([line[:10_000]], delimiter=separator)))
        for number, line in enumerate(head, 1)
        for separator in _SEPARATORS
    ]
    naming = [row for row in rows if any(cell in columns for cell in row.names)]
    if not naming:
        first = next((line.strip()[:200] for line in head if line.strip()), "")
        raise UserError(
            f"{name}: no column looks like a prompt (it begins: {first}). Pass --column, "
            "or --format text for a prompt a line with no header."
        )
    found = min(naming, key=lambda row: (row.line, -len(row.cells)))
    if twice := [column for column in columns if found.names.count(column) > 1]:
        raise UserError(f"{name}, line {found.line}: two columns are called {twice[0]}.")
    width = len(found.names)
    # It may be a row under an unknown header, or a title over the real one.
    rivals = [row for row in rows if row.line < found.line and len(row.names) >= max(2, width)]
    rivals = [row for row in rivals if row.separator == found.separator]
    rivals += [row for row in naming if width == 1 < len(row.names) and row.line <= found.line + 2]
    if len(columns) > 1 and (rival := next((x for x in rivals if not x.spaced), None)):
        raise UserError(f"{name}: line {found.line} or {rival.line} is the header. Pass --column.")
    return found


def _names(cells: list[str]) -> list[str]:
    """A header's names, without the empty ones that a spreadsheet pads a row with."""
    names = [cell.strip().casefold() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
