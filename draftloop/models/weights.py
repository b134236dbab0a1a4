"""A checkpoint's tensors, read one at a time under the names that transformers would give them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import NamedTuple
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor

from draftloop.errors import UserError
from draftloop.models.decoder import EMBEDDING, HEAD, Size, is_matrix
from draftloop.models.spellings import respelled, spellings, stored_parts
from draftloop.models.weight_files import is_outer

_FLOATS = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}
# Parts of a name that a checkpoint may add or omit.
_WRAPPERS = "model", "language_model", "text_model", "transformer", "gpt_neox", "backbone"
_RENAMED = {"embed_out": "lm_head"}  # by transformers, as it loads
_PACKED = ".qweight", ".weight_packed"  # what GPTQ, AWQ and compressed-tensors store for a weight


class Stored(NamedTuple):
    file: Path
    key: str
    size: tuple[int, ...]
    dtype: str  # as safetensors spells it
    unpickled: Tensor | None = None  # a .bin file cannot be read by key, so it stays mapped

    def read(self) -> Tensor:
        if self.unpickled is not None:
            return self.unpickled.detach().clone(memory_format=torch.contiguous_format)
        with safe_open(self.file, "pt") as tensors:
            return tensors.get_tensor(self.key)


def list_tensors(files: Iterable[Path]) -> dict[str, Stored]:
    """The tensors in these files, by name. Of two files that hold one, the later counts."""
    stored: dict[str, Stored] = {}
    for file in files:
        if not file.is_file():
            raise UserError(f"{file}: this file of the weights is missing. Fetch it again.")
        try:
            entries = _in_safetensors(file) if file.suffix == ".safetensors" else _in_pickle(file)
            stored |= {entry.key: entry for entry in entries}
        except OSError as error:
            raise UserError(f"{file}: cannot read these weights: {error}") from error
        except Exception as error:  # a damaged file surfaces as many types
            raise UserError(f"{file}: damaged weights: {error}") from error
    return stored


def _in_safetensors(file: Path) -> Iterator[Stored]:
    with safe_open(file, "pt") as tensors:
        for key in list(tensors.keys()):
            entry = tensors.get_slice(key)
            yield Stored(file, key, tuple(entry.get_shape()), entry.get_dtype())


def _in_pickle(file: Path) -> Iterator[Stored]:
    """`weights_only` builds tensors and plain containers, and runs none of the file's code."""
    types = {dtype: name for name, dtype in _FLOATS.items()}
    try:
        tensors = torch.load(file, "cpu", weights_only=True, mmap=is_zipfile(file))
    except UnpicklingError as error:  # its message advises loading unsafely
        raise ValueError("it holds something other than tensors") from error
    for key, x in tensors.items():
        yield Stored(file, key, tuple(x.shape), types.get(x.dtype, str(x.dtype)), x)


