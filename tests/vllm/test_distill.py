"""Hidden states from the real vLLM, and a drafter for a model that only it can run."""

import json
import shlex
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from draftloop.backends import vllm_process
from draftloop.backends.extractor import start_command
from draftloop.backends.pool import concurrently
from draftloop.data.hidden_states import hidden_states
from draftloop.engine.config import EngineConfig
from draftloop.engine.options import Sampling
from draftloop.errors import UserError
from draftloop.kernels.choose import relative_error
from tests import tiny
from tests.processes import DRAFTLOOP, started
from tests.quantized import quantized_copy

pytestmark = pytest.mark.vllm

TAPS = 2, 3, 4


def extracting(target, folder):
    """The flags of the command that we print, with a folder and a port of the test's own."""
    words = shlex.split(start_command(target.source, TAPS))
    flags = words[words.index("--port") + 2 :]
    return [flag.replace("/dev/shm/draftloop", str(folder)) for flag in flags]


def run(*arguments):
    with started(*DRAFTLOOP, *arguments, "--json") as command:
        return json.loads(command.finish())


def test_hidden_states_match_ours_even_with_a_prefix_cache(start_vllm, target, samples, tmp_path):
    flags = *extracting(target, tmp_path / "states"), "--enable-prefix-caching"
    server = start_vllm(target.source.folder, *flags, "--max-num-batched-tokens", 64)
    long = [*range(200)], 150  # several chunks, and whole blocks of the prefix cache
    texts = [long, *((x.text, x.prompt_length) for x in samples[:8]), long]
    found = []
    for url in None, server.url:
        with closing(hidden_states(target, EngineConfig(), url, TAPS)) as states:
            found.append(list(states.samples(texts)))
    taps = max(relative_error(b.taps, a.taps) for a, b in zip(*found, strict=True))
    hidden = max(relative_error(b.hidden, a.hidden) for a, b in zip(*found, strict=True))
    print(f"The worst row differs by {taps:.3%} in the taps, and {hidden:.3%} at the head's input.")
    assert max(taps, hidden) < 0.01
    with pytest.raises(UserError, match=r"layers \[2, 3, 4, 7\], and the drafter needs \[1, 7\]"):
        hidden_states(target, EngineConfig(), server.url, (1,))
    assert not list((tmp_path / "states").iterdir())


def test_a_drafter_is_distilled_for_an_fp8_model_and_drafts_in_vllm(
    start_vllm, config, tmp_path, monkeypatch
):
    monkeypatch.setattr(vllm_process, "secrets", SimpleNamespace(token_hex=lambda _: "one-key"))
    target = tiny.load(model := quantized_copy(config.target, tmp_path / "fp8"))
    start = partial(start_vllm, model, "--dtype", "bfloat16")
    upstream, extractor = start(), start(*extracting(target, tmp_path / "states"))

    ours = "--target", model, "--home", config.home
    prompts = "--prompts", tiny.write_prompts(tmp_path / "prompts.jsonl", 192), "--max-tokens", 32
    servers = "--upstream", upstream.url, "--extractor", extractor.url
    sets = "training.epochs=6", "training.learning_rate=0.02", "distill.held_out=0.1"
    result = run("distill", *ours, *prompts, *servers, *(x for s in sets for x in ("--set", s)))
    assert "draftloop export 1" in result["next_step"]
    assert not list((tmp_path / "states").iterdir())
    for server in upstream, extractor:
        server.process.stop()

    exported = run("export", 1, tmp_path / "export", "--format", "vllm", *ours)
    command, held_out = shlex.split(exported["command"]), exported["tokens_per_step"]
    client = start(*command[command.index("--speculative-config") :]).client
    unseen = [tiny.encode(target, text) for text in tiny.sentences(32, seed=1)]
    list(concurrently(partial(client.complete, sampling=Sampling(max_tokens=32)), unseen, 16))
    speed = client.counters().tokens_per_step
    print(f"A chain of {exported['draft_tokens']}: {held_out:.2f} held out, {speed:.2f} in vLLM.")
    assert speed > 1.5
    assert speed == pytest.approx(held_out, rel=0.2)  # on other prompts
