"""Makes Triton's interpreter faster. vLLM's acceptance and sampling kernels run in it unchanged."""

import dataclasses
from types import SimpleNamespace

import plain_kernels
import triton.language as tl
from triton import next_power_of_2
from triton.runtime import interpreter
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

WIDE = 2**18


def widen_blocks(launcher):
    """The interpreter pays per block, so the sampling kernels get the vocabulary in one."""
    code = launcher.__code__
    constants = (WIDE if type(x) is int and x in (1024, 8192) else x for x in code.co_consts)
    launcher.__code__ = code.replace(co_consts=tuple(constants))


def patch_once(function, patch=interpreter._patch_lang, patched=set()):  # noqa: B006
    """It would patch all of `triton.language` anew for every call of every function."""
    if function.__module__ not in patched:
        patched.add(function.__module__)
        patch(function)
    return interpreter._LangPatchScope()


def typed(self, left, right, operation, compute=interpreter.InterpreterBuilder.binary_op):
    """It would give a comparison its operands' type, so that a scalar one could not mask a load."""
    result = compute(self, left, right, operation)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def run(self, *values, grid, warmup, interpret=interpreter.InterpretedFunction.run, **named):
    arguments = dict(zip(self.arg_names, values, strict=False))
    arguments |= {name: x for name, x in named.items() if name in self.arg_names}
    if arguments.get("BLOCK_SIZE") == WIDE:
        arguments["BLOCK_SIZE"] = next_power_of_2(arguments["vocab_size"])
    if not warmup and plain_kernels.can_run(self.fn, arguments):
        return plain_kernels.run(self.fn, grid(arguments) if callable(grid) else grid, arguments)
    return interpret(self, grid=grid, warmup=warmup, **arguments)


# It has no libdevice, from which the rejection of a sampled draft takes this one function.
rejection_sampler_utils.tldevice = SimpleNamespace(log1p=lambda x: tl.log(1 + x))
widen_blocks(gumbel_sample)
widen_blocks(rejection_sampler_utils.rejection_sample)
interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, run
interpreter.InterpreterBuilder.binary_op = typed
builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # as on a GPU
