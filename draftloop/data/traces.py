"""Traces: what the target was asked and what it said. Parquet: a few bytes a token, and images."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from draftloop.errors import UserError
from draftloop.models.vision.prompts import PromptImage, first_tokens, images_of, with_images
from draftloop.storage import replacing

FORMAT = 6
# 1 ends at `created`, 2 at `passes`, 3 at `drafted_steps`, 4 at `other_senders`, and 5 at
# `concurrency`.
_READABLE = ("1", "2", "3", "4", "5", "6")
_FORMAT_KEY = b"draftloop.traces"
_SCHEMA = pa.schema(
    {
        "text": pa.list_(pa.int32()),
        "prompt_length": pa.int32(),
        "sampling": pa.string(),
        "route": pa.string(),
        "drafter_version": pa.int32(),
        "accepted": pa.list_(pa.int16()),
        "created": pa.float64(),
        "id": pa.string(),
        "user": pa.string(),
        "arm": pa.string(),
        "passes": pa.float64(),
        "safety_identifier": pa.string(),
        "drafted_steps": pa.int32(),
        "ingested": pa.float64(),
        "conversation": pa.float64(),
        "other_senders": pa.list_(pa.string()),
        "concurrency": pa.float64(),
        "images": pa.list_(
            pa.struct({"file": pa.binary(), "options": pa.string(), "positions": pa.int32()})
        ),
    },
    metadata={_FORMAT_KEY: str(FORMAT)},
)


@dataclass(frozen=True)
class Trace:
    text: list[int]  # the prompt, then the answer. If it has images, it is a `WithImages`
    prompt_length: int
    sampling: str  # the request's settings, as JSON
    route: str
    drafter_version: int | None = None
    accepted: list[int] = field(default_factory=list)  # drafts kept per step, if any were made
    created: float = field(default_factory=time.time)
    id: str | None = None
    user: str | None = None  # a hash
    arm: str | None = None  # champion, challenger or previous
    passes: float | None = None  # the decoding time, drafting included, in plain passes
    safety_identifier: str | None = None  # a hash
    drafted_steps: int | None = None  # how many of its steps verified a draft
    ingested: float | None = None  # when it was read from a log. `created` is still the request's
    conversation: float | None = None  # the `split_key` of its conversation's first prompt
    other_senders: list[str] = field(default_factory=list)  # hashes of a log's further user ids
    concurrency: float | None = None  # the mean number of requests in its steps, itself included

    @property
    def prompt(self) -> list[int]:
        return first_tokens(self.text, self.prompt_length)

    @property
    def joined(self) -> float:
        """When it joined the traffic. Retention and retraining go by this."""
        return self.ingested or self.created

    @property
    def senders(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.user, self.safety_identifier, *self.other_senders)))


class DamagedTraces(UserError):
    pass


def split_key(prompt: Sequence[int]) -> float:
    """A number in [0, 1) fixed by the prompt. Low keys are held out, in every run and release.

    The first image alone fixes it, if there is one, so no held-out picture is trained on.
    """
    images = images_of(prompt)
    digest = hashlib.sha256(
        images[0].file if images else np.array(prompt, "<i4").tobytes()
    ).digest()
    return int.from_bytes(digest[:6], "big") / 2**48


def write_traces(path: Path, traces: Sequence[Trace]) -> None:
    rows = [vars(x) | {"images": [image._asdict() for image in images_of(x.text)]} for x in traces]
    table = pa.Table.from_pylist(rows, _SCHEMA)
    with replacing(path) as scratch:
        pq.write_table(table, scratch, compression="zstd")


def trace_format(path: Path) -> str | None:
    """The format that a file states, or None if it is damaged."""
    with suppress(DamagedTraces):
        return _read(path)[1]
    return None


def read_traces(path: Path) -> list[Trace]:
    table, found = _read(path)
    if found not in _READABLE:
        raise UserError(f"{path}: trace format {found}, but this release reads up to {FORMAT}.")
    return [*map(_trace, table.to_pylist())]


def _trace(row: dict[str, Any]) -> Trace:
    images = [PromptImage(**image) for image in row.pop("images", ())]
    return Trace(with_images(row.pop("text"), images), **row)


def _read(path: Path) -> tuple[pa.Table, str]:
    """A file's table, and the format that it states."""
    content = pa.BufferReader(path.read_bytes())  # first, so that no outage passes for damage
    try:
        table = pq.ParquetFile(content).read()
    except (pa.ArrowException, OSError) as error:
        raise DamagedTraces(f"{path}: damaged traces ({error}). Delete the file.") from error
    return table, (table.schema.metadata or {}).get(_FORMAT_KEY, b"none").decode()
