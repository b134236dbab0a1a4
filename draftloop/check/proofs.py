"""The checks. Each returns what it found, or raises `Failed`, or `Skipped`."""

import time
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from draftloop.check.distribution import Experiment
from draftloop.check.drafters import Knowing, Opinionated, Useless
from draftloop.drafters.base import Drafter
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.drafters.training_free.lookup import Lookup
from draftloop.engine.capacity import page_bytes
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.request import Request
from draftloop.engine.slots import RequestSlots
from draftloop.engine.stream import stream_of
from draftloop.kernels.choose import Unsuited, compare
from draftloop.kernels.rows import Segment
from draftloop.kernels.sampling import SampledRows, adjusted, weights
from draftloop.models.cache.pages import new_cache, pages_for
from draftloop.models.fallback import from_pretrained
from draftloop.models.memory import free_bytes
from draftloop.models.runner import Runner
from draftloop.models.target import Target

_TEXTS = [
    "One, two, three. One, two, three. One, two,",
    "def add(a, b):\n    return a + b\n\ndef subtract(a, b):\n",
    "The lighthouse keeper counted the ships, and then",
    "Q: What is 12 times 12?\nA:",
]
_TOKENS = 32
_OPTIONS: list[dict[str, Any]] = [
    {},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.3},
    {"temperature": 0.8, "top_p": 0.9, "seed": 1},
    {"temperature": 1.2, "top_k": 20, "min_p": 0.02, "presence_penalty": 0.5, "seed": 2},
]
_LEAST_P_VALUE = 1e-4
_DRAWS = 300


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


