"""The rows of Arrow tables, such as Parquet files and hub datasets, as they were written."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from draftloop.data.prompt_files.json_files import parse
from draftloop.data.prompt_files.records import BadRecord, Record, open_bytes
from draftloop.errors import UserError


def parquet_records(path: Path) -> Iterator[Record]:
    try:
        with open_bytes(path) as file:
            batches = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(64)
            for number, row in enumerate(_rows(batches), 1):
                yield Record(f"{path}, row {number}", row)
    except (pa.ArrowException, OverflowError) as error:
        raise UserError(f"{path}: it cannot be read as Parquet ({error})") from error


def hub_records(name: str, subset: str | None, split: str) -> Iterator[Record]:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report the load to a server
    try:
        stream = datasets.load_dataset(name, subset, split=split, streaming=True)
        for number, row in enumerate(_rows(stream.with_format("arrow")), 1):
            yield Record(f"{name}, record {number}", row)
    except Exception as error:  # the hub client lets errors of its HTTP library through
        raise UserError(
            f"{name}: no such file, and not a dataset that the hub will serve with the --split "
            f"'{split}' ({error})"
        ) from error


def _rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        kind = pa.struct(batch.schema)
        yield from (_unpadded(row, kind) for row in batch.to_pylist())


def _unpadded(value: Any, kind: Any) -> Any:
    """Drop the nulls with which Arrow pads a struct to have the keys of every row.

    A null in a list, in a map or in a column of JSON was written as one, and stays.
    """
    if value is None:
        return None
    if pa.types.is_struct(kind):
        given = (x for x in kind if value[x.name] is not None)
        return {x.name: _unpadded(value[x.name], x.type) for x in given}
    if pa.types.is_map(kind):
        return {str(key): _unpadded(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_unpadded(item, kind.value_type) for item in value]
    if getattr(kind, "extension_name", None) == "arrow.json":
        return value if isinstance(parsed := parse(value), BadRecord) else parsed
    return value
