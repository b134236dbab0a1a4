"""The model being served, on a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.errors import UserError
from draftloop.kernels.choose import choose_kernels
from draftloop.kernels.quantized import Weight, quantize
from draftloop.kernels.reference import Kernels, Matrix
from draftloop.models.cache.layout import Layout
from draftloop.models.cache.states import States
from draftloop.models.decoder import EMBEDDING, FINAL_NORM, HEAD, Decoder, Size, is_matrix
from draftloop.models.fallback import FallbackRunner, Tokens, TransformersHead, load_model, product
from draftloop.models.layers.mixture import ROUTER, MixtureOfExperts
from draftloop.models.memory import free_bytes, return_free_memory
from draftloop.models.outer import final_norm, without_layers
from draftloop.models.runner import NativeRunner, Runner
from draftloop.models.source import Source
from draftloop.models.vision.encoder import Encoder
from draftloop.models.vision.processor import Processor

if TYPE_CHECKING:
    from draftloop.engine.config import EngineConfig

# Small matrices whose outputs choose or weigh much else.
_NEVER_INT8 = ROUTER, ".shared_expert_gate.weight", ".in_proj_a.weight", ".in_proj_b.weight"


def find_device(name: str) -> torch.device:
    """`auto` is the accelerator if there is one, else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator if accelerator and accelerator.type == "cuda" else torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(
            f"engine.device: '{name}' is not a device. Try auto, cpu or cuda."
        ) from error
    if device.index is not None:  # Ray renumbers the devices that it gives to an actor
        raise UserError(f"engine.device: say {device.type}, and pick with CUDA_VISIBLE_DEVICES.")
    if device.type != "cpu" and (accelerator is None or accelerator.type != device.type):
        raise UserError(f"engine.device: this machine has no '{name}' device.")
    return device


def _context(source: Source, most: int | None) -> int:
    if most and most > source.shape.context:
        raise UserError(
            f"--max-model-len is {most}, and {source.name} has a context of only "
            f"{source.shape.context} tokens. Give at most that."
        )
    return most or source.shape.context


