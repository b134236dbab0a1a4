import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftloop.check.drafters import Useless
from draftloop.engine.budget.calibration import Calibration
from draftloop.engine.budget.choice import Outlook, allot, row_prices
from draftloop.engine.budget.costs import Costs
from draftloop.engine.config import EngineConfig
from draftloop.registry.checkpoint import load_drafter
from tests import tiny
from tests.engine.clock import Simulation

SIZES = np.array([1, 4, 16, 64])


def true_cost(rows):
    return 0.02 * np.maximum(1, rows / 16)


def timed_costs(noise, guess):
    costs = Costs(guess)
    for rows in noise.integers(1, 9, 600) ** 2:
        costs.record(rows, true_cost(rows) * noise.lognormal(0, 0.1))
        costs.sample(noise)
    return costs


@pytest.mark.parametrize("guess", [2, 64])
def test_costs_are_learned_whatever_the_first_guess(guess):
    noise = np.random.default_rng(0)
    assert timed_costs(noise, guess).sample(noise)(SIZES) == pytest.approx(
        true_cost(SIZES), rel=0.2
    )


def test_a_slow_spell_or_a_stall_is_not_blamed_on_the_size_in_use():
    noise = np.random.default_rng(0)
    costs = timed_costs(noise, 12)
    costs.record(4, 10.0)
    for _ in range(100):
        costs.record(4, 1.5 * true_cost(4))
        costs.sample(noise)
    assert costs.sample(noise)(SIZES) == pytest.approx(1.5 * true_cost(SIZES), rel=0.2)


def test_a_first_pass_that_compiled_is_soon_forgotten():
    costs = Costs(12)
    for seconds in (5.0, 0.02, 0.02):
        costs.record(1, seconds)
    assert costs.sample(np.random.default_rng(0))(1) == pytest.approx(0.02, rel=0.2)


@pytest.mark.parametrize("worth", [lambda c: c, lambda c: c**3, lambda c: c**0.5, lambda c: 0 * c])
def test_confidence_is_corrected_to_what_it_is_worth(worth):
    noise, calibration = np.random.default_rng(0), Calibration()
    for _ in range(40):
        for claim in noise.uniform(0.05, 0.95, 80):
            calibration.record(claim, noise.random() < worth(claim))
        calibration.refit(steps=10)
    claims = np.array([0.2, 0.5, 0.8])
    chances = list(map(calibration, claims))
    assert chances == pytest.approx(worth(claims), abs=0.07)
    assert chances[0] < chances[1] < chances[2]


def test_the_best_nodes_get_the_cheap_rows_whoever_they_belong_to():
    sure, vague = np.linspace(0.9, 0.7, 10), np.linspace(0.4, 0.05, 10)
    assert allot([vague, sure], [1, 1], 2, row_prices(true_cost, Outlook([0], 0, 400, 16))) == [
        4,
        10,
    ]


chains = st.lists(st.floats(0.01, 1), min_size=1, max_size=8).map(np.cumprod)


@given(own=chains, other=chains, data=st.data(), prices=st.lists(st.floats(0, 1), min_size=1))
def test_whether_a_node_is_verified_never_depends_on_what_follows_it(own, other, data, prices):
    node = data.draw(st.integers(0, len(own) - 1))
    changed = np.r_[own[: node + 1], own[node] * data.draw(chains)]
    counts = [allot([tree, other], [1, 1.5], 2, prices)[0] for tree in (own, changed)]
    assert (counts[0] > node) == (counts[1] > node)


def fresh(kind, target, checkpoint):
    drafter = Useless(target) if kind == "useless" else load_drafter(checkpoint, target)
    drafter.pack(target.kernels)
    return drafter


def crowd(target, streams):
    return [tiny.encode(target, text) for text in tiny.sentences(streams)]


@pytest.mark.parametrize("kind", ["good", "useless"])
@pytest.mark.parametrize("streams", [1, 4, 16])
def test_the_measured_budget_is_near_the_best_fixed_one_and_plain_decoding(
    target, checkpoint, kind, streams
):
    speeds = {}
    for budget in (None, 0, 1, 3, 7) if streams < 16 else (None, 0, 1):
        simulation = Simulation(target, EngineConfig(budget=budget, max_requests=64))
        drafter = simulation.timed(fresh(kind, target, checkpoint))
        sampling = tiny.greedy(200 if streams < 16 else 80)
        speeds[budget], requests = simulation.speed(crowd(target, streams), sampling, drafter)
        assert budget == 0 or any(request.drafted for request in requests)
        if budget is None:  # its first job also pays for learning what everything costs
            first = speeds[None]
            speeds[None] = simulation.speed(crowd(target, streams), sampling, drafter)[0]
    assert first >= 0.9 * max(speeds.values())
    assert speeds[None] >= 0.95 * max(speeds.values())
    if (kind, streams) == ("good", 1):
        assert speeds[None] > 1.5 * speeds[0]


def nodes_per_step(requests):
    return sum(request.drafted for request in requests) / sum(r.steps for r in requests)


def test_a_resting_drafter_is_put_back_to_work_when_it_becomes_good(target, checkpoint):
    simulation = Simulation(target, EngineConfig())
    drafter = fresh("good", target, checkpoint)
    proposers = [Useless(target).propose, drafter.propose]
    drafter.propose = lambda *arguments: proposers[0](*arguments)
    job = crowd(target, 4), tiny.greedy(200), simulation.timed(drafter)
    assert nodes_per_step(simulation.speed(*job)[1]) < 0.3
    del proposers[0]
    simulation.speed(*job)
    assert nodes_per_step(simulation.speed(*job)[1]) > 0.8


@pytest.mark.parametrize("streams", [1, 4, 16])
def test_a_requests_charged_time_gives_the_speed_up_that_the_engine_got(
    target, checkpoint, streams
):
    simulation = Simulation(target, EngineConfig())
    job = crowd(target, streams), tiny.greedy(200)
    speed, requests = simulation.speed(*job, simulation.timed(fresh("good", target, checkpoint)))
    charged = 199 * streams / sum(request.steps + request.drafting_passes for request in requests)
    assert charged == pytest.approx(speed / simulation.speed(*job, None)[0], rel=0.2)
