"""The plugin's half in each vLLM worker. Its calls run between two steps of the engine."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from draftloop_vllm.checks import Refusal

if TYPE_CHECKING:
    from draftloop_vllm.drafter import RunningDrafter

DESCRIBE, SWAP = "draftloop_describe", "draftloop_swap"
Reply = dict[str, Any] | None

log = logging.getLogger("vllm.draftloop")


def register() -> None:
    """Add both calls to vLLM's workers. This leaves --worker-extension-cls to its user."""
    from vllm.v1.worker.worker_base import WorkerBase

    setattr(WorkerBase, DESCRIBE, _describe)
    setattr(WorkerBase, SWAP, _swap)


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
