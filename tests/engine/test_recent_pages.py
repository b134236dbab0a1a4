"""Windows' pages and recurrent states: what they take, what is reused, and that no bit changes."""

import logging
from dataclasses import replace
from functools import cache
from itertools import count

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from draftloop.check.drafters import Knowing, Useless
from draftloop.drafters.base import Origin
from draftloop.drafters.trained.medusa import Medusa
from draftloop.drafters.tree import Tree
from draftloop.engine import capacity
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.graphs import Eager
from draftloop.engine.options import Sampling
from draftloop.engine.prefix_cache import PrefixCache
from draftloop.engine.recent_pages import WindowPages
from draftloop.engine.request import Request
from draftloop.engine.scheduler import Scheduler
from draftloop.kernels.rows import Segment
from draftloop.models.cache.pages import new_cache, pages_for
from tests import tiny
from tests.engine.graphed import Tape, TapedKernels, for_slots, graphed
from tests.engine.test_engine import outcome
from tests.engine.test_overlap import Anything
from tests.engine.test_scheduler import rows_read
from tests.models.families import NATIVE

MODELS = {
    "gemma": NATIVE["gemma3_text"] | {"sliding_window": 20},
    "mistral": NATIVE["mistral"] | {"sliding_window": 17},
    "qwen3_5": NATIVE["qwen3_5"] | {"tie_word_embeddings": False},  # or it only repeats a token
    "mamba2": NATIVE["mamba2"],
}
LONG = list(range(100))


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def load(name, **settings):
        folder, sizes = tmp_path_factory.mktemp(name), {"max_position_embeddings": 1024}
        tiny.write_target(folder, num_hidden_layers=2, **MODELS[name] | sizes)
        return tiny.load(folder, **settings)

    return load


def in_use(pool):
    return pool.size - pool.free


def afresh(target, prompt, sampling):
    return tiny.run(target, [prompt], sampling, max_requests=1, prefix_gib=0)[0]


@pytest.mark.parametrize("name", ["gemma", "mistral"])
def test_a_windows_pages_stop_growing_and_give_the_bits_of_keeping_them_all(load, name):
    target, sampling = load(name), tiny.greedy(100, logprobs=0, temperature=1.5, seed=1)
    text = afresh(target, LONG * 3, sampling).text
    engine = Engine(target, EngineConfig(prefill_rows=16, budget=8))
    engine.add(request := engine.request(LONG * 3, sampling, Knowing(target, [text])))
    held = []
    while engine.busy:
        held.append((in_use(engine.scheduler.recent.pool), in_use(engine.scheduler.pool)))
        engine.step()
    windowed, ordinary = map(max, zip(*held, strict=True))
    assert windowed <= 3 and ordinary == 25
    assert max(request.accepted) == 4
    runner = target.runner(new_cache(target.shape, 2, 25, target.kernels))
    logits = runner.forward(text[:-1], [Segment(range(25), range(399))], [*range(299, 399)]).logits
    scores = target.kernels.score(logits, logits.new_tensor(text[300:]).long())
    assert [entry.logprob for entry in request.logprobs] == scores[0].tolist()


@pytest.mark.parametrize("name", ["gemma", "mistral"])
def test_the_memory_that_windows_save_holds_a_longer_text(load, name):
    target = load(name)
    config = EngineConfig(kv_gib=tiny.gib(target, 40), max_requests=1, prefill_rows=16)
    engine = Engine(target, config)
    assert engine.context == capacity.context_length(target, config) > 40 * 16
    caches = engine.launcher.cache, engine.launcher.windowed
    assert sum(kv.nbytes for kv in caches) <= config.kv_gib * 2**30
    prompt, sampling = (LONG * 11)[: engine.context - 4], tiny.greedy(4, logprobs=2)
    assert outcome(tiny.finish(engine, prompt, sampling)) == outcome(
        afresh(target, prompt, sampling)
    )


def test_graphs_follow_the_windows_pages(load):
    target, sampling = load("gemma", tuned=False), tiny.greedy(50, repetition_penalty=2)
    target.kernels = TapedKernels()
    plain = afresh(target, LONG[:40], sampling)
    engine = graphed(target, Tape, budget=6, max_requests=1, prefill_rows=16, prefix_gib=0)
    drafted = tiny.finish(engine, LONG[:40], sampling, Knowing(target, [plain.text]))
    assert (drafted.text, max(drafted.accepted)) == (plain.text, 3)


