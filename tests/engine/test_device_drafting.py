"""Drafting with fixed shapes, from weight slots, and as recorded graphs."""

import gc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftloop.drafters.device.copying import Vocabulary
from draftloop.drafters.device.growth import TreeShape
from draftloop.drafters.device.scoring import scorer as scorer_of
from draftloop.drafters.training_free.lookup import Lookup
from draftloop.drafters.tree import Budget
from draftloop.engine import device_drafting, weight_slots
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.graphs import Eager
from draftloop.engine.stream import Stream
from draftloop.engine.timing import graph_seconds
from tests import tiny
from tests.engine.graphed import Tape, TapedKernels, for_slots, graphed, is_empty

GRAPHED = ["eagle3", "eagle3:deep", "dflash", "dflash:dspark", "dflash:causal", "hydra", "medusa"]
GRAPHED += ["medusa:amphista", "hydra:chimera", "gumiho"]
GRAPHED += ["dflash:refined"]


@pytest.fixture(scope="module")
def texts(samples):
    return [sample.text[: sample.prompt_length] for sample in samples[:6]]


def answers(engine, texts, drafter, tokens=40, **options):
    requests = [engine.request(text, tiny.greedy(tokens), drafter, **options) for text in texts]
    list(engine.run(requests))
    return requests


def accepted(requests):
    return [request.accepted for request in requests]


def version(family, stride, kernels=None):
    """An eagle3 of the same shape, with another vocabulary and other weights."""
    drafter = family.load("eagle3")
    drafter = drafter.with_vocabulary(torch.from_numpy(drafter.vocabulary[::stride].copy()))
    noise = torch.Generator().manual_seed(stride)
    for weight in drafter.parameters():
        weight.data *= 1 + torch.randn(weight.shape, generator=noise) / 4
    return for_slots(drafter, kernels)


@pytest.mark.parametrize("name", GRAPHED)
def test_a_chain_on_the_device_is_the_chain_that_the_host_drafts(target, family, texts, name):
    drafter = family.load(name)
    drafter.tree_policy = type(drafter.tree_policy)(0.0, 1.0, drafter.tree_policy.depth)
    settings = {"budget": 3, "branches": 1, "prefill_rows": 9}
    on_host = answers(Engine(target, EngineConfig(**settings)), texts, for_slots(drafter))
    engine = graphed(target, **settings)
    on_device = answers(engine, texts, drafter)
    assert accepted(on_device) == accepted(on_host) and sum(map(sum, accepted(on_host))) > 10
    assert engine.launcher.on_device.weights.slots[0].graphs and is_empty(engine)


@pytest.mark.parametrize("name", ["eagle3", "dflash:dspark", "hydra", "medusa", "gumiho"])
def test_a_tree_on_the_device_accepts_as_much_as_the_hosts(target, family, texts, name):
    drafter = for_slots(family.load(name))

    def steps(engine):
        return sum(request.steps for request in answers(engine, texts, drafter))

    tree = steps(graphed(target, budget=15))
    assert tree <= 1.03 * steps(Engine(target, EngineConfig(budget=15)))
    assert tree < 0.95 * steps(graphed(target, budget=15, branches=1))


@given(st.integers(1, 256), st.integers(1, 16), st.sampled_from([None, 1, 2, 5]))
def test_a_search_finds_enough_nodes_for_its_tree(nodes, deepest, branches):
    shape, level, found = TreeShape.of(nodes, deepest, branches), 1, 0
    for _ in range(shape.depth):
        found, level = found + level * shape.children, min(shape.width, level * shape.children)
    assert 1 <= shape.nodes <= min(nodes, found) and (branches or shape.nodes == nodes)
    assert shape.depth <= deepest and shape.children <= (branches or nodes)


