"""The model being served, on a device."""

from functools import cached_property

import torch
from torch import Tensor

from draftloop.config import EngineConfig
from draftloop.errors import UserError
from draftloop.kernels.choose import choose_kernels
from draftloop.kernels.reference import Kernels, Matrix
from draftloop.models.llama import Llama
from draftloop.models.source import EMBEDDING, HEAD, Source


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


class Target:
    """Each part loads on first use: a trainer borrows the embedding and never pays for layers."""

    def __init__(self, source: Source, config: EngineConfig) -> None:
        self.source = source
        self.shape = source.shape
        self.device = find_device(config.device)
        self._tuned = config.tuned
        if config.threads:
            torch.set_num_threads(min(config.threads, torch.get_num_threads()))

    @cached_property
    def kernels(self) -> Kernels:
        sizes = self.shape.hidden, self.shape.intermediate, self.shape.head_dim
        return choose_kernels(self.device, self.embedding.dtype, sizes, self._tuned)

    @cached_property
    def embedding(self) -> Tensor:
        """[vocab, hidden], in the checkpoint's type."""
        return self.source.tensor(EMBEDDING).to(self.device)

    @cached_property
    def head_weight(self) -> Tensor:
        """[vocab, hidden], in the checkpoint's type."""
        return self.embedding if self.source.ties_head else self.source.tensor(HEAD).to(self.device)

    @cached_property
    def head(self) -> Matrix:
        return self.kernels.pack(self.head_weight)

    @cached_property
    def decoder(self) -> Llama:
        with torch.device("meta"):
            decoder = Llama(self.shape)
        weights = {name: self.source.tensor(f"model.{name}") for name in decoder.state_dict()}
        decoder.load_state_dict(weights, assign=True)
        del weights  # so that packing frees each layer's original as it goes
        decoder.pack(self.kernels)
        return decoder

    def embed(self, tokens: list[int]) -> Tensor:
        return self.embedding[torch.tensor(tokens, device=self.device)].to(self.kernels.dtype)
