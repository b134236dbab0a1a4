import logging
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftloop.check.drafters import Knowing, Useless
from draftloop.drafters.training_free.lookup import Lookup
from draftloop.drafters.tree import Proposal, Tree
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.errors import RequestError
from tests import tiny

tokens = st.integers(0, 255)
samplings = st.builds(
    Sampling,
    max_tokens=st.integers(5, 30),
    min_tokens=st.sampled_from([0, 5]),
    temperature=st.sampled_from([0, 0.7, 1.5]),
    top_k=st.sampled_from([0, 3, 40]),
    top_p=st.sampled_from([1.0, 0.8]),
    min_p=st.sampled_from([0.0, 0.1]),
    seed=st.integers(-5, 5),
    frequency_penalty=st.sampled_from([0, -2, 0.5]),
    presence_penalty=st.sampled_from([0, 1]),
    repetition_penalty=st.sampled_from([1, 1.3]),
    logit_bias=st.dictionaries(st.integers(250, 258), st.sampled_from([-100, 6]), max_size=2),
    ignore_eos=st.booleans(),
    stop=st.sampled_from([(), ("e", "7"), tuple("abcdefgh")]),
    stop_token_ids=st.sampled_from([(), tuple(range(20))]),
    n=st.sampled_from([1, 1, 2]),
    logprobs=st.sampled_from([None, 0, 3]),
    prompt_logprobs=st.sampled_from([None, None, 2]),
)
# Openings repeat, so that prompts share pages.
prompts = st.builds(
    lambda shared, own: [*range(shared), *own],
    st.sampled_from([0, 16, 33]),
    st.lists(tokens, min_size=1, max_size=16),
)
kinds = st.sampled_from(["none", "knowing", "useless", "lookup", "eagle3"])
engines = st.builds(
    EngineConfig,
    budget=st.sampled_from([None, 1, 4, 9]),
    branches=st.sampled_from([None, 1]),
    rule=st.sampled_from(["match", "rejection"]),
    max_requests=st.sampled_from([2, 32]),
    prefill_rows=st.sampled_from([1, 7, 256]),
    prefix_gib=st.sampled_from([None, 0]),
)


def outcome(request):
    scores = request.logprobs, request.prompt_logprobs
    return request.text, request.answer_text(), request.finish_reason, scores


@settings(max_examples=100)
@given(
    jobs=st.lists(st.tuples(prompts, samplings, kinds), min_size=1, max_size=6),
    config=engines,
    pages=st.sampled_from([5, 8, 100]),
)
def test_any_mix_gives_each_request_what_plain_decoding_gives_it_alone(
    target, eagle3, jobs, config, pages
):
    plain = Engine(target, EngineConfig(max_requests=1, prefix_gib=0))
    engine = Engine(target, replace(config, kv_gib=tiny.gib(target, pages)))
    expected, requests = [], []
    for prompt, sampling, kind in jobs:
        alone = list(plain.run(plain.choices(prompt, sampling, None)))
        drafters = {"knowing": Knowing(target, [r.text for r in alone]), "useless": Useless(target)}
        drafters |= {"none": None, "lookup": Lookup(target), "eagle3": eagle3}
        expected += alone
        requests += engine.choices(prompt, sampling, drafters[kind])
    list(engine.run(requests, concurrency=len(requests)))
    assert list(map(outcome, requests)) == list(map(outcome, expected))
    assert not any(request.drafter_failed for request in requests)
    assert engine.scheduler.pool.free == engine.scheduler.pool.size


@pytest.mark.parametrize("tuned", [True, False])
def test_a_perfect_drafter_saves_passes_and_a_useless_one_costs_none(target_folder, tuned):
    target = tiny.load(target_folder, tuned=tuned)
    prompt, sampling = [tiny.encode(target, "the owl")], tiny.greedy(41)
    [plain] = tiny.run(target, prompt, sampling)
    [fast] = tiny.run(target, prompt, sampling, Knowing(target, [plain.text]), budget=6)
    [slow] = tiny.run(target, prompt, sampling, Useless(target), budget=6)
    assert plain.text == fast.text == slow.text
    assert (plain.steps, plain.drafted) == (40, 0)
    assert fast.accepted == [3] * 10
    assert slow.drafted == 6 * slow.steps


