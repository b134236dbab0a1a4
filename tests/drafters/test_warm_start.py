"""An eagle3 may start from the target's last layer."""

from dataclasses import replace

import pytest
import torch

from draftloop.config import TrainingConfig, load_config
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.errors import UserError
from draftloop.pipelines.distill import distill
from draftloop.train.trainer import first_taps
from tests import tiny


def test_its_mlp_has_the_neurons_of_the_targets_last_layer(target, samples):
    options = Eagle3.Config(warm_start=True, mlp_ratio=2)  # as wide as the target's
    mlp = Eagle3.untrained(target, options, samples).backbone.layers[0].mlp
    up, gain = (
        target.source.tensor(f"model.layers.{target.shape.layers - 1}.{name}.weight").float()
        for name in ("mlp.up_proj", "post_attention_layernorm")
    )
    torch.testing.assert_close(mlp.up_proj.weight.sort(0).values, (up * gain).sort(0).values)


def test_a_drafter_that_cannot_take_them_is_refused_by_name(target):
    narrow = replace(target.shape.plain(1, 32), hidden=16)
    for options in {"tap_norm": "each"}, {"shape": narrow}:
        with pytest.raises(UserError, match="warm_start"):
            first_taps(TrainingConfig(options=options | {"warm_start": True}), target)


def test_a_target_with_other_layers_is_refused_before_any_prompt_is_read(config, tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    folder = tiny.write_target(tmp_path / "target", kind="qwen3_moe", **experts)
    settings = {"home": config.home, "target": str(folder), "engine.device": "cpu"}
    with pytest.raises(UserError, match="warm_start"):
        distill(load_config([], settings | {"training.options.warm_start": True}))
