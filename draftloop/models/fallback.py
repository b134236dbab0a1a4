"""The transformers fallback, for a causal model that has no architecture here.

Several sequences go in as one row of the batch, and a mask keeps them and their trees apart. Their
KV is gathered from our pages for each pass, so prefix caching and pre-emption work here too.
"""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DynamicCache,
)
from transformers.modeling_outputs import BaseModelOutput

from draftloop.errors import UserError
from draftloop.kernels.choose import relative_error, rounding
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.architectures import FULL, SLIDING, cache_argument
from draftloop.models.cache.pages import new_cache
from draftloop.models.layers.shape import Shape
from draftloop.models.runner import ForwardOutput
from draftloop.models.source import Source

Tokens = Tensor | np.ndarray | slice
_MOST_KEYS = 4096  # per call, unless one sequence has more: every row pays for every key


def from_pretrained(source: Source, dtype: torch.dtype) -> Any:
    """The model as transformers loads it, unless it would make up weights that are missing."""
    sees = source.native and type(source.config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    loaded: Any = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
        source.folder,
        dtype=dtype,
        variant=source.variant,
        trust_remote_code=False,
        output_loading_info=True,
    )
    model, report = loaded
    if report["missing_keys"]:
        raise ValueError(f"the weights lack the tensor {min(report['missing_keys'])}")
    model.config.output_router_logits = False  # left on by training; its loss takes no tree mask
    return model.requires_grad_(False)


def load_model(source: Source, kernels: Kernels) -> Any:
    """Load the model, and check that a tree's node gets the logits that plain text would."""
    try:
        model = from_pretrained(source, kernels.dtype).to(kernels.device)
        _compare(model, source.shape, kernels)
    except Exception as error:  # each architecture fails in its own way
        raise UserError(
            f"{source.name}: cannot run this '{source.architecture}' model: {error}. Try serving "
            "it with --backend vllm."
        ) from error
    return model


def _compare(model: Any, shape: Shape, kernels: Kernels) -> None:
    text = [token % shape.vocab for token in (11, 47, 23, 5, 31, 19)]
    expected = model(torch.tensor([text], device=kernels.device)).logits[0, -1:]
    runner = FallbackRunner(model, shape, new_cache(shape, shape.layers, 2, kernels))
    runner.forward(text[:3], [Segment([1], range(3))], [0])
    beside = [Segment([0], range(2)), Segment([1], range(3, 4), [[4], [5], [4, 6], [5, 7]])]
    found = runner.forward([1, 2, text[3], 3, text[4], 4, text[5]], beside, [6]).logits
    found, expected = (x.float() - x.float().mean() for x in (found, expected))
    if not relative_error(found, expected) <= 4 * rounding(kernels.dtype):
        raise ValueError("its results change when it is given a tree and a cache")


class FallbackRunner:
    def __init__(self, model: Any, shape: Shape, cache: Tensor) -> None:
        self._model, self._shape, self._cache = model, shape, cache
        self._cache_argument = str(cache_argument(type(model)))
        self._picks_rows = "logits_to_keep" in inspect.signature(model.forward).parameters

    def forward(
        self, tokens: list[int], segments: Sequence[Segment], scored: list[int]
    ) -> ForwardOutput:
        outputs, first = [], 0
        for group in self._groups(segments):
            end = first + sum(segment.size for segment in group)
            wanted = [row - first for row in scored if first <= row < end]
            outputs.append(self._call(tokens[first:end], group, wanted))
            first = end
        boundaries = zip(*(output.boundaries for output in outputs), strict=True)
        logits = torch.cat([output.logits for output in outputs])
        return ForwardOutput(logits, [torch.cat(parts) for parts in boundaries])

    def run(self, tokens: Tensor, rows: Rows, scored: Tensor) -> ForwardOutput:
        return self.forward(tokens.tolist(), rows.segments(), scored.tolist())

    def _groups(self, segments: Sequence[Segment]) -> Iterator[list[Segment]]:
        group: list[Segment] = []
        keys = 0
        for segment in segments:
            length = segment.text.start + segment.size
            if group and keys + length > min(_MOST_KEYS, self._shape.context):
                yield group
                group, keys = [], 0
            group.append(segment)
            keys += length
        yield group

    def _call(self, tokens: list[int], segments: list[Segment], scored: list[int]) -> ForwardOutput:
        device = self._cache.device
        rows = Rows.of(segments, device)
        past = [rows.slots_of(index)[: part.text.start] for index, part in enumerate(segments)]
        slots = torch.cat(past)
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(self._cache):
            cache.update(keys[None, :, slots], values[None, :, slots], layer)
        wanted = torch.tensor(scored, dtype=torch.int64, device=device)
        output = self._model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=rows.positions[None],
            attention_mask=self._masks(rows, segments),
            use_cache=True,
            output_hidden_states=True,
            **{self._cache_argument: cache},
            **({"logits_to_keep": wanted} if self._picks_rows else {}),
        )
        for stored, layer in zip(self._cache, cache.layers, strict=True):  # type: ignore[assignment]
            new = [x[0, :, len(slots) :] for x in (layer.keys, layer.values)]  # type: ignore[attr-defined]
            stored[:, :, rows.slots] = torch.stack(new)
        logits = output.logits[0] if self._picks_rows else output.logits[0, wanted]
        return ForwardOutput(logits, [boundary[0] for boundary in output.hidden_states])

    def _masks(self, rows: Rows, segments: list[Segment]) -> Tensor | dict[str, Tensor]:
        """Over every sequence's cached keys, and then the new ones."""
        masks, dtype = {}, self._cache.dtype
        for window in set(self._shape.windows):
            old, new = [], []
            for index, segment in enumerate(segments):
                visible = rows.visible(index, window)
                old.append(visible[:, : segment.text.start])
                new.append(visible[:, segment.text.start :])
            seen = torch.cat([torch.block_diag(*old), torch.block_diag(*new)], 1)
            mask = (~seen).to(dtype) * torch.finfo(dtype).min
            masks[SLIDING if window else FULL] = mask[None, None]
        return masks if len(masks) > 1 else masks.popitem()[1]


def product(hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tokens) -> Tensor:
    """The logits of `tokens`: [rows, tokens], in float32."""
    return F.linear(
        hidden.float(), weight[tokens].float(), None if bias is None else bias[tokens].float()
    )


def decoders(model: Any) -> list[Any]:
    """The modules that may hold a model's layers and final norm, the innermost first."""
    found = model.get_decoder(), model.base_model, getattr(model, "model", model)
    return [module for module in found if module is not model]


class TransformersHead:
    """A transformers model's head. Raises a ValueError unless it gives the whole model's logits.

    Architectures scale, cap or bias their logits in many ways, and state that only in `forward`.
    So that is what runs here, in a copy of the model whose layers hand back their input. A model
    without its layers cannot be compared.
    """

    def __init__(self, model: Any) -> None:
        shared = {id(x): x for x in (*model.parameters(), *model.buffers())}
        self._model = copy.deepcopy(model, shared)
        for layers in decoders(self._model):
            layers.forward = _skip_layers
        self._linear = self._model.get_output_embeddings()
        if not any(x.is_meta for x in model.parameters()):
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
