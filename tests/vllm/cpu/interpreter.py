"""Makes Triton's interpreter faster. vLLM's own kernels still run in it, unchanged."""

import dataclasses

from triton.runtime import interpreter
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample


def widen_blocks(launcher):
    """The interpreter pays per block, so the sampling kernels get the vocabulary in one."""
    code = launcher.__code__
    constants = (65536 if type(x) is int and x in (1024, 8192) else x for x in code.co_consts)
    launcher.__code__ = code.replace(co_consts=tuple(constants))


def patch_once(function, patch=interpreter._patch_lang, patched=set()):  # noqa: B006
    """It would patch all of `triton.language` anew for every call of every function."""
    if function.__module__ not in patched:
        patched.add(function.__module__)
        patch(function)
    return interpreter._LangPatchScope()


widen_blocks(gumbel_sample)
widen_blocks(rejection_sample)
interpreter._patch_lang = patch_once
builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # as on a GPU
