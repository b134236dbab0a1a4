"""A target's files: everything that can be known about it without loading its weights."""

import hashlib
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jinja2
import torch
from huggingface_hub.utils import tqdm
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from draftloop.errors import RequestError, UserError
from draftloop.models.architecture import is_native, read_shape
from draftloop.models.generation import end_tokens, read_generation_config, sampling_defaults
from draftloop.models.llama import EMBEDDING, HEAD, tensor_sizes
from draftloop.models.text import BROKEN

SETTINGS = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}


class Stored(NamedTuple):
    file: Path
    size: tuple[int, ...]
    dtype: str


class Source:
    """Finds a model by hub name or folder, and refuses one that would be run wrongly."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        local = Path(name).expanduser()
        self.name = str(local.resolve()) if local.is_dir() else name
        self.folder = Path(self.name) if local.is_dir() else download(name, SETTINGS, revision)
        self.revision = None if local.is_dir() else self.folder.name  # the hub's commit
        try:
            self._config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            self.architecture: str = self._config.model_type
            self.native, self.shape = is_native(self._config), read_shape(self._config)
            self.ties_head = bool(getattr(self._config, "tie_word_embeddings", False))
            self.tokenizer: Any = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=False
            )
            generation = read_generation_config(self.folder, self._config)
            self.end_tokens = end_tokens(generation, self._config, self.tokenizer)
            self.generation_defaults = sampling_defaults(generation)
        except Exception as error:  # a damaged file surfaces as many types
            raise UserError(f"{name}: cannot load this model: {error}") from error
        if not local.is_dir():
            download(name, ["model*.safetensors"], revision=self.folder.name)
        self._stored = self._locate_tensors()
        self._spellings: dict[int, bytes] = {}
        self.dtype = self._read_dtype()
        if self.native:
            self._check_sizes()

    def _locate_tensors(self) -> dict[str, Stored]:
        stored = {}
        for path in sorted(self.folder.glob("model*.safetensors")):
            try:
                with safe_open(path, "pt") as tensors:
                    for name in list(tensors.keys()):
                        entry = tensors.get_slice(name)
                        stored[name] = Stored(path, tuple(entry.get_shape()), entry.get_dtype())
            except SafetensorError as error:
                raise UserError(f"{path}: damaged weights: {error}") from error
        if not stored:
            raise UserError(f"{self.name}: found no weights in model*.safetensors.")
        return stored

    def _read_dtype(self) -> torch.dtype:
        weights = {name: x for name, x in self._stored.items() if name.endswith("weight")}
        for name, stored in weights.items():
            if stored.dtype not in _FLOATS:
                raise UserError(f"{self.name}: it is quantized: {name} is {stored.dtype}.")
        largest = max((weights or self._stored).values(), key=lambda x: math.prod(x.size))
        return _FLOATS.get(largest.dtype, torch.float32)

    def _check_sizes(self) -> None:
        for name, size in tensor_sizes(self.shape).items():
            if (found := self._find(name)[1].size) != size:
                raise UserError(
                    f"{self.name}: weights and config disagree: {name} is {found}, not {size}."
                )

    def _find(self, name: str) -> tuple[str, Stored]:
        if name == HEAD and self.ties_head and self.native:
            name = EMBEDDING
        if name not in self._stored:
            raise UserError(f"{self.name}: the weights lack the tensor {name}.")
        return name, self._stored[name]

    def settings(self) -> dict[str, Any]:
        """What its config.json means, with every default."""
        return json.loads(self._config.to_json_string(use_diff=False))

    def need_native(self, reason: str) -> None:
        if not self.native:
            raise UserError(f"{self.name}: {reason}, which needs a Llama, Mistral or Qwen.")

    def tensor(self, name: str) -> torch.Tensor:
        name, stored = self._find(name)
        with safe_open(stored.file, "pt") as tensors:
            return tensors.get_tensor(name)

    @property
    def end_token(self) -> int | None:
        """The one that closes an answer: the tokenizer's, else the last of `end_tokens`."""
        own = self.tokenizer.eos_token_id
        return own if own in self.end_tokens else max(self.end_tokens, default=None)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the shape, vocabulary and weights, wherever the files are kept."""
        digest = hashlib.sha256()
        for part in self._identity():
            digest.update(part)
        return digest.hexdigest()[:32]

    def _identity(self) -> Iterator[bytes]:
        # Stored drafters hold this hash, so what goes into it may never change.
        shape = asdict(self.shape)
        sizes = ["vocab", "hidden", "intermediate", "layers", "heads", "kv_heads", "head_dim"]
        yield json.dumps([shape[key] for key in [*sizes, "norm_eps", "rope_theta"]]).encode()
        yield json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()
        if self.shape.rope_frequencies:
            rope = self._config.rope_parameters
            yield json.dumps([rope["rope_type"], float(rope.get("factor") or 1)]).encode()
        for name in sorted(self._stored.keys() | ({HEAD} if self.native else set())):
            values = self.tensor(name).flatten()
            yield values[:: max(1, len(values) // 16) | 1].float().numpy().tobytes()

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        context: int | None = None,
    ) -> list[int]:
        if not self.tokenizer.chat_template:
            raise RequestError(f"{self.name} has no chat template.", "messages")
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages), tools, add_generation_prompt=True, tokenize=False
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise RequestError(f"The chat template refuses this: {error}", "messages") from error
        return self.encode(text, False, context)

    def encode(
        self, text: str, add_special_tokens: bool = True, context: int | None = None
    ) -> list[int]:
        """A text far beyond `context` is refused from its beginning, without reading it all."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError("The prompt is not valid Unicode.", "prompt") from error
        size = 8 * (context or len(text))
        while context and size < len(text):
            if len(self.encode(text[:size], False)) > context + 64:  # a cut can add a few tokens
                raise RequestError(f"The prompt exceeds the context of {context} tokens.", "prompt")
            size *= 4
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(
            list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. That can be part of a character."""
        if token not in self._spellings:
            self._spellings[token] = self._spell(token)
        return self._spellings[token]

    def _spell(self, token: int) -> bytes:
        lead = self._lead
        text = self.tokenizer.decode([*lead, token], clean_up_tokenization_spaces=False)
        text = text.removeprefix(self.tokenizer.decode(lead))
        if BROKEN in text:
            piece = self.tokenizer.convert_ids_to_tokens(token)
            if byte := re.fullmatch(r"<0x(\w\w)>", piece):
                return bytes.fromhex(byte[1])
            if all(letter in _BYTES for letter in piece):
                return bytes(_BYTES[letter] for letter in piece)
        return text.encode()

    @cached_property
    def _lead(self) -> list[int]:
        return self.encode("a", add_special_tokens=False)


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    try:
        bars = None if sys.stderr.isatty() and revision else _NoBar
        return Path(
            huggingface_hub.snapshot_download(
                name, allow_patterns=patterns, revision=revision, tqdm_class=bars
            )
        )
    except Exception as error:  # the hub client lets errors of its HTTP library through
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"{name}: not a folder, and not a model that the hub will serve ({reason})"
        ) from error