jobs = st.tuples(
    st.sampled_from([0, 16, 33, 70]),  # tokens of an opening that prompts share
    st.lists(st.integers(0, 1), min_size=1, max_size=3),
    st.sampled_from([3, 25]),  # tokens of the answer
    st.sampled_from(["none", "knowing", "useless", "knowing on the host"]),
    st.integers(0, 30),  # the step before which it arrives
    st.sampled_from([None, None, None, 2, 9]),  # the steps after which its client hangs up
)
configs = st.builds(
    EngineConfig,
    budget=st.sampled_from([4, 40]),
    max_requests=st.sampled_from([2, 4]),
    prefill_rows=st.sampled_from([7, 40]),
    prefix_gib=st.sampled_from([None, None, 0, 1e-5]),
)


class Undecided(Knowing):
    """Its wrong siblings stay ahead when a grammar's tree is ranked, so KV has to move."""

    def propose_one(self, state, budget):
        tree = super().propose_one(state, budget)
        return Tree(tree.tokens, tree.parents, [1.0] * len(tree))


@cache
def expected(target, prompt, tokens):
    return afresh(target, prompt, tiny.greedy(tokens, logprobs=2, temperature=1.5, seed=1))


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=15)
@example(
    [(33, [0], 25, "knowing on the host", at, None) for at in (0, 20)],
    EngineConfig(budget=4),
    12,
    True,
)
@given(st.lists(jobs, min_size=3, max_size=6), configs, st.sampled_from([8, 12, 60]), st.booleans())
def test_any_mix_gives_each_request_the_bits_that_it_gets_alone(
    load, name, jobs, config, pages, overlap
):
    target, events, pairs = load(name), [], []
    engine = Engine(target, replace(config, kv_gib=tiny.gib(target, pages)))
    engine.overlap = overlap
    for shared, own, tokens, kind, arrival, patience in jobs:
        alone = expected(target, prompt := (*LONG[:shared], *own), tokens)
        drafter = {"none": None, "useless": Useless(target)}.get(
            kind, Undecided(target, [alone.text])
        )
        grammar = Anything() if kind.endswith("host") else None
        request = engine.request(prompt, alone.sampling, drafter, grammar, call=len(pairs))
        pairs.append((request, alone))
        events.append((arrival, engine.add, request))
        events += [(arrival + patience, engine.cancel, request)] if patience else []
    for step in count():
        for when, event, request in events:
            if when == step:
                event(request)
        if engine.busy:
            engine.step()
        elif step > 30:
            break
    for request, alone in pairs:
        assert request.logprobs == alone.logprobs[: len(request.answer)]
        assert request.text == alone.text or request.finish_reason == "cancelled"
    assert in_use(engine.scheduler.pool) == in_use(engine.scheduler.recent.pool) == 0


@pytest.mark.parametrize("name", ["gemma", "qwen3_5"])
def test_drafting_on_the_device_a_step_ahead_changes_no_bit(load, name):
    target, sampling = load(name), tiny.greedy(40, logprobs=2, logit_bias={7: 100, 9: 100})
    drafter = Medusa(target, Medusa.Config())
    drafter = for_slots(drafter.with_vocabulary(torch.tensor([7, 9])))
    engine = Engine(target, EngineConfig(budget=8, max_requests=2), recorder=Eager)
    requests = [engine.request(prompt, sampling, drafter) for prompt in (LONG[:30], [5])]
    for request in engine.run(requests):
        prompt = request.text[: request.prompt_length]
        assert outcome(request) == outcome(afresh(target, prompt, sampling))
        assert max(request.accepted) > 1