class Target:
    """The target model. Each part loads on first use, so a trainer never loads its layers."""

    def __init__(self, source: Source, config: "EngineConfig") -> None:
        self.source = source
        self.shape = replace(source.shape, context=_context(source, config.max_model_len))
        self.device = find_device(config.device)
        self._tuned, self._exact = config.tuned, config.exact
        stated = None if config.dtype == "auto" else getattr(torch, config.dtype)
        # A CPU computes in float32 anyway, so there wider weights would only take more memory.
        free = stated == torch.float32 and self.device.type == "cpu"
        self._cast: torch.dtype | None = None if free else stated
        self._stated, self._config = stated, config
        self._int8 = config.quantization == "int8"
        if self._int8 and (source.quantization or not source.native):
            why = "is quantized already" if source.quantization else "runs through transformers"
            raise UserError(f"{source.name}: it {why}, so it cannot take --quantization int8.")
        if config.threads:
            torch.set_num_threads(min(config.threads, torch.get_num_threads()))

    @cached_property
    def kernels(self) -> Kernels:
        tuned = self._tuned and self.source.native
        # A CPU computes in float32, so there no matrix is rounded to the type of the others.
        widened = self.source.mixed and self.device.type == "cpu"
        dtype = self._cast or (torch.float32 if widened else self.source.dtype)
        if self._int8 and self.device.type == "cpu":
            dtype = torch.bfloat16  # of what is not quantized: only routers and drafters
        return choose_kernels(self.device, dtype, self.shape.sizes, tuned, self._exact)

    @cached_property
    def processor(self) -> Processor:
        return Processor(self.source, self._config.max_images, self._config.mm_processor_kwargs)

    @cached_property
    def encoder(self) -> Encoder:
        """On a CPU it computes in float32, as the decoder does, unless engine.dtype is set."""
        if refusal := self.processor.refusal:
            raise UserError(f"{self.source.name} takes no images: {refusal}.")
        return Encoder(self.source, self.processor, self.device, self._stated or self.kernels.dtype)

    @cached_property
    def embedding(self) -> Tensor:
        """[vocab, hidden]."""
        if not self.source.native:
            return self._outer.get_input_embeddings().weight.data
        return self.source.tensor(EMBEDDING).to(self.device, self._cast)

    @cached_property
    def head_weight(self) -> Tensor:
        """[vocab, hidden]."""
        if not self.source.native:
            return self._outer.get_output_embeddings().weight.data
        if self.source.ties_head:
            return self.embedding
        return self.source.tensor(HEAD).to(self.device, self._cast)

    @cached_property
    def head(self) -> Matrix:
        weight = quantize(self.head_weight) if self._int8 else self.head_weight
        return self.source.scaling.head(self.kernels.pack_any(weight))

    @cached_property
    def final_gain(self) -> Tensor:
        """[hidden]: the gain of the final norm, or ones under the transformers fallback."""
        native = self.source.native
        return self.source.tensor(FINAL_NORM) if native else torch.ones(self.shape.hidden)

    def head_input(self, last_boundary: Tensor) -> Tensor:
        """The last hidden states after the final norm, which transformers has already applied."""
        return self.decoder.norm(last_boundary) if self.source.native else last_boundary

    def normed(self, states: Tensor) -> Tensor:
        """The final norm, in float32, of the last layer's output that another engine computed."""
        x = states.to("cpu", torch.float32)
        if self.source.native:
            return F.rms_norm(x, x.shape[1:], self.final_gain.to(x), self.source.own_shape.norm_eps)
        return self._transformers_norm(x)

    def logits(self, hidden: Tensor, tokens: Tokens = slice(None)) -> Tensor:
        """[rows, tokens] in float32, from `head_input`, with any bias, scaling or soft cap."""
        if self.source.native:
            return self.source.scaling.on_logits(product(hidden, self.head_weight, None, tokens))
        return self._transformers_head(hidden, tokens)

    def check_logits(self) -> None:
        """Refuse to train for a model whose own logits are not what `logits` gives."""
        if not self.source.native:
            with self._for_training():
                TransformersHead(self.fallback)

    @cached_property
    def _transformers_head(self) -> TransformersHead:
        with self._for_training():
            return TransformersHead(self._outer)

    @cached_property
    def _transformers_norm(self) -> torch.nn.Module:
        with self._for_training():
            return final_norm(self.source, self._outer)

    @cached_property
    def _outer(self) -> Any:
        """A transformers model with an embedding and a head. It has layers if they are loaded."""
        if self._loaded:
            return self.fallback
        try:
            with self._for_training():
                return without_layers(self.source, self.device)
        except UserError:
            if self.obstacle():
                raise
        return self.fallback  # transformers knows more spellings of a checkpoint than we do

    @contextmanager
    def _for_training(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # each architecture fails in its own way
            raise UserError(
                f"{self.source.name}: no drafter can be trained for this"
                f" '{self.source.architecture}' model: {error}"
            ) from error

    @cached_property
    def decoder(self) -> Decoder:
        self.check_runnable()
        shape = replace(self.source.own_shape, context=self.shape.context)
        decoder = Decoder(shape, self.source.layers(), self.source.scaling.embedding)
        try:
            decoder.load(self._weight, self.kernels)
        except ValueError as error:
            if isinstance(error, UserError) or not self.source.layers_on_demand:
                raise
            cause = f"it is quantized, and {error}" if self.source.quantization else str(error)
            raise self._refusal(cause) from error
        return decoder

    @cached_property
    def layout(self) -> Layout:
        if not self.source.native:
            return Layout(self.shape.layers)
        return Layout.of(self.source.layers(), self.shape.context)

    @cached_property
    def mixtures(self) -> list[MixtureOfExperts]:
        """Those of our decoder's layers, without their weights."""
        layers = self.source.layers() if self.source.native else ()
        return [layer.mlp for layer in layers if isinstance(layer.mlp, MixtureOfExperts)]

    def _weight(self, name: str, size: Size) -> Weight:
        weight = self.source.weight(name, size)
        if not (is_matrix(name, size) and isinstance(weight, Tensor)):
            return weight
        weight = weight.to(self._cast or weight.dtype)
        return quantize(weight) if self._int8 and not name.endswith(_NEVER_INT8) else weight

    @property
    def alteration(self) -> str | None:
        """How the settings make the weights differ from those that transformers would load."""
        if self._int8 or self.source.quantization:
            return "they are quantized here"
        cast = self._cast and (self._cast != self.source.dtype or self.source.mixed)
        return f"engine.dtype makes them {self._cast}" if cast and self.source.native else None

    @property
    def pass_bytes(self) -> int:
        """About how many bytes of weights a forward pass of one row reads."""
        width = 2 if self.kernels.name == "cpu" else self.kernels.dtype.itemsize
        if not self.source.native:
            return width * self.fallback.num_parameters()
        count = self.shape.hidden  # of the final norm
        count += sum(x.numel() for layer in self.source.layers() for x in layer.parameters())
        count -= sum(mixture.idle_weights for mixture in self.mixtures)
        head = self.shape.vocab * self.shape.hidden
        if self._int8:  # scales add a sixteenth
            return (head + count) * 17 // 16
        return head * width + count * (1 if self.source.quantization else width)

    @property
    def _weight_bytes(self) -> float:
        """About how much memory the weights take once they are loaded."""
        if self.source.quantization:
            return self.source.stored_bytes
        width, stored = (self._cast or self.source.dtype).itemsize, self.source.dtype.itemsize
        if not self._int8:
            return self.source.stored_bytes * width / stored
        # The embedding stays as it is, and scales add a sixteenth to the rest.
        embedding = self.shape.vocab * self.shape.hidden * width
        return self.source.stored_bytes / stored * 17 / 16 + embedding

    @cached_property
    def fallback(self) -> Any:
        self.check_runnable()
        return load_model(self.source, self.kernels)

    @property
    def _loaded(self) -> bool:
        return "decoder" in vars(self) or "fallback" in vars(self)

    def obstacle(self, here: bool = True) -> str | None:
        """Why our engine cannot run this model: on any machine, or `here`, for lack of memory."""
        if self.source.refusal or self._loaded or not here:
            return self.source.refusal
        size, free = self._weight_bytes / 2**30, free_bytes(self.device) / 2**30
        lack = f"its weights take {size:.1f} GiB, and {free:.1f} are free on the {self.device.type}"
        return lack if size > free else None

    def check_runnable(self, here: bool = True) -> None:
        if obstacle := self.obstacle(here):
            raise self._refusal(obstacle)

    def _refusal(self, obstacle: str) -> UserError:
        return UserError(
            f"{self.source.name}: our engine cannot run this model: {obstacle}. Serve it with "
            "--backend vllm, or pass your own vLLM as --upstream. Drafters can still be trained "
            "for it."
        )

    def load(self) -> None:
        """Load every weight now, so that the memory that is left can be measured."""
        for part in ("decoder", "embedding", "head") if self.source.native else ("fallback",):
            getattr(self, part)
        if not self.processor.refusal:
            _ = self.encoder
        return_free_memory()

    def runner(
        self, cache: Tensor, windowed: Tensor | None = None, states: States | None = None
    ) -> Runner:
        """What runs forward passes over these caches.

        Without `windowed`, all KV is in `cache`. Without `states`, a model with recurrent layers
        gets those of one sequence.
        """
        if not self.source.native:
            return FallbackRunner(self.fallback, self.shape, cache)
        if states is None and (layout := self.layout).recurrent:
            states = States(layout.recurrent, layout.state_size, 1, 0, self.device)
        return NativeRunner(self.embedding, self.decoder, self.head, cache, windowed, states)

    @property
    def inexact_because(self) -> str | None:
        """Why a row's bits may depend on its batch, and so on speculation. None if they do not."""
        kernels = self.kernels
        if kernels.exact:
            plain = "its experts, quantized weights or recurrent layers run in plain PyTorch"
            return None if self.decoder.exact else plain
        if not self.source.native:
            return "this model runs on the transformers fallback"
        if not self._tuned:
            return "engine.tuned is false"
        lost = kernels.inexact_because or kernels.fallback
        if self.device.type == "cuda" and not self._exact:
            return "engine.exact is false"
        return str(lost or "this model and device have no tuned kernels")

    @property
    def graphable(self) -> bool:
        """Whether a pass reads nothing back to the host, so that it can be a CUDA graph."""
        return self.source.native and self.kernels.graphable and self.decoder.graphable
