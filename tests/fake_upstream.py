"""A fake vLLM or SGLang on loopback. Its drafter route is the plugin's own code.

As a program it takes the arguments of `vllm serve`, and `fake_python` puts it in `backend.python`.
"""

import argparse
import asyncio
import base64
import json
import logging
import os
import pickle
import shlex
import socket
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse, StreamingResponse
from safetensors.torch import load, save

from draftloop.backends.slot import DrafterSlot
from draftloop.errors import UserError
from tests.fake_models import Canned, Tiny
from tests.fake_replies import Replies

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "plugin"))

from draftloop_vllm import routes  # noqa: E402
from draftloop_vllm.checks import Refusal, Slot  # noqa: E402


class Seen(NamedTuple):
    path: str
    headers: dict
    body: dict


class CutOff(Exception):
    """Ends a stream's connection, as a crash would."""


logging.getLogger("uvicorn.error").addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], CutOff))
)


class FakeUpstream:
    """Serves while it is entered. Tests may set its switches at any time."""

    def __init__(
        self, model="tiny", drafter=None, *, real=False, engine="vllm", key=None, draft_tokens=3
    ):
        """`drafter` is an export's folder. With `real`, `model` is a folder, and is run."""
        self.model = self.root = str(model)
        self.engine, self.key, self.draft_tokens = engine, key, draft_tokens
        self.version = {"vllm": "0.36.0", "sglang": "1.0.1"}[engine]
        self.plugin = True
        self.access = routes.Access(None, guarded=True)  # read at the start
        self.reports_acceptance = True  # --per-request-spec-decode-metrics
        self.failing_swaps = False
        self.redirect = None  # a root URL to send every request to
        self.status = None  # that every request is answered with
        self.cut_after = None  # chunks, after which a stream's connection is dropped
        self.cuts_cleanly = False  # it ends the body properly there, as an ingress may
        self.delay = 0.0  # seconds that a step takes
        self.accepts = {}  # canned drafts kept per step, by label. The default is 1
        self.seen, self.swaps = [], []  # requests to generate, and the labels loaded
        self.active = 0  # answers under way
        self.port, self._server = 0, None
        self._first = drafter and Path(drafter)
        self._model = Tiny(model, draft_tokens) if real else Canned()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def label(self):
        return self._slot and self._slot.label

    def start(self):
        """Start afresh: on the same port as before, with the first drafter and no counts."""
        self.totals, self._started, self._slot, self._session = Counter(), time.time(), None, None
        if self._first:
            self._slot, self._weights = self.first_slot(), self._first / "model.safetensors"
            self._model.load(self._slot.config, self._weights.read_bytes())
        listener = socket.create_server(("127.0.0.1", self.port), backlog=2048)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port, self._app = listener.getsockname()[1], self._routes()
        config = uvicorn.Config(self._gate, log_config=None, lifespan="off", interface="asgi3")
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        while not self._server.started:
            assert self._thread.is_alive()
            time.sleep(0.005)
        return self

    def stop(self):
        """Go down at once, cutting any streams."""
        if server := self._server:
            for link in list(server.server_state.connections):
                link.loop.call_soon_threadsafe(link.transport.abort)
            self._server, server.force_exit, server.should_exit = None, True, True
            self._thread.join()

    def restart(self):
        self.stop()
        self.start()

    async def describe(self):
        if self._slot is None:
            raise Refusal(409, "it was started with no --speculative-config")
        return self._slot

    async def swap(self, body, label):
        if self.failing_swaps:
            raise Refusal(500, "out of memory. The old drafter is still serving")
        await asyncio.to_thread(self._model.load, self._slot.config, body)
        self._slot = replace(self._slot, label=label)
        self.swaps.append(label)

    async def reset_prefix_cache(self, *_):
        self.totals.update(cache_resets=1)
        return PlainTextResponse("Cache flushed.")

    def first_slot(self):
        slot = DrafterSlot.of_export(self._first, self.draft_tokens)
        sizes = slot.config.get("transformer_layer_config") or slot.config
        return Slot(
            *(slot.method, slot.draft_tokens, list(slot.taps), slot.vocab_size),
            target_vocab_size=sizes["vocab_size"],
            dtype="float32",
            config=slot.config,
            tensors={name: list(shape) for name, shape in slot.tensors.items()},
            shared={name: [sizes["vocab_size"], sizes["hidden_size"]] for name in slot.shared},
        )

    async def _gate(self, scope, receive, send):
        path, answer = scope["path"], self._app
        guarded = path.startswith("/v1") or (
            self.engine == "sglang" and path not in ("/health", "/metrics")
        )
        key = dict(scope["headers"]).get(b"authorization", b"").decode()
        if self.redirect:
            answer = RedirectResponse(self.redirect + path)
        elif self.status:
            answer = _error(self.status, "It was told to fail.")
        elif self.key and guarded and key != f"Bearer {self.key}":
            answer = JSONResponse({"error": "Unauthorized"}, 401)
        elif path == routes.PATH and not self.plugin:
            answer = JSONResponse({"detail": "Not Found"}, 404)
        await answer(scope, receive, send)

    def _routes(self):
        app = FastAPI(openapi_url=None)
        app.add_route("/v1/completions", self._generate, ["POST"])
        app.add_route("/v1/chat/completions", self._generate, ["POST"])
        app.add_route("/v1/messages", self._generate, ["POST"])  # in the shape of a completion
        app.add_route("/v1/models", self._models)
        app.add_route("/metrics", self._metrics)
        app.add_route("/health", lambda _: PlainTextResponse(""))
        if self.engine == "vllm":
            app.add_route("/version", lambda _: JSONResponse({"version": self.version}))
            routes.attach(app, routes.Routes(self, self.access).answer)
        else:
            app.add_route("/server_info", self._server_info)
            app.add_route("/model_info", self._server_info)
            app.add_route("/flush_cache", self.reset_prefix_cache, ["POST"])
            for call in ("begin_weight_update", "update_weights_from_tensor", "end_weight_update"):
                app.add_route(f"/{call}", self._update, ["POST"])
        return app

    async def _models(self, _):
        card = {"id": self.model, "object": "model", "owned_by": self.engine, "root": self.root}
        card |= {"created": 0, "parent": None, "max_model_len": self._model.context}
        return JSONResponse({"object": "list", "data": [card]})

    async def _metrics(self, _):
        names = {
            "vllm:spec_decode_num_drafts_total": "steps",
            "vllm:spec_decode_num_draft_tokens_total": "drafted",
            "vllm:spec_decode_num_accepted_tokens_total": "accepted",
            "vllm:request_success_total": "requests",
            "sglang:spec_verify_calls_total": "steps",
            "sglang:generation_tokens_total": "tokens",
            "sglang:num_requests_total": "requests",
        }
        lines = [
            f'# TYPE {name} counter\n{name}{{engine="0"}} {float(self.totals[total])}\n'
            for name, total in names.items()
            if name.startswith(self.engine)
        ]
        return PlainTextResponse(f"{''.join(lines)}process_start_time_seconds {self._started}\n")

    async def _generate(self, request: Request):
        chat, model = "chat" in request.url.path, self._model
        try:
            body = await request.json()
            self.seen.append(Seen(request.url.path, dict(request.headers), dict(body)))
            if body.setdefault("model", self.model) != self.model:
                return _error(404, f"The model `{body['model']}` does not exist.")
            if chat and self.engine == "sglang" and body.get("stream"):
                assert not body.get("return_token_ids"), "not supported with streaming"
            prompt = model.encode_chat(body["messages"]) if chat else body["prompt"]
            prompt = model.encode(prompt) if isinstance(prompt, str) else prompt
            assert 0 <= min(prompt) <= max(prompt) < model.vocab, "A token is out of vocabulary."
            work = prompt, body, self.accepts.get(self.label, 1) if self._slot else 0
            if model.blocks:
                answer = await asyncio.to_thread(model.generate, *work)
            else:
                answer = model.generate(*work)
        except (UserError, ValueError, KeyError, TypeError, AssertionError) as error:
            return _error(400, str(error))
        chain = self.draft_tokens if self._slot and self.reports_acceptance else 0
        replies = Replies(self.engine, body, chat, prompt, answer, model.decode, chain)
        if body.get("stream"):
            return StreamingResponse(self._stream(replies), media_type="text/event-stream")
        self.active += 1
        await asyncio.sleep(self.delay * len(answer.accepted))
        self.active -= 1
        self._count(answer)
        return JSONResponse(replies.whole())

    async def _stream(self, replies):
        self.active += 1
        try:
            for sent, chunk in enumerate(replies.chunks()):
                if sent == self.cut_after:
                    if self.cuts_cleanly:
                        return
                    raise CutOff
                yield f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"
                await asyncio.sleep(self.delay)
            self._count(replies.answer)
            yield "data: [DONE]\n\n"
        finally:
            self.active -= 1

    def _count(self, answer):
        steps = len(answer.accepted) if self._slot else 0
        self.totals.update(requests=1, tokens=len(answer.tokens), accepted=sum(answer.accepted))
        self.totals.update(steps=steps, drafted=steps * self.draft_tokens)

    async def _server_info(self, _):
        drafting = self._slot and {
            "speculative_algorithm": self._slot.method.upper(),
            "speculative_draft_model_path": str(self._first),
            "speculative_num_steps": self.draft_tokens,
            "speculative_num_draft_tokens": self.draft_tokens + 1,
        }
        facts = {"model_path": self.root, "version": self.version, "tp_size": 2, "dp_size": 1}
        return JSONResponse(facts | (drafting or {}) | {"weight_version": self.label or "default"})

    async def _update(self, request: Request):
        """SGLang's calls. What would harm a real server is an AssertionError here."""
        call, body = request.url.path, await request.json()
        loading = "tensor" in call
        if ("begin" in call) == bool(self._session) or (loading and self.failing_swaps):
            return JSONResponse({"success": False, "message": f"{call} failed"}, 400)
        self._session = "end" not in call
        assert "end" in call or body["selector"] == "draft"
        if loading:
            first, _ = body["serialized_named_tensors"]  # one for each rank
            tensors = dict(pickle.loads(base64.b64decode(first)))
            assert not {"d2t", "embed_tokens.weight"} & tensors.keys()
            merged = load(self._weights.read_bytes()) | tensors
            await self.swap(save(merged), body["weight_version"])
        return JSONResponse({"success": True, "message": "Success"})


