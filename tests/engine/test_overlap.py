"""The step as a GPU runs it gives what the host's level-by-level walk gives."""

from dataclasses import replace
from itertools import count

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from draftloop.check.distribution import Experiment
from draftloop.check.drafters import Knowing, Useless
from draftloop.drafters.training_free.lookup import Lookup
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.graphs import Eager
from draftloop.errors import UserError
from draftloop.kernels import sampling as reference
from tests import tiny
from tests.engine.clock import Simulation
from tests.engine.graphed import for_slots, graphed, is_empty
from tests.engine.test_engine import engines, outcome, prompts, samplings


class Anything:
    """A grammar that allows everything. Its requests take the host's walk."""

    error = None

    def copy(self):
        return self

    def mask(self, logits):
        pass

    def advance(self, token):
        pass

    def allowed(self, tree):
        return range(len(tree))

    def force(self, tree):
        return tree


@pytest.fixture(scope="module")
def trained(family):
    """More than there are weight slots, and three versions of one shape."""
    drafters = {name: family.load(name) for name in ("eagle3", "dflash", "hydra", "medusa")}
    for name, stride in ("eagle3 v2", 2), ("eagle3 v3", 3):
        tokens = torch.from_numpy(drafters["eagle3"].vocabulary[::stride].copy())
        drafters[name] = drafters["eagle3"].with_vocabulary(tokens)
    return {name: for_slots(drafter) for name, drafter in drafters.items()}


def walked(target, prompt, sampling):
    engine = Engine(target, EngineConfig(max_requests=1, prefix_gib=0, budget=3))
    return list(engine.run(engine.choices(prompt, sampling, Lookup(target), grammar=Anything())))


KINDS = ["eagle3", "eagle3 v2", "eagle3 v3", "dflash", "hydra", "medusa"]
jobs = st.tuples(
    prompts,
    samplings,
    st.sampled_from([*KINDS, *KINDS[:3], "none", "knowing", "useless", "grammar"]),
    st.integers(0, 12),  # the step before which it arrives
    st.sampled_from([None, None, None, 1, 2, 4, 9]),  # the steps after which its client hangs up
)


@settings(max_examples=60)
@given(
    jobs=st.lists(jobs, min_size=1, max_size=7),
    config=engines,
    pages=st.sampled_from([6, 9, 100]),
)
def test_any_mix_with_a_step_in_flight_gives_what_the_walk_gives_each_request_alone(
    target, trained, jobs, config, pages
):
    config = replace(config, kv_gib=tiny.gib(target, pages))
    engine, expected, requests, events = Engine(target, config, recorder=Eager), [], [], []
    for prompt, sampling, kind, arrival, patience in jobs:
        expected += (alone := walked(target, prompt, sampling))
        hosts = {"knowing": Knowing(target, [r.text for r in alone]), "useless": Useless(target)}
        drafter = (trained | hosts | {"none": None, "grammar": trained["eagle3"]})[kind]
        grammar = Anything() if kind == "grammar" else None
        for request in engine.choices(prompt, sampling, drafter, grammar=grammar):
            requests.append(request)
            events.append((arrival, engine.add, request))
            events += [(arrival + patience, engine.cancel, request)] if patience else []
    for step in count():
        for when, event, request in events:
            if when == step:
                event(request)
        if engine.busy:
            engine.step()
        elif step > 12:
            break
    for request, alone in zip(requests, expected, strict=True):
        if request.finish_reason == "cancelled":
            assert request.text == alone.text[: len(request.text)]
        else:
            assert outcome(request) == outcome(alone)
    assert is_empty(engine) and not any(request.drafter_failed for request in requests)


@pytest.fixture(scope="module")
def texts(samples):
    """Prompts that no drafter was trained on."""
    return [sample.text[: sample.prompt_length] for sample in samples[:6]]


def test_the_next_step_is_launched_before_the_last_is_read(target, trained, texts):
    engine = graphed(target, budget=7)
    engine.add(request := engine.request(texts[0], tiny.greedy(60), trained["eagle3"]))
    lengths, launch = [], engine.launcher.launch
    engine.launcher.launch = lambda work: lengths.append(len(request.answer)) or launch(work)
    list(engine.run([]))
    # The first two launches know no token, and the third only the prefill's.
    assert lengths[:4] == [0, 0, 1, 2 + request.accepted[0]]
    assert sum(request.accepted) > 10


