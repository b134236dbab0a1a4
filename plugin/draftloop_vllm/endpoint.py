"""The plugin's half in vLLM's API server, which keeps no state: there may be several."""

import os
from argparse import Namespace
from dataclasses import replace
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import State
from vllm import envs

from draftloop_vllm import worker
from draftloop_vllm.checks import Refusal, Slot
from draftloop_vllm.routes import KEY_VARIABLE, Access, Routes, attach

_LOOPBACK = "127.0.0.1", "::1", "localhost"


class EndpointPlugin:
    name = "draftloop"
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        async def drafter(request: Request) -> JSONResponse:
            return await request.app.state.draftloop.answer(request)

        attach(app, drafter)

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        keyed = any(args.api_key or [envs.VLLM_API_KEY])
        local = bool(args.uds) or args.host in _LOOPBACK
        access = Access(os.environ.get(KEY_VARIABLE, "").strip() or None, keyed or local)
        state.draftloop = Routes(Workers(engine_client), access)


class Workers:
    """The drafter in every worker of every engine that this API server sends requests to."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    async def describe(self) -> Slot:
        slots = [Slot(**reply) for reply in await self._call(worker.DESCRIBE)]
        # Engines that differ have no label, so that a client loads its version again.
        agreed = len({slot.label for slot in slots}) == 1
        return slots[0] if agreed else replace(slots[0], label=None)

    async def swap(self, body: bytes, label: str) -> None:
        if await self._engine.is_sleeping():
            raise Refusal(503, "the engine is asleep, with no weights on its device. Wake it")
        await self._call(worker.SWAP, body, label)

    async def reset_prefix_cache(self) -> None:
        """Cached prefixes hold the old drafter's KV too. Running requests are prefilled again."""
        try:
            await self._engine.reset_prefix_cache(reset_running_requests=True)
        except Exception as error:  # the swap stands: stale KV costs only acceptance
            worker.log.warning("The prefix cache keeps the old drafter's KV: %s", error)

    async def _call(self, method: str, *arguments: Any) -> list[dict[str, Any]]:
        if self._engine.vllm_config.parallel_config.data_parallel_size == 1:
            replies = await self._engine.collective_rpc(method, args=arguments)
        else:  # collective_rpc would reach them all, but return only the first engine's replies
            call = self._engine.engine_core.call_utility_all_async
            engines = await call("collective_rpc", method, None, arguments, None)
            replies = [reply for workers in engines for reply in workers]
        replies = [reply for reply in replies if reply is not None]
        for reply in replies:
            if "refusal" in reply:
                raise Refusal(*reply["refusal"])
        return replies
