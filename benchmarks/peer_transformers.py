"""Transformers as a contestant, in a process of its own, where OpenMP keeps its defaults."""

import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from draftloop.bench.interleave import Answer, BatchResult, Case

_OPENMP_DEFAULT = {"GOMP_SPINCOUNT": "300000"}


class Clock:
    """A streamer. It is given the prompt first, and then the tokens of each step."""

    def __init__(self) -> None:
        self.steps: list[tuple[float, int]] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.steps.append((time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        pass


@cache
def _model(folder: str, dtype: str) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3, do_sample=False)
    return model


def _generate(
    folder: str, dtype: str, options: dict[str, Any], cases: Sequence[Case]
) -> BatchResult:
    model, clock, longest = _model(folder, dtype), Clock(), max(len(x.tokens) for x in cases)
    if assistant := options.get("assistant_model"):
        options = options | {"assistant_model": _model(assistant, dtype)}
    gaps = [longest - len(case.tokens) for case in cases]
    ids = torch.tensor([[0] * gap + case.tokens for gap, case in zip(gaps, cases, strict=True)])
    mask = (torch.arange(longest) >= torch.tensor(gaps)[:, None]).long()
    start, most = time.perf_counter(), cases[0].sampling.max_tokens
    written = model.generate(
        ids, attention_mask=mask, do_sample=False, max_new_tokens=most, streamer=clock, **options
    )
    first, last = clock.steps[1][0] - start, clock.steps[-1][0] - start
    ends = torch.tensor(model.generation_config.eos_token_id)
    answers = []
    for row in written[:, longest:]:
        tokens = row[: int((~torch.isin(row, ends)).cumprod(0).sum()) + 1].tolist()
        answers.append(Answer(tuple(tokens), len(tokens), first, last))
    return BatchResult(
        answers, last, sum(x.tokens for x in answers) - clock.steps[1][1], last - first
    )


class Transformers:
    def __init__(self, pool: ProcessPoolExecutor, folder: str, dtype: str, **options: Any) -> None:
        self._pool, self._arguments = pool, (folder, dtype, options)

    def __call__(self, cases: Sequence[Case], repeat: int) -> BatchResult:
        return self._pool.submit(_generate, *self._arguments, cases).result()


@contextmanager
def process() -> Iterator[ProcessPoolExecutor]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with patch.dict(os.environ, _OPENMP_DEFAULT):
            pool.submit(int).result()
        yield pool