class Proofs:
    def __init__(self, target: Target, config: EngineConfig, drafter: Drafter | None) -> None:
        self._target, self._config, self._drafter = target, config, drafter
        self._prompts = [target.source.encode(text) for text in _TEXTS]
        self._plain_runner: Runner | None = None
        # How far rounding can move a logprob. In 16 bits, the logits themselves are that coarse.
        self._tie = max(1e-3, 40 * torch.finfo(target.kernels.dtype).eps)

    def all(self) -> dict[str, Callable[[], str]]:
        return {
            "fast kernels": self.kernels,
            "CUDA graphs": self.graphs,
            "agreement with transformers": self.transformers,
            "drafts change no answer": self.drafts,
            "chunks, pre-emption and prefixes change no answer": self.scheduling,
            "distribution under match": lambda: self.distribution("match"),
            "distribution under rejection": lambda: self.distribution("rejection"),
        }

    def kernels(self) -> str:
        kernels = self._target.kernels
        if kernels.name == "reference":
            if kernels.fallback and not isinstance(kernels.fallback, Unsuited):
                raise Failed(f"they were switched off at start-up: {kernels.fallback}")
            raise Skipped(kernels.fallback or "this model and these settings use plain PyTorch")
        compare(kernels, self._target.shape.sizes)
        if kernels.fallback:
            lost = ", so output is not exact" if kernels.inexact_because else ""
            raise Failed(f"a kernel was switched off at start-up{lost}: {kernels.fallback}")
        return f"the {kernels.name} path agrees with the reference"

    def graphs(self) -> str:
        if not self._target.graphable:
            raise Skipped("they need the CUDA path, and a model that the host takes no part in")
        launcher = self._engine.launcher
        if launcher.graphs is None or launcher.on_device is None:
            raise Failed(f"they were switched off at start-up: {launcher.graphs_failure}")
        self._answer(self._engine, self._untrained)
        if launcher.on_device.failure:
            raise Failed(f"they were switched off for drafting: {launcher.on_device.failure}")
        if not any(slot.graphs for slot in launcher.on_device.weights.slots):
            raise Failed("no drafter ran on the device")
        return "each agrees with an eager pass, and the checks below swap drafters under them"

    def transformers(self) -> str:
        target, plain = self._target, self._plain
        if target.alteration:
            raise Skipped(f"its weights would not be ours: {target.alteration}")
        source = target.source
        needed = source.stored_bytes / source.dtype.itemsize * target.kernels.dtype.itemsize
        if 1.2 * needed > free_bytes(target.device):
            raise Skipped("a second copy of the model does not fit")
        theirs, gaps = from_pretrained(target.source, target.kernels.dtype).to(target.device), []
        for request in plain:
            logits = theirs(torch.tensor([request.text[:-1]], device=target.device)).logits[0]
            scores = logits[request.prompt_length - 1 :].float().log_softmax(1).cpu()
            pairs = zip(scores, request.logprobs, strict=True)
            gaps += [abs(float(row[entry.token]) - entry.logprob) for row, entry in pairs]
        if not (worst := float(torch.tensor(gaps).max())) <= self._tie:
            raise Failed(f"a logprob differs by {worst:.3g}")
        return f"logprobs differ by {worst:.1e} at most"

    def drafts(self) -> str:
        target = self._target
        drafters = [self._knowing, Useless(target), Lookup(target), self._untrained]
        drafters += [] if self._drafter is None else [self._drafter]
        answers = [self._answer(self._engine, drafter) for drafter in drafters]
        if not sum(sum(request.accepted) for request in answers[0]):
            raise Failed("no draft was accepted, so nothing was tested")
        kinds = ", ".join(dict.fromkeys(drafter.kind for drafter in drafters))
        return f"{self._compare(answers)}, under the drafters {kinds}"

    def scheduling(self) -> str:
        longest = pages_for(max(map(len, self._prompts)) + _TOKENS)
        engine = self._new_engine(2 * longest, prefill_rows=7)
        answers = [self._answer(engine, self._knowing, [*range(len(_TEXTS))] * 2)]
        text = self._plain[0].text
        again = [
            engine.request(text[:-8], replace(self._plain[0].sampling, max_tokens=8), None)
            for _ in range(2)
        ]
        list(engine.run(again, concurrency=1))
        if not again[1].reused:
            raise Failed("no prefix was reused, so nothing was tested")
        self._same(again[1], again[0])
        return self._compare(answers)

    def distribution(self, rule: Any) -> str:
        likeliest = list(self._plain[0].logprobs[1].top)[:3]
        experiment = Experiment(self._target, self._prompts[0][-3:], likeliest, 3, temperature=3.0)
        engine = self._new_engine(64, rule=rule, budget=2)
        requests = experiment.sample(engine, Opinionated(self._target, likeliest), _DRAWS)
        self._check_drafters(requests)
        if (p_value := experiment.p_value(requests)) < _LEAST_P_VALUE:
            raise Failed(f"chi-square gives p = {p_value:.2g}")
        return f"chi-square on {_DRAWS} answers gives p = {p_value:.2f}"

    def _new_engine(self, pages: int, **changes: Any) -> Engine:
        kv_gib = (pages + 0.5) * page_bytes(self._target) / 2**30
        settings: dict[str, Any] = {"kv_gib": kv_gib, "prefix_gib": None, "budget": 6} | changes
        return Engine(self._target, replace(self._config, **settings))

    @cached_property
    def _engine(self) -> Engine:
        return self._new_engine(64)

    @cached_property
    def _plain(self) -> list[Request]:
        """The answer to each prompt, decoded alone and with no draft tokens."""
        return [self._answer(self._engine, None, [job])[0] for job in range(len(_TEXTS))]

    @cached_property
    def _untrained(self) -> Drafter:
        drafter = Eagle3(self._target, Eagle3.Config(vocab_size=1024))
        drafter.pack(self._target.kernels)
        return drafter

    @cached_property
    def _knowing(self) -> Drafter:
        return Knowing(self._target, [request.text for request in self._plain])

    def _answer(
        self, engine: Engine, drafter: Drafter | None, jobs: Sequence[int] = range(len(_TEXTS))
    ) -> list[Request]:
        always: dict[str, Any] = {"max_tokens": _TOKENS, "ignore_eos": True, "logprobs": 5}
        requests = [
            engine.request(self._prompts[job], Sampling(**always | _OPTIONS[job]), drafter)
            for job in jobs
        ]
        list(engine.run(requests))
        self._check_drafters(requests)
        return requests

    @staticmethod
    def _check_drafters(requests: Sequence[Request]) -> None:
        for request in requests:
            if request.drafter_failed:
                raise Failed(f"the {request.speculation()['drafter']} drafter failed")

    def _compare(self, batches: list[list[Request]]) -> str:
        same = [
            self._same(request, self._plain[job % len(_TEXTS)])
            for batch in batches
            for job, request in enumerate(batch)
        ]
        if not (reason := self._target.inexact_because):
            return f"{len(same)} answers are the same, bit for bit"
        parted = f"{len(same) - sum(same)} part at a rounding tie"
        return f"{sum(same)} answers are the same, and {parted} (not exact: {reason})"

    def _same(self, request: Request, plain: Request) -> bool:
        """Whether both saw the same distributions, up to and at the first token that differs."""
        allowed = self._tie if self._target.inexact_because else 0.0
        for at, (ours, theirs) in enumerate(zip(request.logprobs, plain.logprobs, strict=True)):
            ranked = zip(ours.top.values(), theirs.top.values(), strict=True)
            gap = max(abs(a - b) for a, b in ranked)
            if ours.token == theirs.token:
                gap = max(gap, abs(ours.logprob - theirs.logprob))
            elif not (allowed and self._is_a_tie(request, at)):
                raise Failed(f"an answer differs from plain decoding at token {at}")
            if not gap <= allowed:
                raise Failed(f"a logprob differs from plain decoding by {gap:.3g} at token {at}")
            if ours.token != theirs.token:
                return False
        return True

    @torch.no_grad()
    def _is_a_tie(self, request: Request, at: int) -> bool:
        """Whether a plain pass, with the request's options and noise, all but gives its token."""
        target, size = self._target, request.prompt_length + at
        before, token = copy(request), request.text[size]
        before.text, pages = request.text[:size], pages_for(size)
        if self._plain_runner is None:
            cache = new_cache(target.shape, target.shape.layers, 64, target.kernels)
            self._plain_runner = target.runner(cache)
        segment = Segment(range(pages), range(size))
        logits = self._plain_runner.forward(before.text, [segment], [size - 1]).logits
        stream = stream_of(target.device, time.perf_counter)
        (slots := RequestSlots(1, size, target.shape.vocab, 0, stream)).join(before)
        row = SampledRows(*map(stream.integers, ([before.slot], [size], [[-1]])))
        options = request.sampling.columns(request.prompt_length)[None]
        logits = adjusted(logits, slots.samplers, row, options)
        if request.sampling.greedy:
            return bool(logits.max() - logits[0, token] <= 2 * self._tie)
        chances = weights(logits, options)[0]
        chances /= chances.sum()
        middle, level = chances[:token].sum() + chances[token] / 2, 1 - before.position_noise()
        return bool(abs(middle - level) <= (chances[token] + self._tie) / 2)