@given(st.lists(st.integers(0, 258) | st.integers(96, 99), min_size=1, max_size=50), st.data())
def test_the_copy_head_on_the_device_scores_as_it_does_on_the_host(eagle3_for_slots, text, data):
    head, size = eagle3_for_slots.head, len(eagle3_for_slots.vocabulary)
    vocabulary = Vocabulary(*map(torch.from_numpy, Vocabulary.arrays(head.vocabulary, size, 259)))
    scorer = scorer_of(head, vocabulary, torch.tensor([[-1] * (60 - len(text)) + text]), 3)
    output = torch.randn(1, 32, generator=torch.Generator().manual_seed(len(text)))
    for _ in range(4):
        columns = head.columns([np.array(text)])
        expected = torch.zeros(259)
        expected[columns.tokens] = head.score(output, [(columns, 1)])[0][0].softmax(0)
        shares = scorer.logits(output)[0].softmax(0)
        torch.testing.assert_close(
            torch.zeros(259).index_add(0, scorer.tokens[0], shares), expected
        )
        text = [*text, data.draw(st.sampled_from(text + head.vocabulary[:2].tolist()))]
        column = (scorer.tokens == text[-1]).logical_and(shares > 0).long().argmax(1, keepdim=True)
        scorer.descend(torch.zeros_like(column), torch.tensor([text[-1:]]), column)


@pytest.fixture(scope="module")
def eagle3_for_slots(family):
    return for_slots(family.load("eagle3"))


def test_with_too_many_tokens_to_copy_those_after_a_match_are_kept(eagle3_for_slots):
    head = eagle3_for_slots.head
    vocabulary = Vocabulary(*map(torch.from_numpy, Vocabulary.arrays(np.arange(2), 2, 259)))
    scorer = scorer_of(head, vocabulary, torch.tensor([[*range(2, 259), 10, 11]]), 3)
    kept = set(scorer.tokens[0].tolist())
    assert {12, 13, 14, 258, 200} <= kept and not {9, 15, 100} & kept


def test_a_swap_is_a_copy_and_drafts_as_a_fresh_engine_would(target, family, texts):
    engine, before = graphed(target, budget=7), None
    slots = engine.launcher.on_device.weights.slots
    for drafter in [version(family, stride) for stride in range(1, 6)]:
        expected = answers(graphed(target, budget=7), texts[:1], drafter)
        assert accepted(answers(engine, texts[:1], drafter)) == accepted(expected) != before
        before = accepted(expected)
        if len(slots) == 3 and drafter is slots[2].source():
            built = [(slot, dict(slot.graphs)) for slot in slots]
    assert [(slot, slot.graphs) for slot in slots] == built


def test_a_slot_keeps_no_drafter_alive_and_is_used_again(target, family, texts):
    engine = graphed(target, budget=3)
    for stride in (1, 2):
        answers(engine, texts[:1], version(family, stride), 8)
        gc.collect()
        [slot] = engine.launcher.on_device.weights.slots
        assert slot.source() is None


def test_more_drafters_than_slots_all_draft(target, family, texts):
    engine, drafters = graphed(target, budget=7), [version(family, 1) for _ in range(5)]
    requests = [engine.request(texts[0], tiny.greedy(40), drafter) for drafter in drafters]
    for request in requests:
        engine.add(request)
    while not all(request.answer for request in requests):
        engine.step()
    assert [bool(request.weight_slot) for request in requests] == [True] * 3 + [False] * 2
    list(engine.run([]))
    assert all(
        sum(request.accepted) > 5 and request.text == requests[0].text for request in requests
    )