class Weights:
    """The tensors of the model called `model`. Refuses those that would be read wrongly."""

    def __init__(self, model: str, files: list[Path], outer_only: bool = False) -> None:
        """With `outer_only`, or if some weight is `quantized`, the layers' tensors are left out."""
        self._model, self.files = model, files
        self._stored = list_tensors(files)
        self._may_tie = False
        self.quantized = _quantized(self._stored.values())
        if outer_only or self.quantized:
            self._stored = {name: x for name, x in self._stored.items() if is_outer(name)}
        self._listed = dict(self._stored)  # `match` gives the others our decoder's names
        weights = [x for x in self._stored.values() if x.key.endswith("weight")]
        if not (floats := [x for x in weights if x.dtype in _FLOATS]):
            raise UserError(f"{model}: found no float weights in its files.")
        largest = _FLOATS[max(floats, key=lambda x: math.prod(x.size)).dtype]
        self.dtype = torch.float32 if largest == torch.float64 else largest
        self.mixed = False  # whether some matrix of our decoder's has a type other than `dtype`

    def match(self, sizes: Mapping[str, Size], tied: bool) -> None:
        """Find our decoder's tensors, of these `sizes`. `tied` is `tie_word_embeddings`."""
        for name in filter(is_outer, sizes):
            self.outer_key(name)
        stored = self._stored = {respelled(key): x for key, x in self._stored.items()}
        self._may_tie = tied
        parts = (stored_parts(name, size, stored) for name, size in sizes.items())
        sizes = {name: size for own in parts for name, size in own.items()}
        for name in sizes:
            keys = sorted(stored.keys() & spellings(name))
            if keys:
                stored[name] = stored[keys[0]] if name in keys else stored.pop(keys[0])
        if tied and (table := stored.get(EMBEDDING) or stored.get(HEAD)):
            stored.setdefault(EMBEDDING, table)
            stored.setdefault(HEAD, table)
        for name, size in sizes.items():
            if (found := self._find(name).size) != size:
                raise UserError(
                    f"{self._model}: weights and config disagree: {name} is {found}, not {size}."
                )
        matrices = (stored[name] for name, size in sizes.items() if is_matrix(name, size))
        self.mixed = any(_FLOATS[x.dtype] != self.dtype for x in matrices)

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def _find(self, name: str) -> Stored:
        if name not in self._stored:
            why = ", and tie_word_embeddings is false" if name == HEAD else ""
            raise UserError(f"{self._model}: the weights lack the tensor {name}{why}.")
        return self._stored[name]

    def tensor(self, name: str) -> Tensor:
        return self._find(name).read()

    def outer_key(self, name: str) -> str | None:
        """The stored name of a tensor outside the layers. A quantized one is refused."""
        module = _unwrapped(name).rpartition(".")[0]
        own = {_unwrapped(key): x for key, x in self._stored.items() if is_outer(key)}
        if how := _quantized(x for key, x in own.items() if key.rpartition(".")[0] == module):
            raise UserError(
                f"{self._model}: training reads its embedding and head, and one is quantized: "
                f"{how}. Pass the unquantized model as --target. Its drafters fit this copy too."
            )
        found = self._stored.get(name) or own.get(_unwrapped(name))
        return found.key if found else None

    def outer(self, name: str) -> Tensor:
        """A tensor outside the layers, by the name that transformers gives it."""
        return self.tensor(self.outer_key(name) or name)

    @cached_property
    def tied(self) -> bool:
        """Whether the head is the embedding. A stored head that differs overrules the config."""
        if not self._may_tie:
            return False
        head, embedding = self._stored[HEAD], self._stored[EMBEDDING]
        return head is embedding or torch.equal(head.read(), embedding.read())

    @property
    def count(self) -> int:
        """How many numbers are stored."""
        return sum(math.prod(x.size) for x in {x.key: x for x in self._stored.values()}.values())

    def samples(self, beside: Iterable[Path], matched: bool) -> Iterator[bytes]:
        """A few values of each tensor, for a fingerprint, with those of files `beside` it.

        The tensors are those that were `matched` to our decoder's, or else those in the files.
        """
        stored = self._unused_in(beside) | (self._stored if matched else self._listed)
        samples = {name: _sample(stored[name].read()) for name in sorted(stored)}
        yield from samples.values()
        if matched and self._may_tie and samples[HEAD] == samples[EMBEDDING] and not self.tied:
            yield b"a head of its own"  # it differs only in rows that were not sampled

    def _unused_in(self, files: Iterable[Path]) -> dict[str, Stored]:
        """What else `files` hold, if they can be read and would override none of these weights."""
        try:
            found = list_tensors(files)
        except UserError:
            return {}
        ours = all(x.key in found and found[x.key].file == x.file for x in self._stored.values())
        used = {x.key for x in self._stored.values()}
        return {key: x for key, x in found.items() if ours and key not in used}


def _quantized(tensors: Iterable[Stored]) -> str | None:
    """What shows that some of these are quantized, if any are."""
    for x in tensors:
        if x.key.endswith(_PACKED) or (x.key.endswith("weight") and x.dtype not in _FLOATS):
            return f"{x.key} is {x.dtype}"
    return None


def _unwrapped(name: str) -> str:
    return ".".join(_RENAMED.get(part, part) for part in name.split(".") if part not in _WRAPPERS)


def _sample(tensor: Tensor) -> bytes:
    values = tensor.flatten()
    return values[:: max(1, len(values) // 16) | 1].float().numpy().tobytes()
