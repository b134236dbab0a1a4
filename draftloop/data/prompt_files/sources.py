"""The records behind a name: a file, a folder, a glob, a bucket's objects or a hub dataset."""

import glob
import logging
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from draftloop.config import BUCKET_PATTERN, ReadingConfig
from draftloop.data.prompt_files.json_files import json_document, parse
from draftloop.data.prompt_files.layouts import prompt_fields
from draftloop.data.prompt_files.records import (
    MOST_CHARACTERS,
    TOO_LONG,
    BadRecord,
    Record,
    line_records,
    lines,
    open_text,
)
from draftloop.data.prompt_files.tables import table
from draftloop.errors import UserError
from draftloop.storage import bucket
from draftloop.storage.scratch import scratch_folder

log = logging.getLogger(__name__)

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".json": "json",
    ".parquet": "parquet",
    ".txt": "text",
}
_HUB_NAME = re.compile(r"(?P<name>[\w.-]+/[\w.-]+)(:(?P<subset>[\w.-]+))?")


def records(name: str, reading: ReadingConfig, endpoint: str | None = None) -> Iterator[Record]:
    if name.startswith("s3://"):
        yield from _bucket_records(name, reading, endpoint)
        return
    path, hub = Path(os.path.expanduser(name)), _HUB_NAME.fullmatch(name)  # noqa: PTH111
    if hub and not (path.exists() or path.parent.is_dir() or _named_format(path)):
        from draftloop.data.prompt_files.arrow import hub_records

        yield from hub_records(hub["name"], hub["subset"], reading.split or "train")
        return
    if reading.split:
        raise UserError(f"{name}: --split is for a hub dataset. Name the file that you want.")
    for file in _files(path, name):
        try:
            yield from _file_records(file, reading)
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise UserError(f"{file}: {getattr(error, 'strerror', None) or error}.") from error


def _bucket_records(name: str, reading: ReadingConfig, endpoint: str | None) -> Iterator[Record]:
    """The records of a bucket's objects, which are copied to this node one at a time."""
    if not re.fullmatch(BUCKET_PATTERN, name):
        raise UserError("--prompts: write it as s3://bucket/key, with no credentials.")
    place: Any = bucket.path(name, endpoint, "--prompts")
    try:
        keys = place.fs.glob(place.path) if glob.has_magic(name) else place.fs.find(place.path)
    except Exception as error:
        raise bucket.refusal(error, "--prompts", place) from None
    if not (keys := sorted(x for x in keys if x == place.path or _holds_prompts(Path(x)))):
        raise UserError(f"{name}: no such object.")
    for key in keys:
        with scratch_folder() as folder:
            place.fs.get_file(key, copy := f"{folder}/{Path(key).name}")
            try:
                for origin, record in records(copy, reading):
                    yield Record(origin.replace(copy, f"s3://{key}"), record)
            except UserError as error:
                raise UserError(str(error).replace(copy, f"s3://{key}")) from None


def _files(path: Path, name: str) -> list[Path]:
    if path.is_file():
        return [path]
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    files = sorted(filter(Path.is_file, map(Path, glob.glob(pattern, recursive=True))))  # noqa: PTH207
    if path.is_dir() and (others := [file.name for file in files if not _holds_prompts(file)]):
        log.warning("%s: %d files are passed over, such as %s.", name, len(others), others[0])
        files = list(filter(_holds_prompts, files))
    if not files:
        raise UserError(f"{name}: {'no prompt files in it' if path.is_dir() else 'no such file'}.")
    return files


def _holds_prompts(path: Path) -> bool:
    return bool(_named_format(path)) and path.stem.upper() not in ("README", "LICENSE", "NOTICE")


def _named_format(path: Path) -> str | None:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _file_records(path: Path, reading: ReadingConfig) -> Iterator[Record]:
    name, named = str(path), _named_format(path)
    if (reading.format or named) == "parquet":
        from draftloop.data.prompt_files.arrow import parquet_records

        yield from parquet_records(path)
        return
    with open_text(path, reading.encoding) as file:
        form = reading.format or _format(file, named, name)
        if form in ("table", "unquoted"):
            yield from table(file, name, prompt_fields(reading.column), form == "table")
        elif form == "json":
            yield from json_document(file, name)
        elif form == "jsonl":
            yield from line_records(file, name, lambda line: parse(line.strip()))
        else:
            yield from line_records(file, name, _text_line)


def _format(file: IO[str], named: str | None, name: str) -> str:
    """A file's format, from its suffix unless the first line shows it to be JSON."""
    opening = "".join(file.read(4096).removeprefix("\ufeff").split())
    file.seek(0)
    if opening.startswith("[" if named in ("json", "jsonl") else '[{"'):
        return "json"
    first = next(filter(None, map(str.strip, lines(file))), "")
    file.seek(0)
    if not first or (first.startswith("{") and isinstance(parse(first), dict)):
        return "jsonl"
    if named == "jsonl" and first == "{":
        return "json"
    if named is None:
        raise UserError(f"{name}: its name does not tell its format. Pass --format.")
    return named


def _text_line(line: str) -> str | BadRecord:
    return BadRecord(TOO_LONG) if len(line) > MOST_CHARACTERS else line.removesuffix("\n")
