"""A fixed batch and fixed weights for each kind, and a few numbers that pin down a gradient."""

from dataclasses import replace

import numpy as np
import torch

from draftloop.drafters.base import Sample
from draftloop.drafters.kinds import kind_named

BARE = {"path_width": 0}
WINDOWED = {"layers": 2, "windows": (3, 9)}
# The kind's options. `shape` stands for the changes to the target's shape.
CASES = {
    "eagle3": {},
    "eagle3:ce": {"loss": "ce"},
    "eagle3:reverse_kl": {"loss": "reverse_kl"},
    "eagle3:tvd++": {"loss": "tvd++"},
    "eagle3:lk": {"loss": "lk", "longest_match": 2},
    "eagle3:deep": {"layers": 2, "feature_loss": 0.5, "copy": False, "norm_output": True},
    "eagle3:window": {"shape": WINDOWED, "unroll": 5},
    "eagle3:rooted": {"shape": WINDOWED, "unroll": 5, "rooted_window": True},
    "hydra": {},
    "medusa": {},
    "medusa:tvd++": {"loss": "tvd++", "layers": 2},
    "dflash": BARE,
    "dflash:dspark": {"layers": 2, "correction_rank": 16, "correction": "slot", "confidence": True},
    "dflash:window": BARE | {"shape": WINDOWED, "causal_layers": (1,)},
    "dflash:rooted": BARE | {"shape": WINDOWED, "causal_layers": (0,), "rooted_window": True},
    "dflash:path": {},
    "dflash:maps": {"correction_rank": 16, "confidence": True, "from_anchor": True},
    "dflash:refined": {"block_size": 4, "causal": True, "passes": 2, "glancing": 0.5},
    "kangaroo": {},
    "ppd": {},
    "ppd:prompts": {"transfer_layers": 0, "tokens": 3},
    "kangaroo:exits": {"deeper_exits": (3, 6)},
    "medusa:amphista": {"adapter": True, "attention_layers": 1},
    "hydra:chimera": {"short_range": 3},
    "gumiho": {},
    "lm": {},
    "lm:parallel": {"parallel": 3},
    "hydra+kangaroo": {},
}
SIZES = (9, 40), (1, 2), (70, 3), (5, 4), (12, 23)  # of each prompt and answer
FOCUS = 0.5
VOCABULARY = 40


def random_samples(target, taps, sizes=SIZES):
    """Texts that repeat themselves, with a few frequent tokens and many rare ones."""
    noise, samples, width = np.random.RandomState(0), [], target.shape.hidden
    for prompt, answer in sizes:
        length = prompt + answer
        text = np.where(
            noise.rand(length) < 0.8, noise.randint(2, size=length), noise.randint(259, size=length)
        )
        states = noise.randn(length - 1, len(taps), width), noise.randn(answer, width)
        samples.append(Sample(text.tolist(), prompt, *(torch.tensor(x).bfloat16() for x in states)))
    return samples


@torch.no_grad()
def random_drafter(target, name):
    kind, options = kind_named(name.partition(":")[0]), dict(CASES[name])
    if kind.kind == "eagle3":  # the stored gradients do not follow the default recipe
        options = {"feature_loss": 0.0} | options
    if "shape" in options:
        options["shape"] = replace(target.shape, **options["shape"])
    drafter = kind(target, kind.settled(target, kind.Config(**options)))
    tokens = 3 * torch.arange(VOCABULARY)
    parts = [part.with_vocabulary(tokens) for part in getattr(drafter, "parts", [drafter])]
    for part in parts:
        part.head.set_vocabulary(tokens)
    drafter = kind(target, None, parts) if len(parts) > 1 else parts[0]
    noise = np.random.RandomState(1)
    for _, weight in trained_weights(drafter):
        values = torch.tensor(noise.standard_normal(weight.shape))
        weight.copy_(1 + values / 4 if weight.dim() == 1 else values / weight.shape[1] ** 0.5)
    return drafter


def trained_weights(drafter):
    named = drafter.state_dict(keep_vars=True).items()
    return sorted((name, weight) for name, weight in named if weight.requires_grad)


def fingerprint(drafter):
    """For each trained weight, its gradient's component along a fixed random direction."""
    noise = np.random.RandomState(2)
    return [
        float((weight.grad.numpy() * noise.standard_normal(weight.shape)).sum())
        for _, weight in trained_weights(drafter)
    ]
