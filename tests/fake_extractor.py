"""A fake vLLM that extracts hidden states. Transformers computes them, apart from our own code."""

import fcntl
import threading
import uuid

import torch
from fastapi.responses import JSONResponse
from safetensors.torch import save
from transformers import AutoModelForCausalLM

from tests.fake_upstream import FakeUpstream, Seen


class FakeExtractor(FakeUpstream):
    def __init__(self, model, layers, folder, *, weights=None, key=None):
        """It answers to the name `model`, and runs the float model in `weights`, or else that."""
        super().__init__(model, key=key)
        self.layers, self.folder = layers, folder
        self.stated = layers  # in its second served name, or None
        self.context = 256
        self.path = None  # to answer with, in place of the file's
        self.change = lambda tensors: tensors
        self.theirs = AutoModelForCausalLM.from_pretrained(weights or model, dtype=torch.float32)
        folder.mkdir(exist_ok=True)

    async def _models(self, _):
        names = self.model, "-".join(map(str, ["layers", *(self.stated or ())]))
        card = {"owned_by": "vllm", "root": self.root, "max_model_len": self.context}
        return JSONResponse({"data": [card | {"id": x} for x in names[: 2 if self.stated else 1]]})

    async def _generate(self, request):
        body = await request.json()
        self.seen.append(Seen(request.url.path, dict(request.headers), body))
        assert len(body["prompt"]) + body["max_tokens"] <= self.context
        states, logits = self._run(body["prompt"])
        path = self.folder / f"cmpl-{body['request_id']}-0-{uuid.uuid4().hex[:8]}.safetensors"
        tensors = {"hidden_states": states, "token_ids": torch.tensor(body["prompt"])}
        self._write_late(path, save(self.change(tensors)))
        top = logits.log_softmax(0).topk(body.get("logprobs") or 1)
        likeliest = {f"token_id:{t}": float(x) for x, t in zip(*top, strict=True)}
        choice = {"index": 0, "finish_reason": "length", "logprobs": {"top_logprobs": [likeliest]}}
        where = {"hidden_states_path": str(self.path or path)}
        return JSONResponse({"choices": [choice], "kv_transfer_params": where})

    @torch.no_grad()
    def _run(self, tokens):
        """As in vLLM, the last layer's output has not been through the final norm."""
        decoder, last = self.theirs.get_decoder(), []
        norm = getattr(decoder, "norm", None) or decoder.ln_f
        with norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
            whole = self.theirs(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
        boundaries = [*whole.hidden_states[:-1], *last]
        return torch.stack([boundaries[at][0] for at in self.layers], 1), whole.logits[0, -1]

    @staticmethod
    def _write_late(path, content):
        """As in vLLM, the reply may come first, and the file is whole once its lock is free."""
        lock = path.with_name(f"{path.name}.lock").open("w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        path.write_bytes(content[:100])

        def finish():
            with lock:
                path.write_bytes(content)

        threading.Timer(0.005, finish).start()
