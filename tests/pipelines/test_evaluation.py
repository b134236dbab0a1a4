"""The measured cost of drafting, on a clock that the test drives."""

from itertools import count
from types import SimpleNamespace

import pytest

from draftloop.drafters.kinds import KINDS
from draftloop.engine.config import EngineConfig
from draftloop.pipelines import evaluation
from draftloop.pipelines.evaluation import FIXED_COST, Contender, Scorer
from draftloop.registry.checkpoint import load_drafter


@pytest.fixture(autouse=True)
def measured(monkeypatch):
    monkeypatch.delenv(FIXED_COST, raising=False)


def costs(target, samples, *drafters, **options):
    contenders = (Contender(drafter, samples[:2]) for drafter in drafters)
    scores = Scorer(target, EngineConfig(), **options).compare(*contenders)
    return [own.drafting_cost for own in scores]


def test_a_cost_leaves_out_prefill_pauses_and_stalls(target, samples, checkpoint, monkeypatch):
    clock, calls = SimpleNamespace(now=0.0), count()

    def spend(seconds):
        clock.now += seconds

    def taking(seconds, drafter):
        observe = drafter.observe

        def slow(states, verified):
            prefill = len(verified[0].taps) == len(verified[0].text) - 1
            spend(seconds + 50 * prefill + 30 * (next(calls) % 101 == 0))
            observe(states, verified)

        drafter.observe = slow
        return drafter

    monkeypatch.setattr(evaluation, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(evaluation, "pass_seconds", lambda _, sizes, __: dict.fromkeys(sizes, 4))
    drafters = taking(2, load_drafter(checkpoint, target)), taking(1, KINDS["lookup"](target))
    assert costs(target, samples, *drafters, pause=lambda: spend(100)) == [0.5, 0.25]


def test_on_the_real_clock_a_network_costs_more_than_a_lookup(target, samples, checkpoint):
    trained, free = costs(
        target, samples, load_drafter(checkpoint, target), KINDS["lookup"](target)
    )
    assert trained > free > 0


def test_two_versions_of_one_shape_are_never_told_apart_by_timing(target, samples, checkpoint):
    one, other = costs(target, samples, *(load_drafter(checkpoint, target) for _ in range(2)))
    assert one == other


def test_a_fixed_cost_holds_for_trained_drafters(target, samples, checkpoint, monkeypatch):
    monkeypatch.setenv(FIXED_COST, "0.3")
    drafters = load_drafter(checkpoint, target), KINDS["lookup"](target)
    assert costs(target, samples, *drafters) == [0.3, 0]
