"""Checkpoints with random weights for the tiny target, as other projects save them."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from draftloop.drafters.base import Origin, Verified
from draftloop.drafters.tree import Budget
from draftloop.registry.checkpoint import storable
from tests.train.logits import logits_of, outputs_of

VOCAB = 259
_LAYERS = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
}
_CONFIGS = {
    "eagle3": {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "eagle_aux_hidden_state_layer_ids": [2, 3, 4],
        "draft_vocab_size": 128,
    },
    "dflash": {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "block_size": 4,
        "dflash_config": {"mask_token_id": 257, "target_layer_ids": [1, 2, 3]},
    },
}


def noise(*size):
    values = torch.randn(size)
    return (1 + values / 10 if len(size) == 1 else values / size[1] ** 0.5).half()


def write(folder, kind, fields=(), tensors=(), taps=3):
    """`fields` and `tensors` change it. A tensor is given by its size, or None to leave it out."""
    config, fields = _LAYERS | _CONFIGS[kind], dict(fields)
    if "dflash_config" in fields:
        fields["dflash_config"] = config["dflash_config"] | fields["dflash_config"]
    config |= fields
    h, eagle = config["hidden_size"], kind == "eagle3"
    sizes = {"fc": (h, taps * 32), "norm": (h,)}
    for n in range(config["num_hidden_layers"]):
        read = 2 * h if eagle and not n else h
        layer = {"input_layernorm": (h,), "post_attention_layernorm": (h,)}
        layer |= {"mlp.gate_proj": (48, h), "mlp.up_proj": (48, h), "mlp.down_proj": (h, 48)}
        layer |= {f"self_attn.{x}_proj": (32, read) for x in "kv"}
        layer |= {"self_attn.q_proj": (64, read), "self_attn.o_proj": (h, 64)}
        layer |= {} if eagle else {f"self_attn.{x}_norm": (16,) for x in "qk"}
        prefix = "midlayer" if eagle and not n else f"layers.{n}"
        sizes |= {f"{prefix}.{name}": size for name, size in layer.items()}
    sizes["midlayer.hidden_norm" if eagle else "hidden_norm"] = (h,)
    wanted = {f"{name}.weight": size for name, size in sizes.items()}
    if eagle:
        size = config["draft_vocab_size"]
        wanted |= {"lm_head.weight": (size, h), "d2t": torch.arange(size) * (size < VOCAB)}
    return save(folder, config, wanted | dict(tensors))


def save(folder, config, tensors):
    torch.manual_seed(0)
    made = {name: noise(*x) if isinstance(x, tuple) else x for name, x in tensors.items()}
    folder.mkdir(parents=True)
    save_file({name: x for name, x in made.items() if x is not None}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def logits(drafter, sample):
    """By depth, over the draft vocabulary, as training computes them."""
    return [x[:, drafter.vocabulary] for x in logits_of(drafter, sample)]


@torch.no_grad()
def assert_drafts_as_it_trains(original, sample):
    """Along a drafted path, after a text that is read at once and then one that grows."""
    config = replace(original.config, min_gain=0)
    trained, drafter = (type(original)(original.target, config) for _ in range(2))
    for each in trained, drafter:  # rounded, as the tuned kernels would round it
        each.load_tensors(storable(original.tensors(), exact=False))
    drafter.pack(trained.target.kernels)
    states, seen = [drafter.new_state(Origin()) for _ in range(2)], [0, 0]
    for step in range(2):
        lengths = [sample.prompt_length + 20 + 3 * step + 5 * n for n in range(2)]
        news = zip(seen, lengths, strict=True)
        drafter.observe(
            states, [Verified(sample.text[:n], sample.taps[m : n - 1]) for m, n in news]
        )
        seen = [length - 1 for length in lengths]
        tree, length = drafter.propose(states, [Budget(4, branches=1)] * 2)[1], lengths[1]
        path = tree.path(2)
        text = sample.text[:length] + [tree.tokens[node] for node in path]
        ahead = replace(
            sample,
            text=text,
            taps=sample.taps[: len(text) - 1],
            hidden=sample.hidden[: len(text) - sample.prompt_length],
        )
        scores, chance = logits_of(trained, ahead), 1.0
        for depth, node in enumerate(path):
            row = scores[depth][-3 + depth] if len(scores) > 1 else scores[0][-3 + depth]
            shares = row.softmax(0).amax()[None, None]  # a chain takes the likeliest
            assert row.argmax() == tree.tokens[node]
            if getattr(config, "confidence", False):
                shares = trained.confident(
                    shares, outputs_of(trained, ahead)[depth][-3 + depth][None]
                )
            chance *= float(shares)
            assert tree.chances[node] == pytest.approx(chance, rel=1e-3)
        assert len(path) == 3
