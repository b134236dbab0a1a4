"""The multi-token prediction (MTP) head that a checkpoint ships beside its model."""

import glob
from functools import cached_property

import torch
from torch import Tensor

from draftloop.errors import UserError
from draftloop.kernels.quantized import joined
from draftloop.models.architectures import native_architecture
from draftloop.models.architectures.qwen3_5 import Qwen35
from draftloop.models.decoder import Size
from draftloop.models.hub import download
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.quantization import Spans, spans
from draftloop.models.quantized_layers import QuantizedLayers
from draftloop.models.source import Source
from draftloop.models.spellings import stored_parts

PREFIX = "mtp."  # of its tensors' names


class MtpHead:
    """Builds the head's layer and reads its tensors. Only the shards that hold them are fetched."""

    def __init__(self, source: Source) -> None:
        architecture = native_architecture(source.config)
        if not isinstance(architecture, Qwen35):
            raise UserError(
                f"{source.name}: mtp drafts with the MTP head of a Qwen3.5 model, and this is a "
                f"'{source.architecture}' model. Distill an eagle3 for it instead."
            )
        if (layers := getattr(architecture.config, "mtp_num_hidden_layers", 1)) != 1:
            raise UserError(f"{source.name}: its MTP head has {layers} layers, and mtp runs one.")
        self._source, self._architecture = source, architecture

    def offset(self, name: str) -> float:
        """What is added to a stored tensor before it is used. Only the norms' gains have any."""
        return self._architecture.gain_offset if "norm" in name else 0.0

    def layer(self) -> DecoderLayer:
        """Its decoder layer, with no weights yet."""
        with torch.device("meta"):
            return self._architecture.attention_layer(self._source.own_shape)

    def tensor(self, name: str, size: Size) -> Tensor:
        """A tensor as floats, by its name after `PREFIX`. Experts come as one matrix."""
        try:
            parts = stored_parts(PREFIX + name, size, self._stored)
            weight = joined([self._stored.weight(*part) for part in parts.items()])
        except ValueError as error:
            raise UserError(
                f"{self._source.name}: its MTP head cannot be read: {error}. Many fine-tunes and "
                "quantized copies leave the head out. Distill an eagle3 for those."
            ) from error
        return weight if isinstance(weight, Tensor) else weight.widened().bfloat16()

    @cached_property
    def _stored(self) -> QuantizedLayers:
        source = self._source
        names = source.files_with(lambda tensor: tensor.startswith(PREFIX))
        if source.revision and names:
            download(source.name, [*map(glob.escape, names)], source.revision, progress=True)
        readable = source.quantization and not source.refusal
        stated = spans(source.quantization) if readable else Spans(set(), set())
        return QuantizedLayers([source.folder / name for name in names], stated)
