"""How much of the device's rate of matrix products training `eagle3` uses.

The product's own trainer runs, with its data workers and its default recipe, on random samples for
a random target. Only the drafter's and the teacher's products count as work: the optimiser's, the
copied tokens' and whatever attention spends on padding do not.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from draftloop.check.random_models import LLAMA_8B, RandomSource
from draftloop.config import TrainingConfig
from draftloop.drafters.base import Sample
from draftloop.drafters.parts.vocabulary import FixedVocabulary
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.engine.config import EngineConfig
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target
from draftloop.train.trainer import Trainer, first_taps

TARGET_SHARE = 0.4
_WARM_STEPS = 6  # past Shampoo's first steps, each of which finds its roots anew
_TIMED_STEPS = 24  # a whole number of Shampoo's periods
_PROFILED_STEPS, _PROFILE_LINES = 2, 12


class Setting(NamedTuple):
    shape: Shape
    vocabulary: int
    batch: int
    prompt: int  # tokens, on average
    answer: int
    side: int  # of the matrices that measure the device's rate


_REAL = Setting(LLAMA_8B, vocabulary=32000, batch=16, prompt=256, answer=768, side=8192)
_SMALL = replace(LLAMA_8B, vocab=512, hidden=64, heads=4, kv_heads=2, head_dim=16, context=256)
_TOY = Setting(_SMALL, vocabulary=128, batch=2, prompt=8, answer=24, side=128)


def measure(toy: bool) -> dict[str, Any]:
    setting, device = (_TOY, torch.device("cpu")) if toy else (_REAL, torch.device("cuda"))
    rate = _matmul_rate(setting.side, device)
    target = Target(RandomSource("random", setting.shape, device), EngineConfig(device=device.type))
    steps = _WARM_STEPS + _TIMED_STEPS + _PROFILED_STEPS
    # Steps are left over, so that the data workers are busy throughout.
    config = TrainingConfig(kind="eagle3", batch_size=setting.batch, steps=2 * steps)
    samples = _samples(setting, len(first_taps(config, target)), device)
    trainer = Trainer(target, samples, config, vocabulary=FixedVocabulary(setting.vocabulary))
    drafter = cast(Eagle3, trainer.drafter)
    timed = islice(trainer.batches(), _WARM_STEPS, _WARM_STEPS + _TIMED_STEPS)
    trained = [samples[index] for batch in timed for index in batch]

    run = trainer.run()
    first_loss = _advance(run, _WARM_STEPS)
    start = time.perf_counter()
    last_loss = _advance(run, _TIMED_STEPS)
    seconds = time.perf_counter() - start
    achieved = sum(_operations(drafter, sample) for sample in trained) / seconds
    tokens = sum(len(sample.text) for sample in trained)
    return {
        "share of the bfloat16 matmul rate": achieved / rate,
        "target share": TARGET_SHARE,
        "matmul TFLOPS": rate / 1e12,
        "training TFLOPS": achieved / 1e12,
        "tokens per second": tokens / seconds,
        "tokens per step": round(tokens / _TIMED_STEPS),
        "ms per step": 1000 * seconds / _TIMED_STEPS,
        "peak device memory, GiB": None if toy else torch.cuda.max_memory_allocated() / 2**30,
        "loss before the timed steps": first_loss,
        "loss after them": last_loss,
        "profile": _profile(run, device),
    }


def _advance(run: Iterator[Mapping[str, float]], steps: int) -> float:
    """Take those steps, and wait for the last one's loss."""
    *_, last = islice(run, steps)
    return last["loss"]


def _matmul_rate(side: int, device: torch.device) -> float:
    """Operations per second in bfloat16 products of two square matrices."""
    x, repeats = torch.randn(side, side, device=device, dtype=torch.bfloat16), 100
    for _ in range(2):  # the first round warms up
        start = time.perf_counter()
        for _ in range(repeats):
            product = F.linear(x, x)
        product[0, 0].item()
    return 2 * side**3 * repeats / (time.perf_counter() - start)


def _samples(setting: Setting, taps: int, device: torch.device) -> list[Sample]:
    """Three batches of samples of uneven length, whose tokens follow Zipf's law."""
    noise, shape, samples = np.random.default_rng(0), setting.shape, []
    chances = 1 / np.arange(1, shape.vocab + 1) ** 1.1
    for _ in range(3 * setting.batch):
        prompt, answer = (
            int(x * noise.uniform(0.75, 1.25)) for x in (setting.prompt, setting.answer)
        )
        text = noise.choice(shape.vocab, prompt + answer, p=chances / chances.sum()).tolist()
        sizes = (len(text) - 1, taps, shape.hidden), (answer, shape.hidden)
        tapped, hidden = (torch.randn(x, device=device, dtype=torch.bfloat16).cpu() for x in sizes)
        samples.append(Sample(text, prompt, tapped, hidden))
    return samples


def _operations(drafter: Eagle3, sample: Sample) -> int:
    """The floating-point operations that a sample needs, forward and backward."""
    [layer], shape, depths = drafter.backbone.layers, drafter.shape, drafter.config.unroll
    text, rows = len(sample.text) - 2, len(sample.hidden) - 1
    drafts = sum(rows - depth for depth in range(depths))
    matrices = sum(x.numel() for x in layer.parameters() if x.dim() == 2)
    keys_and_values = 2 * layer.self_attn.k_proj.weight.numel()
    head = drafter.head.lm_head.weight.numel()
    attention = 2 * shape.heads * shape.head_dim * (text - rows // 2)
    # A product costs 2 per weight, and 2 more for each of its two gradients that is needed.
    return (
        4 * text * drafter.fuse.fc.weight.numel()
        + 6 * (text - rows) * keys_and_values
        + 6 * drafts * (matrices + attention)
        + (4 * drafts + 2 * rows) * head  # the second term is the teacher
    )


def _profile(run: Iterator[Mapping[str, float]], device: torch.device) -> list[str]:
    """The kernels that take longest, or on a CPU the operations."""
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as traced:
        _advance(run, _PROFILED_STEPS)
    spent = Counter[str]()
    for event in traced.key_averages():
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU):
            spent[event.key] += (
                event.self_device_time_total if on_gpu else event.self_cpu_time_total
            )
    return [
        f"{micros / 1000 / _PROFILED_STEPS:8.2f} ms a step  {name[:120]}"
        for name, micros in spent.most_common(_PROFILE_LINES)
    ]
