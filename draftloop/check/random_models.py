"""Targets with random weights, so that checking needs no download."""

from dataclasses import replace
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from draftloop.models.decoder import EMBEDDING, HEAD, tensor_sizes
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.shape import Shape
from draftloop.models.memory import free_bytes
from draftloop.models.source import Source

LLAMA_8B = Shape(
    vocab=128256,
    hidden=4096,
    intermediate=14336,
    layers=32,
    heads=32,
    kv_heads=8,
    head_dim=128,
    context=8192,
    windows=(0,) * 32,
    rope_theta=5e5,
)


def write_small_llama(folder: Path) -> Path:
    """A real checkpoint, with the head size and grouping of a large one, and bytes for tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=128,
        max_position_embeddings=1024,
    )
    model = LlamaForCausalLM(config)
    noise = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data = _random_weight(name, tuple(weight.shape), noise)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def _random_weight(name: str, size: tuple[int, ...], noise: torch.Generator) -> torch.Tensor:
    """Noise, scaled so that every layer matters and the next token is neither sure nor uniform."""
    values = torch.randn(size, generator=noise, device=noise.device)
    if len(size) == 1:
        return 1 + values / 10
    gain = {EMBEDDING: size[1] ** 0.5, HEAD: 3.0}.get(name, 0.7)
    return values * (gain / size[1] ** 0.5)


class RandomSource(Source):
    """Makes each tensor on the device when it is asked for. It has no files and no tokenizer."""

    stored_bytes = 0  # its shape was chosen to fit

    def __init__(self, name: str, shape: Shape, device: torch.device) -> None:
        self.name, self.shape = name, shape
        self.architecture, self.native, self.ties_head = "llama", True, False
        self.dtype, self.end_tokens = torch.bfloat16, frozenset()
        self.mixed, self.revision = False, None
        self.generation_defaults, self.special_tokens = {}, {}
        self._sizes, self._noise = tensor_sizes(shape), torch.Generator(device).manual_seed(0)

    def layers(self) -> list[DecoderLayer]:
        with torch.device("meta"):
            return [DecoderLayer(self.shape, window) for window in self.shape.windows]

    def tensor(self, name: str) -> torch.Tensor:
        return _random_weight(name, self._sizes[name], self._noise).to(self.dtype)


def large_source(device: torch.device) -> RandomSource:
    shape = largest_that_fits(LLAMA_8B, free_bytes(device))
    name = f"Llama-3.1-8B's shape, with {shape.layers} of its {LLAMA_8B.layers} layers"
    return RandomSource(name, shape, device)


def largest_that_fits(shape: Shape, free: int) -> Shape:
    """The shape, with fewer layers if need be. A third of the memory is left for timing it."""
    while shape.layers > 1 and 2 * parameters(shape) > free / 1.5:
        shape = replace(shape, layers=shape.layers // 2, windows=shape.windows[::2])
    return shape


def parameters(shape: Shape) -> int:
    return sum(torch.Size(size).numel() for size in tensor_sizes(shape).values())
