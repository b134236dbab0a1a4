import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftloop.drafters.base import Origin
from draftloop.engine import capacity
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.prefix_cache import PrefixCache
from draftloop.engine.request import Request
from draftloop.engine.scheduler import Scheduler
from draftloop.errors import RequestError, UserError
from tests import tiny

LONG = list(range(100))


def rows_read(engine, monkeypatch):
    """A list that gets each pass's number of rows."""
    counts, forward = [], engine.launcher.runner.run
    monkeypatch.setattr(
        engine.launcher.runner, "run", lambda *a: counts.append(len(a[0])) or forward(*a)
    )
    return counts


def test_a_long_prompt_is_read_in_chunks_while_others_go_on_decoding(target, monkeypatch):
    engine = Engine(target, EngineConfig(prefill_rows=40))
    rows = rows_read(engine, monkeypatch)
    list(engine.run([engine.request(p, tiny.greedy(4), None) for p in ([200], LONG)]))
    assert rows == [40, 41, 22, 2, 1, 1]


def test_a_next_turn_reuses_the_prompt_and_the_answer(target):
    engine = Engine(target, EngineConfig())
    turn = [*tiny.finish(engine, LONG, tiny.greedy(30)).text, 5]
    second = tiny.finish(engine, turn, tiny.greedy(9))
    assert second.reused == 128
    assert second.text == tiny.run(target, [turn], tiny.greedy(9))[0].text


def test_choices_that_arrive_together_read_their_prompt_once(target, monkeypatch):
    engine = Engine(target, EngineConfig())
    rows = rows_read(engine, monkeypatch)
    list(engine.run(engine.choices(LONG, tiny.greedy(1, n=5), None)))
    assert rows == [100, 4 * 4]


@pytest.mark.parametrize(
    ("prompt", "route", "reused"),
    [
        (LONG, "default", 96),
        (LONG[:96], "default", 80),
        (LONG, "other", 0),
        (LONG[16:], "default", 0),
    ],
)
def test_only_a_whole_prefix_of_the_same_route_is_reused(target, prompt, route, reused):
    engine = Engine(target, EngineConfig())
    tiny.finish(engine, LONG, tiny.greedy(1))
    assert tiny.finish(engine, prompt, tiny.greedy(1), origin=Origin(route)).reused == reused


def test_the_prefix_cache_keeps_to_its_size_and_drops_the_oldest_tail_first(target):
    engine = Engine(target, EngineConfig(prefix_gib=tiny.gib(target, 8)))
    for prompt in (LONG, LONG[::-1]):
        tiny.finish(engine, prompt, tiny.greedy(1))
    assert tiny.finish(engine, LONG, tiny.greedy(1)).reused == 32


def test_running_out_of_pages_evicts_a_request_and_changes_no_text(target, eagle3):
    prompts = [tiny.encode(target, text) for text in tiny.sentences(4)]
    engine = Engine(target, EngineConfig(budget=4, kv_gib=tiny.gib(target, 10)))
    requests = [engine.request(prompt, tiny.greedy(80), eagle3) for prompt in prompts]
    for request in requests:
        engine.add(request)
    evicted = set()
    while engine.busy:
        engine.step()
        evicted |= {request for request in engine.scheduler.waiting if request.answer}
    assert evicted
    assert all(request.drafted for request in requests)
    plain = tiny.run(target, prompts, tiny.greedy(80))
    assert [request.text for request in requests] == [request.text for request in plain]


def test_cancelling_frees_its_pages_and_leaves_those_that_it_shared(target):
    engine = Engine(target, EngineConfig(max_requests=2))
    first, second, waiting = requests = engine.choices(LONG, tiny.greedy(20, n=3), None)
    for request in requests:
        engine.add(request)
    for _ in range(3):
        engine.step()
    assert first.pages[:6] == second.pages[:6]
    engine.cancel(first)
    engine.cancel(waiting)
    list(engine.run([engine.request([9] * 50, tiny.greedy(1), None)]))
    assert (first.finish_reason, waiting.finish_reason) == ("cancelled", "cancelled")
    assert second.text == tiny.run(target, [LONG], tiny.greedy(20))[0].text
    assert engine.scheduler.pool.free == engine.scheduler.pool.size


def test_the_pool_follows_the_free_memory_and_can_limit_the_context(target, monkeypatch):
    def engine_with(free, **settings):
        monkeypatch.setattr(capacity, "free_bytes", lambda device: free)
        return Engine(target, EngineConfig(**settings))

    half, whole = (engine_with(2**24, memory_share=s).scheduler.pool.size for s in (0.5, 1))
    assert 0 < 2 * half <= whole
    assert tiny.gib(target, whole) < 2**-6
    with pytest.raises(RequestError, match="context of 80 tokens"):
        engine_with(2**20).request(LONG, tiny.greedy(1), None)
    with pytest.raises(UserError, match="no room for KV"):
        engine_with(1000)


