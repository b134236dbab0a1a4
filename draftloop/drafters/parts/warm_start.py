"""First weights for an EAGLE-3 layer, taken from the target's own last layer."""

from collections.abc import Sequence

import torch

from draftloop.drafters.base import Sample
from draftloop.drafters.parts.inputs import HiddenStateInput
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.source import Source


def start_from_target(
    layer: DecoderLayer, fuse: HiddenStateInput, source: Source, samples: Sequence[Sample]
) -> None:
    """Make the feature the latest tap, and give the MLP the last layer's strongest neurons.

    The attention stays new: it has other inputs than the target's, and another job.
    """
    prefix = f"model.layers.{source.shape.layers - 1}."
    gate, up, down, gain = (
        source.tensor(f"{prefix}{name}.weight").float()
        for name in ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "post_attention_layernorm")
    )
    hidden, mlp = len(gain), layer.mlp
    latest = torch.cat([x.taps[x.prompt_length - 1 :, -1] for x in samples]).float()
    size = latest.square().mean().sqrt().clamp(min=1e-6)  # the drafter's features are of unit size
    fuse.fc.weight[:, -hidden:] = torch.diag(1 / (size * fuse.tap_scale[-hidden:]))
    strength = (up * gain).norm(dim=1) * down.norm(dim=0)
    kept = strength.argsort(descending=True)[: mlp.up_proj.out_features]
    mlp.gate_proj.weight[: len(kept)] = gate[kept] * gain
    mlp.up_proj.weight[: len(kept)] = up[kept] * gain
    mlp.down_proj.weight[:, : len(kept)] = down[:, kept] / size