@pytest.mark.parametrize("room", [1, 2, 5])
def test_an_answer_may_fill_the_context_while_drafting(target, eagle3, room):
    prompt = [[7] * (tiny.CONTEXT - room)]
    [plain] = tiny.run(target, prompt, Sampling(ignore_eos=True))
    for drafter in (eagle3, Useless(target)):
        [request] = tiny.run(target, prompt, Sampling(ignore_eos=True), drafter, budget=9)
        assert (request.text, request.finish_reason) == (plain.text, "length")
    assert len(plain.text) == tiny.CONTEXT


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "cause"),
    [([], 1, "empty"), ([259], 1, "below 259"), ([1] * 256, None, "256"), ([1] * 250, 7, "256")],
)
def test_a_request_past_a_limit_is_refused_by_name(target, prompt, max_tokens, cause):
    with pytest.raises(RequestError, match=cause):
        Engine(target, EngineConfig()).request(prompt, Sampling(max_tokens=max_tokens), None)


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        ("new_state", lambda _: 1 / 0),
        ("observe", lambda *_: 1 / 0),
        ("propose", lambda *_: 1 / 0),
        ("propose", lambda *_: []),
        ("propose", lambda *_: [Tree([9999], [-1], [1.0])]),
        ("propose", lambda *_: [Tree([1.5], [-1], [1.0])]),
        ("propose", lambda *_: [Tree([1], [0], [1.0])]),
        ("propose", lambda *_: [Tree([1] * 99, [-1] * 99, [1.0] * 99)]),
        ("propose", lambda *_: [Tree([1], [-1], [float("nan")])]),
        ("propose", lambda *_: [Tree([1, 2], [-1, 0], [0.1, 0.9])]),
        ("propose", lambda *_: [None]),
    ],
)
def test_a_broken_drafter_costs_only_speed(target, caplog, method, fault):
    drafter, prompt = Lookup(target), [tiny.encode(target, "one two")]
    setattr(drafter, method, fault)
    with caplog.at_level(logging.WARNING):
        [request] = tiny.run(target, prompt, tiny.greedy(10), drafter, budget=4)
    assert request.text == tiny.run(target, prompt, tiny.greedy(10))[0].text
    assert caplog.text.count("drafter failed") == 1


def test_a_broken_drafter_leaves_other_drafters_requests_their_drafts(target, eagle3):
    broken, prompt = Lookup(target), tiny.encode(target, "one two")
    broken.observe = lambda *_: 1 / 0
    engine = Engine(target, EngineConfig())
    requests = [engine.request(prompt, tiny.greedy(30), drafter) for drafter in (broken, eagle3)]
    list(engine.run(requests))
    assert requests[0].text == requests[1].text
    assert [(r.drafter_failed, r.drafted > 0) for r in requests] == [(True, False), (False, True)]


@pytest.mark.parametrize(
    ("tokens", "chances"),
    [([1, 2], [0.5, 0.6]), ([1, 2], [1.0, 0.0]), ([1, 999], [0.5, 0.5]), ([2, 3], [0.5, 0.5])],
)
def test_a_broken_drafters_proposal_is_not_judged(target, tokens, chances):
    drafter, proposal = Lookup(target), Proposal(np.array(tokens), np.array(chances))
    drafter.propose = lambda *_: [Tree([1], [-1], [0.5], {-1: proposal})]
    sampling = tiny.greedy(5, temperature=1)
    [request] = tiny.run(target, [[1, 2]], sampling, drafter, budget=2, rule="rejection")
    assert (request.drafter_failed, request.drafted, len(request.answer)) == (True, 0, 5)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"temperature": -1}, "0"),
        ({"temperature": float("nan")}, "finite"),
        ({"top_p": 1.5}, "1"),
        ({"min_p": 2}, "1"),
        ({"frequency_penalty": 3}, "2"),
        ({"presence_penalty": -3}, "-2"),
        ({"repetition_penalty": 0}, "0.01"),
        ({"logit_bias": {259: 1}}, "258"),
        ({"logit_bias": {1: 101}}, "100"),
        ({"stop_token_ids": [-1]}, "258"),
        ({"stop": [""]}, "1000"),
        ({"stop": ["a"] * 65}, "64"),
        ({"min_tokens": 9, "max_tokens": 8}, "8"),
        ({"min_tokens": 1, "stop_token_ids": [*range(259)]}, "every token"),
        ({"n": 129}, "128"),
        ({"logprobs": 21}, "20"),
        ({"temprature": 1}, "no such"),
    ],
)
def test_an_option_out_of_range_is_refused_with_its_name_and_limit(target, options, limit):
    name = next(iter(options))
    with pytest.raises(RequestError, match=f"^{name}: .*{limit}") as refusal:
        Engine(target, EngineConfig()).request([1], Sampling.checked(options), None)
    assert refusal.value.field == name