def steps_until_finished(engine, request):
    engine.add(request)
    steps = 0
    while not request.finish_reason:
        engine.step()
        steps += 1
    return steps


@pytest.mark.parametrize(
    ("settings", "prompt", "options"),
    [
        ({"max_requests": 4}, [1], {"n": 8}),
        ({"kv_gib": 12}, LONG[:40], {"n": 8}),
        ({"prefill_rows": 8}, LONG * 2, {}),
    ],
    ids=["places", "pages", "prefill rows"],
)
def test_one_call_does_not_keep_a_short_request_waiting(target, settings, prompt, options):
    settings = {k: tiny.gib(target, v) if k == "kv_gib" else v for k, v in settings.items()}
    sampling = tiny.greedy(30, temperature=1, seed=1, **options)
    engine = Engine(target, EngineConfig(**settings))
    large = engine.choices(prompt, sampling, None, call="large")
    for request in large:
        engine.add(request)
    for _ in range(12):
        engine.step()
    small = engine.request(
        [7] * (4 if "prefill_rows" in settings else 60), tiny.greedy(2), None, call="small"
    )
    assert steps_until_finished(engine, small) == 2
    list(engine.run([]))
    alone = Engine(target, EngineConfig())
    list(alone.run(expected := alone.choices(prompt, sampling, None)))
    assert [request.text for request in large] == [request.text for request in expected]


def test_a_call_goes_to_the_back_after_each_of_its_answers(target):
    engine = Engine(target, EngineConfig(max_requests=1))
    for request in engine.choices([1], tiny.greedy(5, n=20), None, call="large"):
        engine.add(request)
    assert (
        steps_until_finished(engine, engine.request([7], tiny.greedy(2), None, call="small")) == 7
    )


def test_calls_that_wait_for_a_shared_prefix_hold_up_no_other(target):
    engine = Engine(target, EngineConfig(prefill_rows=8))
    for call in range(12):
        engine.add(engine.request([*LONG, *LONG, call], tiny.greedy(1), None, call=call))
    assert (
        steps_until_finished(engine, engine.request([7], tiny.greedy(2), None, call="small")) == 2
    )


def test_a_prompt_that_waits_for_pages_is_overtaken_but_never_starved(target):
    engine = Engine(target, EngineConfig(kv_gib=tiny.gib(target, 14)))
    first, huge, small = (
        engine.request(prompt, tiny.greedy(tokens), None, call=len(prompt))
        for prompt, tokens in ((LONG[:40], 10), ([9] * 210, 1), ([3], 100))
    )
    for request in first, huge, small:
        engine.add(request)
    engine.step()
    assert (len(small.answer), huge.started) == (1, None)
    assert list(engine.run([])) == [first, huge, small]


@given(st.data())
def test_any_mix_of_calls_ends_and_frees_every_page(data):
    pool = PrefixCache(data.draw(st.integers(5, 14)), data.draw(st.sampled_from([0, 3, 14])))
    scheduler = Scheduler(pool, 80, data.draw(st.integers(1, 5)), data.draw(st.integers(1, 50)))
    sizes = st.tuples(st.integers(1, 50), st.integers(1, 30), st.integers(1, 5), st.integers(0, 1))
    calls = data.draw(st.lists(sizes, min_size=1, max_size=6))
    for step in range(20_000):
        if calls and step % 3 == 0:
            length, tokens, n, token = calls.pop()
            for _ in range(n):
                text, limit = [token] * length, length + tokens
                scheduler.add(Request(text, Sampling(), None, limit, frozenset(), str, call=step))
        work = scheduler.plan().work
        assert len(scheduler.running) <= scheduler.max_requests
        assert (
            sum(len(rows) for r, rows in work.items() if not r.decoding) <= scheduler.prefill_rows
        )
        for request, rows in work.items():
            assert len(request.pages) * 16 >= rows.stop
            if rows.stop == len(request.text):
                request.emit(step)
            scheduler.advance(request, rows.stop)
            if request.finish_reason:
                scheduler.remove(request)
        if not (calls or scheduler.running or scheduler.waiting):
            break
    assert (scheduler.running, scheduler.waiting, pool.free) == ([], [], pool.size)


def test_a_request_that_is_forgotten_while_it_runs_leaves_no_prefix(target):
    engine = Engine(target, EngineConfig(prefill_rows=40))
    engine.add(request := engine.request(LONG, tiny.greedy(40), None, origin=Origin(user="ann")))
    engine.step()
    engine.forget(lambda origin: origin.user == "ann", [])
    list(engine.run([]))
    assert tiny.finish(engine, request.text, tiny.greedy(1)).reused == 0
    assert engine.scheduler.pool.free == engine.scheduler.pool.size