def test_with_no_memory_for_a_slot_it_drafts_from_the_host(
    target, eagle3_for_slots, texts, monkeypatch, caplog
):
    def no_room(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(weight_slots, "new_cache", no_room)
    requests = answers(graphed(target, budget=7), texts[:2], eagle3_for_slots)
    assert all(sum(request.accepted) for request in requests)
    assert caplog.text.count("no room for a weight slot") == 1


def test_recording_and_a_reused_prefix_change_no_draft(target, eagle3_for_slots, samples):
    prompts, record = [samples[0].text[:-8]], (0, 1, target.shape.layers)
    plain = answers(engine := graphed(target, budget=7), prompts, eagle3_for_slots)
    reusing = answers(engine, prompts, eagle3_for_slots)
    recording = answers(engine, prompts, eagle3_for_slots, record=record)
    assert reusing[0].reused and accepted(plain) == accepted(reusing) == accepted(recording)
    [alone] = answers(Engine(target, EngineConfig()), prompts, None, record=record)
    assert torch.equal(recording[0].recorded, alone.recorded)


def test_weights_that_are_not_numbers_cost_only_speed(target, family, texts):
    drafter = family.load("eagle3")
    drafter.fuse.fc.weight.data.fill_(torch.nan)
    found = answers(graphed(target, budget=15), texts[:2], for_slots(drafter), 10)
    assert [r.text for r in found] == [r.text for r in tiny.run(target, texts[:2], tiny.greedy(10))]
    assert all(request.drafted for request in found)


@pytest.fixture(scope="module")
def taped(target_folder):
    target = tiny.load(target_folder)
    target.kernels = TapedKernels()
    return target


def comings_and_goings(engine, texts, drafters):
    """Requests that overlap, each with the next drafter. One hangs up, and pages run short."""
    options = [{}, {"temperature": 0.8, "seed": 1, "presence_penalty": 1}, {"logprobs": 2}]
    requests = []
    for at, drafter in enumerate(drafters):
        sampling = tiny.greedy(14 + 3 * at, **options[at % 3])
        requests.append(engine.request(texts[at % len(texts)], sampling, drafter))
        engine.add(requests[-1])
        if at == 2:
            engine.cancel(requests[1])
        for _ in range(4):
            engine.step()
    list(engine.run([]))
    return [(r.text, r.accepted, [x.top.keys() for x in r.logprobs]) for r in requests]


@pytest.mark.parametrize("name", ["eagle3", "dflash:dspark", "hydra", "medusa"])
def test_a_recorded_launch_replays_across_joins_leaves_and_a_swap(taped, family, texts, name):
    first = for_slots(family.load(name), taped.kernels)
    second = family.load(name)
    second = second.with_vocabulary(torch.from_numpy(second.vocabulary[1::2].copy()))
    drafters = [first] * 4, [for_slots(second, taped.kernels)] * 4
    settings, found = {"budget": 7, "max_requests": 3, "kv_gib": tiny.gib(taped, 9)}, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weight_slots, "SLOTS", 1)  # so the second version is copied over the first
        patch.setattr("draftloop.engine.graphs.ROW_COUNTS", (8, 32))
        for recorder in Eager, Tape:
            engine = graphed(taped, recorder, **settings)
            found.append(comings_and_goings(engine, texts, drafters[0]))
            recorded = Tape.recorded
            found.append(comings_and_goings(engine, texts, drafters[1][:2]))
    assert Tape.recorded == recorded and engine.launcher.on_device.failure is None
    assert found[:2] == found[2:] and found[0][0][1] != found[1][0][1]


def test_the_gate_times_drafters_as_the_engine_runs_them(
    target, eagle3_for_slots, texts, monkeypatch
):
    passes, grow = [0], device_drafting.grow
    monkeypatch.setattr(Stream, "mark", lambda _: passes[0])

    def slow_grow(*arguments):
        passes[0] += 3
        return grow(*arguments)

    monkeypatch.setattr(device_drafting, "grow", slow_grow)
    drafters = [eagle3_for_slots, Lookup(target)]
    assert graph_seconds(target, drafters, Budget(3), texts[0], Eager)[0] == [3, 0]


def test_a_capture_that_runs_out_of_memory_is_tried_again(target, eagle3_for_slots, texts):
    engine, tries = graphed(target, budget=7), []

    def record(function):
        tries.append(function)
        if len(tries) == 1:
            raise torch.OutOfMemoryError
        return function

    engine.launcher.on_device.record = record
    [request] = answers(engine, texts[:1], eagle3_for_slots)
    assert len(tries) == 2 and sum(request.accepted) and not engine.launcher.on_device.failure


class Stale:
    """A recorder whose graphs do nothing."""

    def __call__(self, function):
        outputs = function()
        return lambda: outputs


@pytest.mark.parametrize("part", ["verifying", "drafting"])
def test_a_graph_that_fails_its_check_is_off_and_serving_goes_on(
    target, eagle3_for_slots, texts, part, caplog
):
    expected = answers(graphed(target, budget=7), texts[:2], eagle3_for_slots)
    engine = Engine(
        target, EngineConfig(budget=7), recorder=Stale if part == "verifying" else Eager
    )
    if part == "drafting":
        engine.launcher.on_device.record = Stale()
    found = answers(engine, texts[:2], eagle3_for_slots)
    assert [(r.text, r.accepted) for r in found] == [(r.text, r.accepted) for r in expected]
    assert caplog.text.count("CUDA graphs are off") == 1
