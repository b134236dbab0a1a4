"""The rows of Arrow tables, such as Parquet files and hub datasets, as they were written."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from draftloop.data.prompt_files.json_files import parse
from draftloop.data.prompt_files.records import BadRecord


def rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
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
