"""What a fake upstream generates with: canned tokens, or the tiny target on our own engine."""

import json
import shutil
import tempfile
import threading
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple


class Answer(NamedTuple):
    tokens: list[int]
    accepted: list[int]  # per step after the prefill
    finish_reason: str

    def runs(self):
        """The tokens of each step."""
        at = 0
        for length in (1, *(kept + 1 for kept in self.accepted)):
            yield self.tokens[at : at + length]
            at += length


class Canned:
    """Tokens are bytes, and every answer is the alphabet, `max_tokens` long."""

    context, vocab, blocks = 32768, 259, False

    def encode(self, text):
        return list(text.encode())

    def encode_chat(self, messages):
        return self.encode("".join(f"{x['role'][0]}:{x['content']}\n" for x in messages) + "a:")

    def decode(self, tokens):
        return bytes(tokens).decode()

    def load(self, config, weights):
        """It has no drafter to replace."""

    def generate(self, prompt, body, kept):
        count = body.get("max_completion_tokens") or body.get("max_tokens") or 16
        steps, rest = divmod(count - 1, kept + 1)
        accepted = [kept] * steps + ([rest - 1] if rest else [])
        return Answer([ord("a") + n % 26 for n in range(count)], accepted, "length")


class Tiny:
    """Really runs a target, and drafts a chain with the export that was loaded last."""

    blocks = True
    _turn = threading.Lock()  # one engine at a time in this process

    def __init__(self, folder, draft_tokens):
        from draftloop.engine.config import EngineConfig
        from draftloop.engine.engine import Engine
        from tests import tiny

        settings = {"budget": draft_tokens, "branches": 1, "threads": 1, "kv_gib": 0.02}
        self.target, self._drafter = tiny.load(folder, threads=1), None
        self._engine = Engine(self.target, EngineConfig(**settings))
        self.context, self.vocab = self._engine.context, self.target.shape.vocab
        self.encode, self.decode = self.target.source.encode, self.target.source.decode

    def encode_chat(self, messages):
        from draftloop.chat.prompt import encode_chat

        return encode_chat(self.target.source, messages)

    def load(self, config, weights):
        """As in a real server, the settings stay those of the start."""
        from tests.exports import chain_drafter

        folder = Path(tempfile.mkdtemp())
        try:
            (folder / "config.json").write_text(json.dumps(config))
            (folder / "model.safetensors").write_bytes(weights)
            with self._turn:
                self._drafter = chain_drafter(folder, self.target)
        finally:
            shutil.rmtree(folder)

    def generate(self, prompt, body, kept):
        from draftloop.engine.options import Sampling

        names = {field.name for field in fields(Sampling)} - {"n", "logprobs", "stop"}
        options = {name: body[name] for name in names if body.get(name) not in (None, -1)}
        if "max_completion_tokens" in body:
            options["max_tokens"] = body["max_completion_tokens"]
        sampling = Sampling.checked({"temperature": 1.0} | options)
        with self._turn:
            [done] = self._engine.run([self._engine.request(prompt, sampling, self._drafter)])
        return Answer(done.answer, done.accepted, done.finish_reason)
