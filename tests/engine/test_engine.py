import logging

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from draftloop.config import EngineConfig
from draftloop.drafters.lookup import Lookup
from draftloop.drafters.tree import Tree
from draftloop.engine.engine import Engine
from draftloop.engine.request import Sampling
from draftloop.errors import RequestError
from draftloop.models.pages import page_bytes
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.registry.checkpoint import load_drafter
from tests import tiny

samplings = st.builds(
    Sampling,
    max_tokens=st.integers(1, 30),
    temperature=st.sampled_from([0, 0.7, 1.5]),
    top_k=st.sampled_from([0, 3]),
    top_p=st.sampled_from([1.0, 0.8]),
    seed=st.integers(-5, 5),
    ignore_eos=st.booleans(),
)
prompts = st.lists(st.integers(0, 255), min_size=1, max_size=40)
kinds = st.sampled_from(["none", "perfect", "useless", "lookup", "eagle3"])


@pytest.fixture(autouse=True)
def no_hidden_drafter_failure(request, caplog):
    """The engine falls back to plain decoding, so a crash in a drafter would not show in a text."""
    yield
    if "broken_drafter" not in request.node.name:
        assert [record.getMessage() for record in caplog.get_records("call")] == []


def gib(target, pages):
    return (pages + 0.5) * page_bytes(target.shape, target.kernels.dtype) / 2**30


@pytest.fixture(scope="module")
def eagle3(checkpoint, target):
    drafter = load_drafter(checkpoint, target)
    drafter.pack(target.kernels)
    return drafter


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    jobs=st.lists(st.tuples(prompts, samplings, kinds), min_size=1, max_size=6),
    budget=st.sampled_from([None, 1, 4, 9]),
    prefill_rows=st.sampled_from([1, 7, 256]),
    pages=st.sampled_from([5, 8, 100]),
)
def test_any_mix_gives_each_request_its_plain_text(
    target, eagle3, jobs, budget, prefill_rows, pages
):
    expected = [tiny.run(target, [prompt], sampling)[0] for prompt, sampling, _ in jobs]
    config = EngineConfig(budget=budget, prefill_rows=prefill_rows, kv_gib=gib(target, pages))
    engine, requests = Engine(target, config), []
    for (prompt, sampling, kind), plain in zip(jobs, expected, strict=True):
        drafters = {"perfect": tiny.Perfect(target, [plain.text]), "useless": tiny.Useless(target)}
        drafters |= {"none": None, "lookup": Lookup(target), "eagle3": eagle3}
        requests.append(engine.request(prompt, sampling, drafters[kind]))
    list(engine.run(requests))
    assert [(r.text, r.finish_reason) for r in requests] == [
        (r.text, r.finish_reason) for r in expected
    ]
    assert engine.scheduler.pool.free == engine.scheduler.pool.size


@pytest.mark.parametrize("tuned", [True, False])
def test_a_perfect_drafter_saves_passes_and_a_useless_one_costs_none(target_folder, tuned):
    target = Target(Source(str(target_folder)), EngineConfig(device="cpu", tuned=tuned))
    prompt, sampling = [tiny.encode(target, "the owl")], tiny.greedy(41)
    [plain] = tiny.run(target, prompt, sampling)
    [fast] = tiny.run(target, prompt, sampling, tiny.Perfect(target, [plain.text]), budget=6)
    [slow] = tiny.run(target, prompt, sampling, tiny.Useless(target), budget=6)
    assert plain.text == fast.text == slow.text
    assert (plain.steps, plain.drafted) == (40, 0)
    assert fast.accepted == [3] * 10
    assert slow.drafted == 6 * slow.steps


def test_running_out_of_pages_evicts_a_request_and_changes_no_text(target, eagle3):
    prompts = [tiny.encode(target, text) for text in tiny.sentences(4)]
    engine = Engine(target, EngineConfig(budget=4, kv_gib=gib(target, 10)))
    requests = [engine.request(prompt, tiny.greedy(80), eagle3) for prompt in prompts]
    for request in requests:
        engine.add(request)
    evicted = set()
    while engine.busy:
        engine.step()
        evicted |= {request for request in engine.scheduler.waiting if request.answer}
    assert evicted
    assert all(request.drafted for request in requests)
    assert [r.text for r in requests] == [
        r.text for r in tiny.run(target, prompts, tiny.greedy(80))
    ]


@pytest.mark.parametrize("offset", range(1, 7))
def test_an_end_token_inside_an_accepted_run_ends_the_answer(target, monkeypatch, offset):
    prompt = [tiny.encode(target, "a dog")]
    [endless] = tiny.run(target, prompt, tiny.greedy(20))
    end = endless.answer[offset]
    monkeypatch.setattr(target.source, "end_tokens", frozenset([end]))
    drafter = tiny.Perfect(target, [endless.text])
    [request] = tiny.run(target, prompt, Sampling(max_tokens=20), drafter, budget=8)
    assert request.answer == endless.answer[: endless.answer.index(end) + 1]
    assert request.finish_reason == "stop"


@pytest.mark.parametrize("room", [1, 2, 5])
def test_an_answer_may_fill_the_context_while_drafting(target, eagle3, room):
    prompt = [[7] * (tiny.CONTEXT - room)]
    [plain] = tiny.run(target, prompt, Sampling(ignore_eos=True))
    for drafter in (eagle3, tiny.Useless(target)):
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
        ("new_state", lambda: 1 / 0),
        ("observe", lambda *_: 1 / 0),
        ("propose", lambda *_: 1 / 0),
        ("propose", lambda *_: []),
        ("propose", lambda *_: [Tree([9999], [-1], [1.0])]),
        ("propose", lambda *_: [Tree([1.5], [-1], [1.0])]),
        ("propose", lambda *_: [Tree([1], [0], [1.0])]),
        ("propose", lambda *_: [Tree([1] * 99, [-1] * 99, [1.0] * 99)]),
    ],
)
def test_a_broken_drafter_costs_only_speed(target, caplog, method, fault):
    drafter, prompt = Lookup(target), [tiny.encode(target, "one two")]
    setattr(drafter, method, fault)
    with caplog.at_level(logging.WARNING):
        [request] = tiny.run(target, prompt, tiny.greedy(10), drafter, budget=4)
    assert request.text == tiny.run(target, prompt, tiny.greedy(10))[0].text
    assert caplog.text.count("drafter failed") == 1


def test_cancelling_frees_the_pages_of_running_and_waiting_requests(target):
    engine = Engine(target, EngineConfig(max_requests=1))
    requests = [engine.request([1, 2, 3], tiny.greedy(50), None) for _ in range(2)]
    for request in requests:
        engine.add(request)
    engine.step()
    for request in requests:
        engine.cancel(request)
    assert not engine.busy
    assert engine.scheduler.pool.free == engine.scheduler.pool.size


def test_drafting_gives_way_to_a_full_batch(target):
    crowd = [[1, 2, 3]] * target.kernels.cheap_rows
    assert not any(r.drafted for r in tiny.run(target, crowd, tiny.greedy(8), tiny.Useless(target)))
    assert tiny.run(target, crowd[:1], tiny.greedy(8), tiny.Useless(target))[0].drafted