def test_a_grammar_holds_no_other_request_back(target, trained, texts):
    engine, drafter, sampling = graphed(target, budget=0), trained["eagle3"], tiny.greedy(30)
    engine.add(slow := engine.request(texts[0], sampling, drafter, grammar=Anything()))
    for request in (free := [engine.request(text, sampling, drafter) for text in texts[1:3]]):
        engine.add(request)
    for _ in range(21):
        engine.step()
    assert [len(request.answer) for request in (slow, *free)] == [10, 20, 20]


def p_value(target, drafter, sample, count):
    likely = list(dict.fromkeys(sample.text[sample.prompt_length :]))[:3]
    experiment = Experiment(target, sample.text[: sample.prompt_length], likely, 4, 2.0)
    engine = graphed(target, budget=7, max_requests=32)
    requests = experiment.sample(engine, drafter, count)
    assert engine.launcher.on_device.weights.slots[0].graphs
    assert sum(sum(request.accepted) for request in requests) > count / 10
    return experiment.p_value(requests)


def test_sampled_answers_have_the_targets_distribution(target, trained, samples):
    assert p_value(target, trained["eagle3"], samples[0], 1500) > 1e-3


def test_the_same_test_rejects_nodes_that_share_noise(target, trained, samples, monkeypatch):
    noise = reference.noise
    monkeypatch.setattr(reference, "noise", lambda keys, positions: noise(keys, 0 * positions))
    assert p_value(target, trained["eagle3"], samples[0], 500) < 1e-3


@pytest.mark.parametrize(("cheap_rows", "drafts"), [(256, True), (1, False)])
def test_the_budget_drafts_where_rows_are_cheap_and_rests_where_they_are_not(
    target, trained, texts, cheap_rows, drafts
):
    def speed(drafter):
        simulation = Simulation(target, EngineConfig(max_requests=8), cheap_rows, 0.002, Eager)
        return simulation.speed(texts[:4], tiny.greedy(200), drafter)[0]

    gain = speed(trained["eagle3"]) / speed(None)
    assert gain > 1.3 if drafts else 0.95 < gain < 1.05


def running_out(engine, fails):
    """Make the passes for which `fails(number, rows)` run out of memory, after writing their KV."""
    run, numbers = engine.launcher.runner.run, count()

    def short(tokens, *rest):
        output = run(tokens, *rest)
        if fails(next(numbers), len(tokens)):
            raise torch.OutOfMemoryError
        return output

    engine.launcher.runner.run = short


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("when", [0, 1, 5])
def test_running_out_of_memory_pre_empts_and_changes_no_text(target, trained, texts, overlap, when):
    engine = Engine(target, EngineConfig(budget=7), recorder=Eager if overlap else None)
    running_out(engine, lambda number, _: number in (when, when + 3))
    sampling = tiny.greedy(30, temperature=0.7, seed=1, frequency_penalty=0.5, logprobs=2)
    requests = [engine.request(text, sampling, trained["eagle3"]) for text in texts]
    list(engine.run(requests))
    assert list(map(outcome, requests)) == list(map(outcome, tiny.run(target, texts, sampling)))
    assert engine.scheduler.max_requests == 32 // 4 and sum(r.stay for r in requests) > len(texts)


def test_with_no_memory_at_all_a_request_fails_and_the_engine_lives(target, texts):
    engine, full = graphed(target), [True]
    running_out(engine, lambda *_: full)
    with pytest.raises(UserError, match="ran out of memory"):
        tiny.finish(engine, texts[0], tiny.greedy(5))
    full.clear()
    [plain] = tiny.run(target, texts[:1], tiny.greedy(5))
    assert tiny.finish(engine, texts[0], tiny.greedy(5)).text == plain.text
    assert is_empty(engine)


def test_a_request_that_fails_with_a_step_in_flight_is_reported_once(target):
    engine = graphed(target, prefill_rows=1)
    engine.add(request := engine.request([1], tiny.greedy(30), None))
    running_out(engine, lambda number, _: number == 3)
    steps = [engine.step() for _ in range(4)]
    assert steps[-1] == [request] and request.out_of_memory and is_empty(engine)
