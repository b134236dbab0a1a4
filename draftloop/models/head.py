"""The step from final hidden states to logits, for a model that transformers runs.

Architectures scale, cap or bias their logits in many ways, and state that only in their `forward`.
So that is what runs here, in a copy of the model whose layers hand back the states they are given.
"""

import copy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from draftloop.kernels.choose import relative_error, rounding

Tokens = Tensor | np.ndarray | slice


def product(hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tokens) -> Tensor:
    """The logits of `tokens`: [rows, tokens], in float32."""
    return F.linear(
        hidden.float(), weight[tokens].float(), None if bias is None else bias[tokens].float()
    )


class TransformersHead:
    """A fallback model's head. Raises a ValueError unless it gives the whole model's logits."""

    def __init__(self, model: Any) -> None:
        shared = {id(x): x for x in (*model.parameters(), *model.buffers())}
        self._model = copy.deepcopy(model, shared)
        for layers in self._model.base_model, self._model.get_decoder():
            layers.forward = _skip_layers
        self._linear = self._model.get_output_embeddings()
        self._compare(model)

    def __call__(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        linear = self._linear
        linear.forward = lambda x: product(x, linear.weight, linear.bias, tokens)
        return self._model(inputs_embeds=hidden[None].to(linear.weight.dtype)).logits[0].float()

    def _compare(self, model: Any) -> None:
        tokens = torch.arange(1, len(self._linear.weight), 3, device=model.device)
        whole = model(tokens[None, :6], output_hidden_states=True)
        found = self(whole.hidden_states[-1][0], tokens)
        if not relative_error(found, whole.logits[0][:, tokens]) <= 4 * rounding(model.dtype):
            raise ValueError("its logits do not follow from its last hidden states")


class _States(BaseModelOutput):
    def __getattr__(self, name: str) -> None:
        """Each architecture passes on outputs of its own, such as a router's."""
        if name.startswith("_"):
            raise AttributeError(name)


def _skip_layers(*_: Any, inputs_embeds: Any, **__: Any) -> _States:
    return _States(last_hidden_state=inputs_embeds)
