"""The plugin's half in each vLLM worker. Its calls run between two steps of the engine."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from draftloop_vllm.checks import Refusal
from draftloop_vllm.refusals import METHOD, CannotCopy, version_refusal

if TYPE_CHECKING:
    from draftloop_vllm.drafter import RunningDrafter

DESCRIBE, SWAP = "draftloop_describe", "draftloop_swap"
Reply = dict[str, Any] | None

log = logging.getLogger("vllm.draftloop")


def register() -> None:
    """Add the method, and both calls to vLLM's workers. This leaves --worker-extension-cls free."""
    from vllm.v1.worker.worker_base import WorkerBase

    setattr(WorkerBase, DESCRIBE, _describe)
    setattr(WorkerBase, SWAP, _swap)
    _register_method()


def _register_method() -> None:
    """A release that cannot copy must still start with any other method, and swap."""
    import vllm

    refusal = version_refusal(vllm.__version__)
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except ImportError:  # vLLM itself then refuses the method, as one that it does not know
        log.warning("%s", refusal or CannotCopy("this vLLM takes no speculator from a plugin"))
        return
    if refusal:
        register_speculative_method(METHOD, "draftloop_vllm.untested.RefusingConfig")
    else:
        from draftloop_vllm.method import CopyingConfig, register_models

        register_speculative_method(METHOD, CopyingConfig)
        register_models()


def _describe(worker: Any) -> Reply:
    return _reply(worker, lambda drafter: asdict(drafter.slot))


def _swap(worker: Any, body: bytes, label: str) -> Reply:
    return _reply(worker, lambda drafter: drafter.swap(body, label))


def _reply(worker: Any, action: Callable[["RunningDrafter"], Reply]) -> Reply:
    """Failures are returned, not raised, so that the executor reads every rank's reply."""
    try:
        from vllm.distributed import get_pp_group

        from draftloop_vllm.drafter import RunningDrafter

        if not get_pp_group().is_last_rank:  # the drafter runs on the last pipeline stage
            return None
        if not hasattr(worker, "draftloop_drafter"):
            worker.draftloop_drafter = RunningDrafter(worker)
        return action(worker.draftloop_drafter)
    except Refusal as refusal:
        return {"refusal": [refusal.status, str(refusal)]}
    except Exception as error:
        log.exception("draftloop's plugin failed.")
        reason = f"the plugin failed ({type(error).__name__}: {error}). It is written for vLLM 0.36"
        return {"refusal": [409, reason]}
