"""A target's files: everything that can be known about it without loading its weights."""

import glob
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils import GENERATION_CONFIG_NAME

from draftloop.errors import RequestError, UserError
from draftloop.kernels.quantized import Weight, joined
from draftloop.models.architectures import (
    engine_refusal,
    native_architecture,
    read_shape,
)
from draftloop.models.architectures.base import Architecture
from draftloop.models.decoder import Layer, Size, tensor_sizes
from draftloop.models.hub import SETTINGS, download, list_files, local_folder
from draftloop.models.layers.scaling import Scaling
from draftloop.models.layers.shape import Shape
from draftloop.models.quantization import Spans, spans, stated_quantization
from draftloop.models.quantized_layers import QuantizedLayers
from draftloop.models.spellings import stored_parts
from draftloop.models.text import BROKEN
from draftloop.models.weight_files import check_whole_model, find_weight_files, is_outer
from draftloop.models.weights import Weights

_BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}
_SAMPLING_OPTIONS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "max_new_tokens",
    "skip_special_tokens",
)


class Source:
    """Finds a model by hub name or folder, and refuses one that would be read wrongly.

    One that our engine cannot run has a `refusal`. Its layers are neither fetched nor read.
    The layers of a quantized one or a hybrid are fetched when first read, as training needs none.
    """

    refusal: str | None = None
    quantization: Any = None  # the scheme that its config states
    image_token: int | None = None  # the placeholder for an image's embeddings
    scaling = Scaling()
    _architecture: Architecture | None = None

    def __init__(self, name: str, revision: str | None = None) -> None:
        local = local_folder(name, revision)
        self.name = str(local or name)
        self.folder = local or download(name, SETTINGS, revision)
        self.revision = None if local else self.folder.name  # the hub's commit
        try:
            files = [x.name for x in local.iterdir()] if local else list_files(name, self.folder)
            check_whole_model(files)
            self._read_settings()
            stated = getattr(self.config, "transformers_weights", None)
            self._find_files = partial(find_weight_files, self.folder, files, stated)
            names, self.variant = self._find_files()
            if local and (absent := [x for x in names if not (local / x).exists()]):
                self.refusal = self.refusal or f"its file {absent[0]} is missing"
            self._all_files = names
            if self._outer_only:
                names = self.files_with(is_outer)
        except Exception as error:  # a damaged file surfaces as many types
            raise UserError(f"{name}: cannot load this model: {error}") from error
        if not local:
            download(name, [glob.escape(x) for x in names], self.revision, progress=True)
        self.weights = Weights(self.name, [self.folder / x for x in names], self._outer_only)
        if self.weights.quantized and not self._outer_only:
            self.refusal = f"it is quantized ({self.weights.quantized})"
        if self.native:
            sizes = {
                name: x for name, x in self._sizes.items() if is_outer(name) or not self._outer_only
            }
            configs = self.config, self.config.get_text_config()
            self.weights.match(sizes, any(x.tie_word_embeddings for x in configs))
        self.dtype, self.mixed = self.weights.dtype, self.weights.mixed
        self._spellings: dict[int, bytes] = {}

    def files_with(self, wanted: Callable[[str], bool]) -> list[str]:
        """The files that may hold a `wanted` tensor, whether or not they have been fetched."""
        return self._find_files(wanted)[0]

    @property
    def _outer_only(self) -> bool:
        """Whether `weights` has only the tensors outside the layers."""
        return bool(self.refusal) or self.layers_on_demand

    @property
    def layers_on_demand(self) -> bool:
        """Whether the layers are fetched, and their tensors checked, only as they are loaded."""
        lazy = self._architecture and self._architecture.layers_on_demand
        return bool(self.quantization or lazy)

    def _read_settings(self) -> None:
        self.config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        self.architecture: str = self.config.model_type
        self._architecture = native_architecture(self.config)
        self.native, self.shape = bool(self._architecture), read_shape(self.config)
        if self._architecture:
            self.scaling = self._architecture.scaling()
            self._sizes = tensor_sizes(self.shape, self.layers())
        self.refusal = engine_refusal(self.config)
        self.quantization = stated_quantization(self.config)
        self.image_token = getattr(self.config, "image_token_id", None)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        if (self.folder / GENERATION_CONFIG_NAME).exists():
            generation = GenerationConfig.from_pretrained(self.folder)
        else:
            generation = GenerationConfig.from_model_config(self.config)
        self.end_tokens = _end_tokens(generation, self.config, self.tokenizer)
        self.generation_defaults = _sampling_defaults(generation)

    def layers(self) -> Sequence[Layer]:
        """A native model's layers, with no weights yet."""
        assert self._architecture
        shape = self.own_shape
        with torch.device("meta"):
            return self._architecture.layers(shape)

    @cached_property
    def own_shape(self) -> Shape:
        """What a native model's layers are built from. Its drafters are built from `shape`."""
        return self._architecture.shape() if self._architecture else self.shape

    @property
    def _standard(self) -> bool:
        return bool(self._architecture and self._architecture.standard)

    @cached_property
    def ties_head(self) -> bool:
        """Whether our decoder's head is its embedding."""
        return self.weights.tied

    def settings(self) -> dict[str, Any]:
        """What its config.json means, with every default."""
        return json.loads(self.config.to_json_string(use_diff=False))

    def need_native(self, reason: str) -> None:
        """Refuse a model whose layers a drafter cannot borrow."""
        if not self._standard:
            raise UserError(f"{self.name}: {reason}, which needs a Llama, Mistral or dense Qwen.")
        if self._outer_only:
            cause = self.refusal or "it is quantized"
            raise UserError(f"{self.name}: {reason}, which cannot be read: {cause}.")

    @property
    def stored_bytes(self) -> int:
        """About how much memory its weights take. A quantized one takes a byte."""
        width = self.dtype.itemsize
        size = self.weights.count * width
        if self.layers_on_demand and self.native:
            count = sum(math.prod(x) for name, x in self._sizes.items() if not is_outer(name))
            size += count * (1 if self.quantization else width)
        return size

    def tensor(self, name: str) -> torch.Tensor:
        return self._with_offset(name, self.weights.tensor(name))

    def _with_offset(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        offset = self._architecture.gain_offset if self._architecture else 0
        gain = name.endswith("norm.weight") and ".mixer." not in name  # which stores its own whole
        return tensor.float() + offset if offset and gain else tensor

    def weight(self, name: str, size: Size) -> Weight:
        """One of the decoder's tensors. Experts come as one matrix, each one's rows in turn."""
        if self.layers_on_demand and not is_outer(name):
            parts = stored_parts(name, size, layers := self._stored_layers)
            weight = joined([layers.weight(*part) for part in parts.items()])
        elif len(size) < 3:
            return self.tensor(name)
        else:
            parts = stored_parts(name, size, self.weights)
            weight = joined([self.tensor(part).flatten(0, -2) for part in parts])
        if not isinstance(weight, torch.Tensor):
            return weight
        if len(size) == 3 and self._architecture and self._architecture.transposed_experts:
            return weight.view(size).transpose(1, 2).flatten(0, 1)
        return self._with_offset(name, weight)

    @cached_property
    def _stored_layers(self) -> QuantizedLayers:
        if self.revision:
            download(self.name, [*map(glob.escape, self._all_files)], self.revision, progress=True)
        stated = spans(self.quantization) if self.quantization else Spans(set(), set())
        return QuantizedLayers([self.folder / x for x in self._all_files], stated)

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The spelling of each token that `decode` leaves out, by id."""
        return {at: x.content for at, x in self.tokenizer.added_tokens_decoder.items() if x.special}

    @property
    def end_token(self) -> int | None:
        """The token that closes an answer: the tokenizer's, else the last of `end_tokens`."""
        own = self.tokenizer.eos_token_id
        return own if own in self.end_tokens else max(self.end_tokens, default=None)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the shape, vocabulary and weights, wherever the files are kept."""
        return _digest(self._identity())

    @cached_property
    def fit(self) -> str:
        """Identifies the tokenizer and shape: all that a drafter needs to be the same."""
        # Stored drafters hold this hash too. It has no MLP width, which a quantizer may pad.
        shape = self.shape
        sizes = shape.vocab, shape.hidden, shape.layers, shape.heads, shape.kv_heads, shape.head_dim
        return _digest([json.dumps([sizes, sorted(self.tokenizer.get_vocab().items())]).encode()])

    def _identity(self) -> Iterator[bytes]:
        # Stored drafters hold this hash, so what goes into it may never change.
        shape = asdict(self.shape)
        sizes = ["vocab", "hidden", "intermediate", "layers", "heads", "kv_heads", "head_dim"]
        yield json.dumps([shape[key] for key in [*sizes, "norm_eps", "rope_theta"]]).encode()
        yield json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()
        if self.shape.rope_frequencies:
            rope = self.config.rope_parameters
            yield json.dumps([rope["rope_type"], float(rope.get("factor") or 1)]).encode()
        if self._outer_only:
            yield json.dumps(self.quantization, sort_keys=True, default=str).encode()
        # Nor may a folder's hash lose the unused tensors of its other model*.safetensors.
        whole_folder = not (self.revision or self._outer_only)
        beside = sorted(self.folder.glob("model*.safetensors")) if whole_folder else []
        yield from self.weights.samples(beside, matched=self._standard)

    def encode(
        self, text: str, add_special_tokens: bool = True, context: int | None = None
    ) -> list[int]:
        """Tokenize a text. One far beyond `context` is refused without tokenizing it all."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError("The prompt is not valid Unicode.", "prompt") from error
        size = 2 * (context or len(text))
        while context and size < len(text):
            if len(self.encode(text[:size], False)) > context + 64:  # a cut can add a few tokens
                raise RequestError(f"The prompt exceeds the context of {context} tokens.", "prompt")
            size *= 2
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.tokenizer.decode(
            list(tokens),
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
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


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def _sampling_defaults(generation: GenerationConfig) -> dict[str, Any]:
    """The options that the model states, under the names that a request gives them.

    As in vLLM, `do_sample` is not among them: greedy text is a temperature of 0.
    """
    stated = {key: getattr(generation, key, None) for key in _SAMPLING_OPTIONS}
    options = {key: value for key, value in stated.items() if value is not None}
    if "max_new_tokens" in options:
        options["max_tokens"] = options.pop("max_new_tokens")
    if options.get("top_k") == -1:  # vLLM's other spelling of "no limit"
        options["top_k"] = 0
    return options


def _end_tokens(generation: GenerationConfig, config: Any, tokenizer: Any) -> frozenset[int]:
    """The tokenizer's end token and the generation config's, as in vLLM, and config.json's."""
    text = config.get_text_config()
    stated, inherited = _ids(generation.eos_token_id), _ids(getattr(text, "eos_token_id", None))
    if stated:  # config.json may then hold a stale default, which is ordinary text here
        inherited &= tokenizer.added_tokens_decoder.keys()
    ends = stated | inherited | _ids(tokenizer.eos_token_id)
    return frozenset(token for token in ends if 0 <= token < text.vocab_size)


def _ids(setting: int | list[int] | None) -> set[int]:
    return {setting} if isinstance(setting, int) else set(setting or ())
