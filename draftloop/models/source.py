"""A target's files: everything that can be known about it without loading its weights."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import jinja2
import torch
from huggingface_hub.utils import tqdm
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from draftloop.errors import RequestError, UserError
from draftloop.models.blocks import Shape
from draftloop.models.llama import Llama
from draftloop.progress import console

_SETTINGS = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


class Source:
    """Finds a model by hub name or folder, and refuses one that the decoder cannot run."""

    def __init__(self, name: str) -> None:
        local = Path(name).expanduser()
        self.name = str(local.resolve()) if local.is_dir() else name
        self.folder = Path(self.name) if local.is_dir() else _download(name, _SETTINGS)
        try:
            self._config = AutoConfig.from_pretrained(self.folder)
            self.shape = _shape(self._config)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(self.folder)
            self.end_tokens = self._read_end_tokens()
        except Exception as error:  # a damaged file surfaces as many types
            raise UserError(f"{name}: cannot load this model: {error}") from error
        if not local.is_dir():
            _download(name, ["model*.safetensors"], revision=self.folder.name)
        self._files = self._locate_tensors()
        self._check_tensors()

    def _locate_tensors(self) -> dict[str, Path]:
        files: dict[str, Path] = {}
        for path in sorted(self.folder.glob("model*.safetensors")):
            try:
                with safe_open(path, "pt") as tensors:
                    files |= dict.fromkeys(tensors.keys(), path)
            except SafetensorError as error:
                raise UserError(f"{path}: damaged weights: {error}") from error
        if EMBEDDING not in files:
            raise UserError(f"{self.name}: found no Llama weights in model*.safetensors.")
        return files

    def _check_tensors(self) -> None:
        with torch.device("meta"):
            layers = Llama(self.shape).state_dict(prefix="model.")
        table = (self.shape.vocab, self.shape.hidden)
        sizes = {name: tuple(x.shape) for name, x in layers.items()} | {
            EMBEDDING: table,
            HEAD: table,
        }
        for name, size in sizes.items():
            if (found := tuple(self.tensor(name).shape)) != size:
                raise UserError(
                    f"{self.name}: weights and config disagree: {name} is {found}, not {size}."
                )

    def tensor(self, name: str) -> torch.Tensor:
        if name == HEAD and self._config.tie_word_embeddings:
            name = EMBEDDING
        if name not in self._files:
            raise UserError(f"{self.name}: the weights lack the tensor {name}.")
        with safe_open(self._files[name], "pt") as tensors:
            return tensors.get_tensor(name)

    @property
    def ties_head(self) -> bool:
        return bool(self._config.tie_word_embeddings)

    def _read_end_tokens(self) -> frozenset[int]:
        settings = [self._config.eos_token_id]
        if (self.folder / "generation_config.json").exists():
            settings.append(GenerationConfig.from_pretrained(self.folder).eos_token_id)
        lists = [ids if isinstance(ids, list) else [ids] for ids in settings if ids is not None]
        return frozenset(token for ids in lists for token in ids)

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
        for name in sorted(self._files.keys() | {HEAD}):
            values = self.tensor(name).flatten()
            yield values[:: max(1, len(values) // 16) | 1].float().numpy().tobytes()

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if not self.tokenizer.chat_template:
            raise RequestError(f"{self.name} has no chat template.", "messages")
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=True, tokenize=False
            )
        except jinja2.TemplateError as error:
            raise RequestError(f"The chat template refuses this: {error}", "messages") from error
        return self.encode(text, add_special_tokens=False)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError("The prompt is not valid Unicode.", "prompt") from error
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(
            list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    try:
        bars = None if console.is_terminal and revision else _NoBar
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


def _shape(config: Any) -> Shape:
    if config.model_type != "llama":
        raise ValueError(
            f"its architecture is '{config.model_type}', and only 'llama' is supported"
        )
    unsupported = {
        "quantized weights": getattr(config, "quantization_config", None),
        "scaled rotary positions": config.rope_parameters["rope_type"] != "default",
        "biases": config.attention_bias or config.mlp_bias,
        f"the activation '{config.hidden_act}'": config.hidden_act != "silu",
    }
    for feature, present in unsupported.items():
        if present:
            raise ValueError(f"it uses {feature}, which the decoder does not support")
    return Shape(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        context=config.max_position_embeddings,
        norm_eps=float(config.rms_norm_eps),
        rope_theta=float(config.rope_parameters["rope_theta"]),
    )
