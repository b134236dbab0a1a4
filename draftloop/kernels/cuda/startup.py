"""Tuning the CUDA kernels for the user's device, and checking them there."""

import logging

import torch

from draftloop.kernels.cuda import FUSED, CudaKernels, Part, plan_cache, tuning
from draftloop.kernels.cuda.checks import CHECKS
from draftloop.kernels.cuda.plan import Plan
from draftloop.kernels.reference import Sizes

log = logging.getLogger(__name__)


def prepare(kernels: CudaKernels, sizes: Sizes) -> None:
    """Give `kernels` a tuned plan, and switch off each kernel that fails its check.

    The plan is cached once it has passed. The checks run at every start: they take little more than
    loading the kernels, and a passing fault, such as a full device, is then not remembered.
    """
    path = plan_cache.path_for(kernels, sizes)
    cached = plan_cache.load(path)
    kernels.plan = cached or _tuned(kernels, sizes)
    failed = failures(kernels, sizes)
    if failed and kernels.plan != Plan():
        tuned, kernels.plan = kernels.plan, Plan()
        untuned = failures(kernels, sizes)
        if cured := [part for part in failed if part not in untuned]:
            log.warning("Tuned CUDA tiles are off: in %s, %s.", cured[0], failed[cured[0]])
            failed = untuned
        else:
            kernels.plan = tuned
    if kernels.plan not in (cached, Plan()):
        plan_cache.save(path, kernels.plan)
    for part, error in failed.items():
        kernels.switch_off(part, error)
    if kernels.device.type == "cuda":
        torch.cuda.empty_cache()  # the KV pool is sized by what is free


def failures(kernels: CudaKernels, sizes: Sizes) -> dict[Part, str]:
    """Check every kernel that is in use, and say what is wrong with those that fail."""
    failed: dict[Part, str] = {}
    for part, check in CHECKS.items():
        if part in kernels.parts and not (part == Part.STACK and failed.keys() & FUSED):
            try:
                check(kernels, sizes)
            except Exception as error:  # a failed compilation, a wrong result
                failed[part] = str(error) or repr(error)
    return failed


def _tuned(kernels: CudaKernels, sizes: Sizes) -> Plan:
    log.info("Tuning the CUDA kernels for this device and model. Later starts reuse the result.")
    try:
        return tuning.tune(kernels, sizes)
    except Exception as error:  # a full device, or a kernel that the checks will name
        log.warning("The CUDA kernels could not be tuned: %s", error)
        return Plan()