def _error(status, message):
    error = {"message": message, "type": "BadRequestError", "param": None, "code": status}
    return JSONResponse({"error": error}, status)


def fake_python(folder, *flags):
    """A program for `backend.python`, which starts a fake in vLLM's place, with these flags."""
    command = shlex.join([sys.executable, "-m", "tests.fake_upstream"])
    path = folder / "python"
    path.write_text(
        f"#!/bin/sh\nshift 2\nexport PYTHONPATH={shlex.quote(str(ROOT))}\n"
        f'exec {command} "$@" {shlex.join(flags)}\n'
    )
    path.chmod(0o755)
    return path


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"))
    parser.add_argument("--served-model-name")
    parser.add_argument("--speculative-config", type=json.loads, default={})
    parser.add_argument("--real", action="store_true", help="Run the model.")
    parser.add_argument("--delay", type=float, default=0.0, help="Seconds that a step takes.")
    given, _ = parser.parse_known_args()
    drafts = given.speculative_config
    fake = FakeUpstream(
        given.model,
        drafts.get("model"),
        real=given.real,
        key=given.api_key,
        draft_tokens=drafts.get("num_speculative_tokens", 3),
    )
    fake.model, fake.port = given.served_model_name or fake.model, given.port
    fake.delay = given.delay
    print(fake.start().url, flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main()
