"""Lets a test make a load fail after its weights were written, or vLLM seem another release."""

import os

import vllm
from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader import reload

FAILING_GAIN = 12288.0  # a drafter whose final norm holds this fails on the last rank


def finish_reload(model, *arguments, finish=reload.finish_reload):
    finish(model, *arguments)
    if get_tp_group().is_last_rank and model.model.norm.weight[0] == FAILING_GAIN:
        raise MemoryError("the device is full")


reload.finish_reload = finish_reload
vllm.__version__ = os.environ.get("PRETENDED_VERSION", vllm.__version__)
