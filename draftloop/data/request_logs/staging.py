"""What an ingest has read so far, in a temporary SQLite file.

So a log of any size takes little memory, and nothing is stored until all of it has been read.
"""

import json
import sqlite3
import zlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from draftloop.data.prompt_files.records import BadRecord, Record
from draftloop.data.request_logs.layouts import Logged, merged
from draftloop.data.request_logs.streams import is_chunk
from draftloop.data.request_logs.tokens import Tokens
from draftloop.data.traces import Trace, split_key

_RETRIES = 4  # prompts per turn. More than that share a preamble, and are no one conversation
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE halves (key TEXT, asks INTEGER, origin BLOB, record TEXT);
    CREATE INDEX halves_by_key ON halves (key, asks);
    CREATE TABLE requests (
        id INTEGER UNIQUE, model TEXT, created REAL,
        conversation REAL, prompt REAL, turns INTEGER, trace TEXT, text BLOB
    );
    CREATE INDEX requests_by_time ON requests (created);
"""


class Staging:
    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path)
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def add_half(self, key: str, origin: str, half: Logged) -> None:
        """Keep a request or a response until its partner has been read too."""
        record = json.dumps(half.fields, default=str)
        row = json.dumps(key), half.asks, json.dumps(origin), record
        self._database.execute("INSERT INTO halves VALUES (?, ?, ?, ?)", row)

    def joined_halves(self) -> Iterator[Record]:
        """Each response with its request, as one record. A half with no partner comes alone."""
        for (key,) in self._database.execute("SELECT DISTINCT key FROM halves"):
            requests = self._halves(key, asks=True)
            request, answered = next(requests, None), False
            rival = next((x for x in requests if request and x.value != request.value), None)
            for origin, response in _whole_responses(self._halves(key, asks=False)):
                answered = True
                if request and rival:
                    yield Record(origin, _ambiguous(request, rival))
                else:
                    yield Record(origin, merged(request.value if request else {}, response))
            if not answered:
                yield from self._halves(key, asks=True)

    def _halves(self, key: str, asks: bool) -> Iterator[Record]:
        query = "SELECT origin, record FROM halves WHERE key = ? AND asks = ? ORDER BY rowid"
        return (Record(*map(json.loads, x)) for x in self._database.execute(query, (key, asks)))

    def has(self, request: int) -> bool:
        query = "SELECT 1 FROM requests WHERE id = ?"
        return self._database.execute(query, (request,)).fetchone() is not None

    def add(self, request: int, model: str, facts: Trace, tokens: Tokens) -> None:
        """Keep a request's tokens, with the `facts` of its trace."""
        text = zlib.compress(np.array(tokens.prompt + tokens.answer, "<i4").tobytes(), 1)
        trace = json.dumps(vars(replace(facts, prompt_length=len(tokens.prompt))))
        split = tokens.conversation, split_key(tokens.prompt), tokens.turns
        row = request, json.dumps(model), facts.created, *split, trace, text
        self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def drop_models(self, models: Collection[str]) -> int:
        """Drop the requests to these models, and return how many those were."""
        query = "DELETE FROM requests WHERE model IN (SELECT value FROM json_each(?))"
        return self._database.execute(query, (json.dumps([*map(json.dumps, models)]),)).rowcount

    def ids(self) -> Iterator[int]:
        return (x for (x,) in self._database.execute("SELECT id FROM requests ORDER BY id"))

    def traces(self) -> Iterator[Trace]:
        """The traces, oldest first.

        Requests that begin with the same examples look like one conversation, which would put
        them all on one side of the split. Each of those is split by its own prompt.
        """
        rows = self._database.execute(f"""
            SELECT trace, text, CASE WHEN conversation IN (
                SELECT conversation FROM requests WHERE conversation NOT NULL GROUP BY conversation
                HAVING count(DISTINCT prompt) <= {_RETRIES} * count(DISTINCT turns)
            ) THEN conversation END
            FROM requests ORDER BY created, rowid
        """)
        for trace, text, conversation in rows:
            tokens = np.frombuffer(zlib.decompress(text), "<i4").tolist()
            yield Trace(**json.loads(trace) | {"text": tokens, "conversation": conversation})


def _whole_responses(halves: Iterator[Record]) -> Iterator[Record]:
    """The responses under one id. Chunks, logged on a line each, make one between them."""
    first: Record | None = None
    chunks: list[Any] = []
    for half in halves:
        if is_chunk(response := Logged(half.value).response) or chunks:
            first = first or half
            chunks.append(response)
        else:
            yield half
    if first:
        yield Record(first.origin, first.value | {"response": chunks})


def _ambiguous(request: Record, rival: Record) -> BadRecord:
    return BadRecord(
        f"two requests have its id ({request.origin}, and {rival.origin}). "
        "Ingest each batch on its own"
    )