@given(st.data())
def test_requests_that_compete_for_a_windows_pages_all_end_and_have_those_that_they_read(data):
    window, rows = data.draw(st.integers(1, 40)), data.draw(st.integers(1, 50))
    size = pages_for(window - 1 + rows) + data.draw(st.integers(1, 4))
    recent = WindowPages(PrefixCache(size, data.draw(st.sampled_from([0, 3, 9]))), window)
    scheduler, stored = Scheduler(PrefixCache(40, 40), 160, 4, rows, recent), {}
    sizes = st.tuples(st.integers(1, 100), st.integers(1, 50), st.integers(0, 1))
    calls = data.draw(st.lists(sizes, min_size=2, max_size=6))
    for step in range(5000):
        if calls and step % 3 == 0:
            length, tokens, token = calls.pop()
            text, limit = [token] * length, length + tokens
            scheduler.add(Request(text, Sampling(), None, limit, frozenset(), str, call=step))
        for request, positions in scheduler.plan().work.items():
            places = [(request.recent_pages[at // 16], at % 16) for at in range(positions.stop)]
            stored |= {places[at]: (at, request.text[0]) for at in positions}
            for at in range(max(0, positions.start + 1 - window), positions.stop):
                assert places[at][0] < size and stored[places[at]] == (at, request.text[0])
            if positions.stop == len(request.text):
                request.emit(request.text[0])
            scheduler.advance(request, positions.stop)
            if request.finish_reason:
                scheduler.remove(request)
        if not (calls or scheduler.running or scheduler.waiting):
            break
    assert (scheduler.running, scheduler.waiting, in_use(recent.pool)) == ([], [], 0)


def test_a_state_is_reused_at_a_prompts_end_an_answers_end_and_where_two_texts_parted(load):
    target, sampling = load("qwen3_5"), tiny.greedy(40, logprobs=2)
    engine = Engine(target, EngineConfig())
    turn = [*tiny.finish(engine, LONG, sampling).text, 5]
    prompts = LONG, turn, [*LONG[:40], *[1] * 30], [*LONG[:40], *[2] * 30]
    for prompt, reused in zip(prompts, (96, 128, 0, 32), strict=True):
        request = tiny.finish(engine, prompt, sampling)
        assert (request.reused, outcome(request)) == (
            reused,
            outcome(afresh(target, prompt, sampling)),
        )


def test_prompts_that_arrive_together_compute_their_shared_opening_twice_at_most(load, monkeypatch):
    engine = Engine(load("mamba2"), EngineConfig())
    rows = rows_read(engine, monkeypatch)
    prompts = [[*LONG[:64], *[token] * 40] for token in range(5)]
    list(engine.run([engine.request(prompt, tiny.greedy(1), None) for prompt in prompts]))
    assert sum(rows) == 2 * 64 + 5 * 40


@pytest.mark.parametrize("name", ["gemma", "qwen3_5"])
def test_a_long_text_does_not_push_a_short_prompts_end_out_of_the_cache(load, name):
    engine = Engine(load(name), EngineConfig(max_requests=1, prefill_rows=16))
    engine.scheduler.recent.pool.most_idle = 8
    for prompt in LONG, [7] * 800:
        tiny.finish(engine, prompt, tiny.greedy(1))
    assert tiny.finish(engine, LONG, tiny.greedy(1)).reused == 96


@pytest.mark.parametrize("name", MODELS)
def test_recent_pages_are_kept_apart_by_scope_and_are_forgotten(load, name):
    engine, ann = Engine(load(name), EngineConfig()), Origin(user="ann", cache_scope="a salt")
    reused = [tiny.finish(engine, LONG, tiny.greedy(1), origin=x).reused for x in (ann, ann)]
    keys = tiny.finish(engine, LONG, tiny.greedy(1), origin=ann).page_keys
    assert [*reused, tiny.finish(engine, LONG, tiny.greedy(1)).reused] == [0, 96, 0]
    assert any(key in engine.scheduler.recent.pool for key in keys)
    engine.forget(lambda origin: origin.user == "ann", [])
    assert not any(key in engine.scheduler.recent.pool for key in keys)
    assert tiny.finish(engine, LONG, tiny.greedy(1)).reused == 96


def test_a_pre_empted_request_goes_on_from_its_last_snapshot(load, monkeypatch):
    target, sampling = load("qwen3_5"), tiny.greedy(60, logprobs=2, temperature=1.5, seed=1)
    engine = Engine(target, EngineConfig())
    engine.add(request := engine.request(LONG, sampling, None))
    for _ in range(40):
        engine.step()
    engine.launcher.reset([request])
    engine.scheduler.squeeze()
    rows = rows_read(engine, monkeypatch)
    list(engine.run([]))
    assert (rows[0], outcome(request)) == (140 - 128, outcome(afresh(target, LONG, sampling)))


def test_recurrent_states_fit_in_the_free_memory_and_can_shrink_the_batch(
    load, monkeypatch, caplog
):
    target = load("qwen3_5")
    monkeypatch.setattr(capacity, "free_bytes", lambda device: 2**20)
    with caplog.at_level(logging.WARNING):
        engine = Engine(target, EngineConfig(memory_share=1))
    launcher = engine.launcher
    assert f"recurrent states of {engine.limits.max_requests} requests at once" in caplog.text
    assert 1 < engine.scheduler.max_requests == engine.limits.max_requests < 32
    assert launcher._states.tensor.nbytes <= 2**18
    assert launcher.cache.nbytes + launcher.taps._blocks[0].nbytes <= 2**18
