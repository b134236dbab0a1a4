"""Read prompts from a JSONL file or a hub dataset, one at a time."""

import glob
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import datasets

from draftloop.errors import UserError
from draftloop.models.source import Source

_TEXT_FIELDS = ("prompt", "question", "instruction")
_HUB_NAME = re.compile(r"(?P<name>[\w.-]+/[\w.-]+)(:(?P<subset>[\w.-]+))?")


@dataclass(frozen=True)
class Prompt:
    messages: list[dict[str, str]]
    origin: str  # the file and line, for errors

    def encode(self, source: Source, max_tokens: int, context: int) -> list[int]:
        try:
            tokens = source.encode_chat(self.messages)
        except UserError as error:
            raise UserError(f"{self.origin}: {error}") from error
        if len(tokens) + max_tokens > context:
            raise UserError(
                f"{self.origin}: its {len(tokens)} tokens and an answer of {max_tokens} exceed "
                f"the context of {context}. Shorten it, or lower --max-tokens."
            )
        return tokens


def read_prompts(
    name: str | None, limit: int | None = None, flag: str = "--prompts"
) -> Iterator[Prompt]:
    """`name` is a JSONL file, or a hub dataset as `owner/name` or `owner/name:subset`."""
    if name is None:
        raise UserError(f"No prompts were named. Give {flag} a JSONL file or a hub dataset.")
    path, hub = Path(name).expanduser(), _HUB_NAME.fullmatch(name)
    if path.is_file():
        records = _file_records(path)
    elif hub and not path.parent.is_dir() and path.suffix not in (".jsonl", ".json"):
        records = _hub_records(hub["name"], hub["subset"])
    else:
        raise UserError(f"{name}: {'a folder, not a file' if path.is_dir() else 'no such file'}.")
    empty = True
    for origin, record in islice(records, limit):
        empty = False
        yield Prompt(_messages(record, origin), origin)
    if empty:
        raise UserError(f"{name}: it is empty, and holds no prompts.")


def _file_records(path: Path) -> Iterator[tuple[str, Any]]:
    # The JSON builder would lose line numbers and guess types. Latin-1 passes bytes through, so
    # that bad UTF-8 is reported with its line too.
    pattern = glob.escape(str(path.resolve()))
    lines = datasets.IterableDataset.from_text(pattern, encoding="latin-1")
    try:
        for number, row in enumerate(lines, 1):
            if line := row["text"].encode("latin-1").strip():
                origin = f"{path}, line {number}"
                yield origin, _parse(line, origin)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}.") from error


def _parse(line: bytes, origin: str) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UserError(f"{origin}: not UTF-8 text. Save the file as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise UserError(f"{origin}: not JSON ({reason}). Write one object a line.") from error


def _hub_records(name: str, subset: str | None) -> Iterator[tuple[str, Any]]:
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report the load to a server
    try:
        rows = datasets.load_dataset(name, subset, split="train", streaming=True)
        for number, row in enumerate(rows, 1):
            yield f"{name}, record {number}", row
    except Exception as error:  # the hub client lets errors of its HTTP library through
        raise UserError(
            f"{name}: no such file, and not a dataset that the hub will serve ({error})"
        ) from error


def _messages(record: Any, origin: str) -> list[dict[str, str]]:
    if not isinstance(record, Mapping):
        raise UserError(f'{origin}: expected an object such as {{"prompt": "..."}}.')
    if record.get("messages") is not None:
        return _conversation(record["messages"], origin)
    for name in _TEXT_FIELDS:
        if (text := record.get(name)) is not None:
            if not isinstance(text, str) or not text.strip():
                raise UserError(f"{origin}: '{name}' must be text, and not empty.")
            extra = [record.get(key) for key in ("input", "context")]
            parts = [text, *(part for part in extra if isinstance(part, str) and part)]
            return [{"role": "user", "content": "\n\n".join(parts)}]
    raise UserError(
        f"{origin}: no field holds a prompt (found {', '.join(record) or 'none'}). "
        f"Name one messages, {', '.join(_TEXT_FIELDS[:-1])} or {_TEXT_FIELDS[-1]}."
    )


def _conversation(messages: Any, origin: str) -> list[dict[str, str]]:
    """The turns up to the last answer, which the target writes itself."""
    keys = ("role", "content")
    if not isinstance(messages, list) or not all(
        isinstance(turn, Mapping) and all(isinstance(turn.get(key), str) for key in keys)
        for turn in messages
    ):
        raise UserError(f"{origin}: 'messages' must be a list of turns with text role and content.")
    turns = [{key: turn[key] for key in keys} for turn in messages]
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns:
        raise UserError(f"{origin}: 'messages' has no turn to answer.")
    return turns
