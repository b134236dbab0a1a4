"""The gate's tokens per step against what a real vLLM then counts, on the same prompts."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from draftloop.engine.replay import tokens_per_step
from draftloop.pipelines.evaluation import Contender
from draftloop.pipelines.runtime import runtime_of
from draftloop.registry.checkpoint import save_drafter
from draftloop.rollout import promotion
from draftloop.rollout.fleet import record_upstreams
from tests import tiny
from tests.rollout.servers import trained_for, with_upstreams, write_starter
from tests.stores import register
from tests.vllm.server import drafting

pytestmark = pytest.mark.vllm


def counted(server, samples):
    """vLLM's own tokens per step on the samples' prompts. It must give their answers."""

    def answer(sample):
        prompt = sample.text[: sample.prompt_length]
        return prompt + server.client.complete(prompt, tiny.greedy(len(sample.text) - len(prompt)))

    before = server.client.counters()
    with ThreadPoolExecutor(len(samples)) as threads:
        assert list(threads.map(answer, samples)) == [sample.text for sample in samples]
    return server.client.counters().since(before).tokens_per_step


@pytest.mark.parametrize(("method", "chain"), [("eagle3", 4), ("draftloop", 5), ("dflash", 3)])
def test_the_gate_predicts_vllms_acceptance_length(
    start_vllm, config, route, target, samples, tmp_path, method, chain
):
    """No chain has the length that its starter states."""
    kind, format_name = ("eagle3", "vllm-plugin") if method == "draftloop" else (method, "vllm")
    starter = write_starter(config, tmp_path / "starter", kind, format_name)
    server = start_vllm(config.target, *drafting(starter, method, chain))
    record_upstreams(config := with_upstreams(config, server), route)
    runtime, held_out = runtime_of(route, target), samples[:12]
    save_drafter(trained_for(runtime, samples[12:], epochs=12), folder := tmp_path / "version")
    version = register(route, folder, kind=kind, **runtime.add_export(folder))
    contender = Contender(runtime.usable(version, route), held_out)
    [scores] = runtime.scorer(config.engine).compare(contender)

    promotion.promote(config, version, pin=False)
    expected, found = tokens_per_step(scores.recent), counted(server, held_out)
    print(f"{method}: the gate has {expected:.3f} tokens per step, and vLLM {found:.3f}")
    assert found > 1.4 and expected == pytest.approx(found, rel=0.05)

    assert promotion.rollback(config) is None
    assert counted(server, held_out[:2]) < 1.05
