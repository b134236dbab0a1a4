"""Images that a record keeps in a field of their own, as datasets, LLaVA and TRL do."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any

from draftloop.data.prompt_files.records import BadRecord

_MARKER = "<image>"
_ASKERS = "user", "human"
# A URL, a file's name, or bare base64. Such a field may also name a container's image.
_PICTURE = re.compile(
    r"^\s*(data|https?|file):|\.(jpe?g|png|webp|gif|bmp|tiff?)$|^.{256}", re.I | re.S
)


def column_images(fields: Mapping[str, Any]) -> list[Any]:
    """The values of a record's `images` or `image` that stand for a picture."""
    given = fields.get("images") or fields.get("image") or []
    return [
        x
        for x in (given if isinstance(given, list) else [given])
        if isinstance(x, bytes | Mapping) or (isinstance(x, str) and _PICTURE.search(x))
    ]


def with_image_column(turns: list[Any], fields: Mapping[str, Any]) -> list[Any]:
    """The turns, with each image where an empty image part or `<image>` stands for it.

    With no such places, the images open the user's first turn.
    """
    images = [*map(_part, column_images(fields))]
    asked = {at: [*_parts(turn)] for at, turn in enumerate(turns) if images and _is_asked(turn)}
    if not asked:
        return turns
    places = sum(parts.count(None) for parts in asked.values())
    if not places:
        asked[min(asked)][:0] = [None] * len(images)
    elif places != len(images):
        raise BadRecord(f"it has {len(images)} images, and its turns have places for {places}")
    left = iter(images)
    filled = {at: [next(left) if x is None else x for x in parts] for at, parts in asked.items()}
    return [{**x, "content": filled[at]} if at in filled else x for at, x in enumerate(turns)]


def _is_asked(turn: Any) -> bool:
    return isinstance(turn, Mapping) and str(turn.get("role", turn.get("from"))).lower() in _ASKERS


def _parts(turn: Mapping[str, Any]) -> Iterator[Any]:
    """A turn's parts, with None for each place of an image."""
    content = turn.get("content", turn.get("value"))
    if isinstance(content, str):
        for at, text in enumerate(content.split(_MARKER)):
            yield from [None] * bool(at) + [text.strip("\n")] * bool(text.strip())
    elif isinstance(content, list):
        for part in content:
            held = isinstance(part, Mapping) and {
                k: x for k, x in part.items() if x and k != "index"
            }
            if part is not None:
                yield None if held == {"type": "image"} else part


def _part(image: Any) -> dict[str, Any]:
    if isinstance(image, Mapping):
        image = image.get("bytes") or image.get("url") or image.get("path")
    if isinstance(image, bytes):
        image = f"data:;base64,{base64.b64encode(image).decode()}"
    return {"type": "image_url", "image_url": {"url": image}}
