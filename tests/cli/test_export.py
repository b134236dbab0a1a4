import json

import pytest
import torch

from draftloop.data.samples import Samples, write_samples
from draftloop.engine.replay import tokens_per_step
from draftloop.pipelines.chains import best_length, score_chains
from draftloop.pipelines.evaluation import ChainScorer
from draftloop.pipelines.verdict import score_and_gate
from draftloop.registry.chains import chain_facts
from tests import tiny
from tests.exports import chain_drafter
from tests.stores import register


def test_a_chain_grows_while_its_next_token_pays_for_itself():
    assert best_length([]) == best_length([0.5, 0.01]) == 1
    assert best_length([0.55, 0.28, 0.13, 0.06, 0.03]) == 3
    assert best_length([0.9] * 8) == 8


@pytest.mark.parametrize("name", ["dflash:dspark", "medusa", "lookup"])
def test_no_chain_is_chosen_for_what_no_server_can_swap(family, samples, name, caplog):
    assert score_chains(family.load(name), samples[:2], []) == {}
    assert "could not be scored" not in caplog.text


def test_a_failure_to_score_the_exports_does_not_lose_the_version(
    config, checkpoint, eagle3, samples, tmp_path, monkeypatch, caplog
):
    def exhausted(*_):
        raise torch.OutOfMemoryError("no room for another drafter")

    monkeypatch.setattr(ChainScorer, "compare", exhausted)
    write_samples(file := tmp_path / "held.safetensors", samples[:1])
    verdict = score_and_gate(config, checkpoint, Samples([(file, 0)]), eagle3.taps, None)
    assert verdict.answers and verdict.chains == {}
    assert "no room for another drafter" in caplog.text


def test_export_and_status_give_the_chain_and_what_it_accepts(
    cli, config, route, target, checkpoint, eagle3, samples, tmp_path
):
    write_samples(file := tmp_path / "held.safetensors", samples[:6])
    held_out = Samples([(file, row) for row in range(6)])
    verdict = score_and_gate(config, checkpoint, held_out, eagle3.taps, None)
    route.promote(register(route, checkpoint, **chain_facts(verdict.chains)))
    prompts, status = [x.text[: x.prompt_length] for x in samples[:6]], cli("status")
    for name in "vllm", "vllm-plugin":
        said = json.loads(cli("export", "champion", tmp_path / name, "--format", name, "--json"))
        length = said["draft_tokens"]
        assert f'"num_speculative_tokens": {length}' in said["command"]
        assert f"{said['tokens_per_step']:.2f} tokens per step" in said["notes"][-1]
        assert said["original_tokens_per_step"] == tokens_per_step(verdict.answers)
        assert f"{said['tokens_per_step']:.2f} tokens per step. Set num_spec" in status
        drafter = chain_drafter(tmp_path / name, target)
        live = tiny.run(target, prompts, tiny.greedy(40), drafter, budget=length, branches=1)
        found = 1 + sum(sum(x.accepted) for x in live) / sum(x.steps for x in live)
        assert said["tokens_per_step"] == pytest.approx(found, rel=0.05)
    unscored = json.loads(cli("export", checkpoint, tmp_path / "folder", "--json"))
    assert unscored["tokens_per_step"] is None and "No held-out score" in unscored["notes"][-1]
