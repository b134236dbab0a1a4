"""Which of a model's files hold its weights: those that transformers would read, and no others."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath

from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_SAFE_WEIGHTS_NAME,
    ADAPTER_WEIGHTS_NAME,
    CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)

_BY_PRECEDENCE = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
_VARIANT = re.compile(r"model\.(\w+)\.safetensors|model\.safetensors\.index\.(\w+)\.json")
_SHARD = re.compile(r".*-\d+-of-\d+\.(safetensors|bin)")
_IN_LAYER = re.compile(r"\.\d+\.")
_RANKS_SHARD = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")


def check_whole_model(files: Collection[str]) -> None:
    """Raises a ValueError unless these files are one model that needs no other."""
    adapter = any(name in files for name in (ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME))
    if ADAPTER_CONFIG_NAME in files and (adapter or CONFIG_NAME not in files):
        raise ValueError(
            f"it holds a PEFT adapter ({ADAPTER_CONFIG_NAME}). Merge that with"
            " `merge_and_unload()`, and save the model to a folder of its own. Or serve its base"
            " model with --backend vllm, and name the adapter in backend.args"
        )
    if CONFIG_NAME not in files:
        raise ValueError(f"it has no {CONFIG_NAME}, so it is not in the format of transformers")


def is_outer(tensor: str) -> bool:
    """Whether a tensor lies outside the layers, as the embedding, final norm and head do."""
    return not _IN_LAYER.search(tensor)


def find_weight_files(
    folder: Path,
    files: Collection[str],
    stated: str | None = None,
    wanted: Callable[[str], bool] = lambda tensor: True,
) -> tuple[list[str], str | None]:
    """The weights among `files`, relative to `folder`, and their variant, such as "fp16".

    Only the indexes need be in `folder` yet. Shards with no `wanted` tensor are left out.
    `stated` is the config's `transformers_weights`. Raises a ValueError with the reason.
    """
    if any(map(_RANKS_SHARD.fullmatch, files)):
        raise ValueError(
            "it is a distributed checkpoint, in which each rank saved its slices. Load it with"
            " transformers, and call `save_pretrained` on a new folder"
        )
    entry, variant = stated or next((x for x in _BY_PRECEDENCE if x in files), None), None
    if entry is None:
        entry, variant = _only_variant(files)
    names = _shards(folder / _inside(entry), wanted) if entry.endswith(".json") else [entry]
    return [_inside(name) for name in names], variant


def _only_variant(files: Collection[str]) -> tuple[str, str]:
    variants = [found for name in sorted(files) if (found := _VARIANT.fullmatch(name))]
    if len(variants) == 1:
        return variants[0][0], variants[0][1] or variants[0][2]
    if variants:
        listed = ", ".join(found[0] for found in variants)
        raise ValueError(f"it has several variants of its weights ({listed}). Keep one of them")
    if shard := min(filter(_SHARD.fullmatch, files), default=None):
        raise ValueError(f"it has shards, such as {shard}, but no index that says which belong")
    raise ValueError(f"found no weights: it has none of {', '.join(_BY_PRECEDENCE)}")


def _shards(index: Path, wanted: Callable[[str], bool]) -> list[str]:
    try:
        places = json.loads(index.read_bytes())["weight_map"].items()
        return sorted({file for tensor, file in places if wanted(tensor)})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its index, {index.name}, is damaged ({error!r})") from error


def _inside(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"it names weights outside its folder: {name}")
    return str(path)
