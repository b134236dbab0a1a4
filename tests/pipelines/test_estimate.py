"""`estimate`, on the tiny target and against a fake server."""

from dataclasses import replace
from math import log2

import pytest

import draftloop
from draftloop.config import BackendConfig, EstimateConfig
from draftloop.engine.config import EngineConfig
from draftloop.engine.replay import Acceptance
from draftloop.errors import UserError
from draftloop.pipelines import speedup
from draftloop.pipelines.estimate import PLAIN, PRESENT, estimate
from draftloop.pipelines.scaling_law import ScalingLaw
from draftloop.pipelines.starter import export_starter
from tests import tiny
from tests.fake_upstream import FakeUpstream

SMALL = {"estimate.training": 8, "estimate.held_out": 4, "engine.device": "cpu"}


@pytest.fixture
def config(config, tmp_path):
    prompts = str(tiny.write_prompts(tmp_path / "prompts.jsonl", 40))
    return replace(
        config,
        distill=replace(config.distill, prompts=prompts, max_tokens=8),
        estimate=EstimateConfig(training=8, held_out=4, concurrency=[1, 2]),
    )


def files(home):
    return {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}


def answers(length, spread=0.0):
    """Twenty answers of 100 steps, whose acceptance lengths lie that far from `length`."""
    return [Acceptance(round(100 * (length + spread * side)), [0] * 100) for side in (-1, 1) * 10]


def test_a_forecast_rises_with_the_data_within_its_range_and_the_budget():
    law = ScalingLaw({n: answers(0.3 * log2(n), 0.2) for n in (32, 64, 128)}, most=8)
    near, far = law.at(256), law.at(4096)
    assert law.at(128).tokens_per_step == pytest.approx(2.1)
    assert 2.1 < near.tokens_per_step < far.tokens_per_step
    assert all(x.low < x.tokens_per_step < x.high for x in (near, far))
    assert far.high - far.low > near.high - near.low
    assert law.at(10**30).high <= 8


def test_answers_that_differ_widen_the_range():
    def width(spread):
        found = ScalingLaw({n: answers(2, spread) for n in (32, 64, 128)}, most=8).at(1000)
        return found.high - found.low

    assert width(0.8) > width(0.1)


def test_more_data_is_never_forecast_to_hurt():
    law = ScalingLaw({32: answers(2.2), 64: answers(2.1), 128: answers(2.0)}, most=8)
    assert law.at(10_000).tokens_per_step == pytest.approx(law.at(128).tokens_per_step)


def test_a_better_drafter_gains_at_every_budget_and_never_more_than_the_budget_holds():
    lengths = {7: 2.4, 3: 2.0, 1: 1.55}
    assert speedup.improved(lengths, 2.4) == pytest.approx(lengths, abs=0.01)
    better = speedup.improved(lengths, 7.0)
    assert better[7] == 7 and all(lengths[n] < better[n] < n + 1 for n in lengths)


def test_the_speedup_is_that_of_the_best_budget_or_of_no_drafting():
    assert speedup.best_speedup({1: 1.8, 7: 3.0}, {1: 1.2, 7: 2.5}) == pytest.approx(1.5)
    assert speedup.best_speedup({1: 1.8, 7: 3.0}, {1: 2.0, 7: 6.0}) == 1


def test_a_budget_that_the_engine_would_cut_is_not_credited(eagle3, monkeypatch):
    monkeypatch.setattr(speedup, "MOST_NODES", 8)
    assert list(speedup.engine_costs(eagle3, EngineConfig(), [1, 2, 3], [7, 1], streams=2)) == [1]
    assert speedup.best_speedup({7: 3.0}, {}) == 1


def test_an_estimate_learns_from_a_sample_and_leaves_nothing_behind(config, route):
    before, settings = files(config.home), SMALL | {"estimate.training": 32}
    found = draftloop.estimate(
        config.target,
        config.distill.prompts,
        concurrency=[1, 3],
        max_tokens=16,
        home=config.home,
        settings=settings | {"training.learning_rate": 0.02},
    )
    assert list(found.measured) == [8, 16, 32] and 1 < found.measured[8] < found.measured[32]
    assert found.low < found.tokens_per_step < found.high <= found.budget + 1
    assert (found.prompts, found.baseline, list(found.speedup)) == (40, PLAIN, [1, 3])
    assert [x.prompts for x in found.growth] == [40, 80]
    assert 0 < found.minutes < found.growth[1].minutes
    assert files(config.home) == before and route.versions() == []


def test_a_server_with_no_drafter_answers_and_is_timed_with_a_chains_rows(config):
    with FakeUpstream(config.target) as server:
        found = estimate(replace(config, backend=BackendConfig(upstreams=[server.url])))
    rows = sum(streams * (1 + found.budget + 1) for streams in (1, 2))
    assert len(server.seen) == 12 + 4 * rows
    assert found.baseline == PLAIN
    assert all(0 < gain < found.tokens_per_step for gain in found.speedup.values())


def test_a_server_that_drafts_sets_the_chain_and_is_the_baseline(config, tmp_path):
    starter = export_starter(config, tmp_path / "starter", "vllm").folder
    before = files(config.home)
    with FakeUpstream(config.target, starter, draft_tokens=5) as server:
        found = estimate(replace(config, backend=BackendConfig(upstreams=[server.url])))
        present = 1 + server.totals["accepted"] / server.totals["steps"]
    assert (found.budget, found.baseline, server.swaps) == (5, PRESENT, [])
    assert present > 1 and found.speedup[2] == pytest.approx(found.tokens_per_step / present)
    assert files(config.home) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs 176 different prompts, and got 40. Add 136 more"),
        ({"limit": 10, "settings": SMALL}, "needs 12 different prompts, and got 10. Raise --limit"),
        ({"concurrency": 0}, "estimate.concurrency"),
        ({"drafter": "lookup", "settings": SMALL}, "not a kind that trains"),
        ({"drafter": "auto", "settings": SMALL}, "for one kind"),
        ({"settings": SMALL | {"backend.kind": "vllm"}}, "Pass --upstream"),
    ],
)
def test_bad_input_is_named(config, arguments, message):
    with pytest.raises(UserError, match=message):
        draftloop.estimate(
            config.target, config.distill.prompts, max_tokens=8, home=config.home, **arguments
        )


def test_copies_of_a_prompt_count_once(config, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Why?"}\n' * 50)
    with pytest.raises(UserError, match="needs 12 different prompts, and got 1"):
        estimate(config)
