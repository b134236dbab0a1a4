"""The kinds with which the target drafts for itself: prompt tokens, and sparse attention."""

from types import SimpleNamespace

import pytest
import torch

from draftloop.config import TrainingConfig
from draftloop.drafters.base import Origin, TargetKV, Verified
from draftloop.drafters.hybrid import hybrid_of
from draftloop.drafters.trained.ppd import Ppd
from draftloop.drafters.training_free.lookup import Lookup
from draftloop.drafters.training_free.sparse import Sparse
from draftloop.drafters.tree import ROOT, Budget, Tree
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.grammar import Grammars
from draftloop.engine.options import Sampling
from draftloop.engine.replay import tokens_per_step
from draftloop.errors import UserError
from draftloop.kernels.rows import PAGE_SIZE, slot
from draftloop.pipelines import evaluation
from draftloop.train.trainer import first_taps
from tests import tiny
from tests.engine.clock import Simulation
from tests.engine.graphed import graphed
from tests.models.families import NATIVE

pytestmark = pytest.mark.xdist_group("family")
every_kind = pytest.mark.parametrize("name", ["ppd", "ppd:prompts", "sparse"])
SEEDED = Sampling(
    max_tokens=24, ignore_eos=True, temperature=0.5, seed=1, logprobs=2, frequency_penalty=0.02
)


@pytest.fixture
def prompts(family):
    return [text[:length] for text, length in family.texts[:3]]


def bits(requests):
    return [(request.text, request.logprobs) for request in requests]


def kept(requests):
    return sum(sum(request.accepted) for request in requests)


@every_kind
def test_the_texts_kv_keeps_its_bits_after_every_step(family, name):
    def keys(engine, request):
        slots = [slot(request.pages, at) for at in range(request.cached)]
        return engine.launcher.cache[:, :, :, slots]

    prompt, seen = tiny.encode(family.target, " ".join(tiny.sentences(4))), []
    for drafter in None, family.packed(name):
        engine = Engine(family.target, EngineConfig(budget=7))
        engine.add(request := engine.request(prompt, tiny.greedy(40), drafter))
        seen.append([])
        while engine.step() and engine.busy:
            seen[-1].append(keys(engine, request))
    assert kept([request])
    plain, drafted = seen
    assert all(torch.equal(x, plain[-1][:, :, :, : x.shape[3]]) for x in drafted)


@every_kind
def test_seeded_logprobs_keep_their_bits_also_a_step_ahead_with_graphs(family, name, prompts):
    plain, drafter = tiny.run(family.target, prompts, SEEDED), family.packed(name)
    for engine in Engine(family.target, EngineConfig(budget=7)), graphed(family.target, budget=7):
        requests = [engine.request(prompt, SEEDED, drafter) for prompt in prompts]
        list(engine.run(requests))
        assert bits(requests) == bits(plain)
        assert kept(requests)


def test_prompt_tokens_ride_in_the_one_pass_of_a_step_and_within_its_budget(
    family, prompts, monkeypatch
):
    drafter, passes, forward = family.packed("ppd:prompts"), [], family.target.decoder.forward

    def counting(x, cache, rows, *others):
        passes.append((len(x), len(rows.embedded[0]) if rows.embedded else 0))
        return forward(x, cache, rows, *others)

    monkeypatch.setattr(family.target.decoder, "forward", counting)
    [request] = tiny.run(family.target, prompts[:1], tiny.greedy(40), drafter, budget=7)
    assert len(passes) == 1 + request.steps < 36
    assert all(rows <= 8 and extra for rows, extra in passes[1:])


def test_prompt_tokens_go_on_under_a_grammar_and_in_a_hybrid(family, prompts):
    target, ppd = family.target, family.packed("ppd:prompts")
    grammar = Grammars(target.source).compile("/[a-f]+/")
    pair = hybrid_of(Lookup, Ppd)(target, None, [Lookup(target), ppd])
    engine, observe, prompted = Engine(target, EngineConfig(budget=7)), ppd.observe, []
    ppd.observe = lambda states, news: prompted.extend(news) or observe(states, news)
    plain = tiny.finish(engine, prompts[0], tiny.greedy(30), grammar=grammar)
    for drafter in ppd, pair:
        prompted.clear()
        request = tiny.finish(engine, prompts[0], tiny.greedy(30), drafter, grammar=grammar)
        assert request.text == plain.text and kept([request])
        assert sum(x.prompted is not None and len(x.prompted) > 0 for x in prompted) > 3


def test_the_scorer_runs_the_target_for_prompt_tokens_and_does_not_charge_for_that(
    family, monkeypatch
):
    target, drafter, samples = family.target, family.packed("ppd:prompts"), family.samples(())[:1]
    passes, forward = [], target.decoder.forward
    monkeypatch.setattr(target.decoder, "forward", lambda *x: passes.append(x) or forward(*x))
    monkeypatch.setattr(evaluation, "time", SimpleNamespace(perf_counter=lambda: len(passes)))
    scorer = evaluation.Scorer(target, EngineConfig(budget=7))
    assert tokens_per_step(scorer.replay(drafter, samples)) > 1.1 and passes
    assert scorer.seconds([drafter], [samples])[0] == [0]


def test_a_pair_that_both_have_prompt_tokens_is_refused(target):
    prompted = Ppd(target, Ppd.Config(transfer_layers=0))
    with pytest.raises(UserError, match=r"ppd\+ppd: only one"):
        hybrid_of(Ppd, Ppd)(target, None, [prompted, prompted])


def test_broken_prompt_tokens_spoil_no_other_row(target_folder, prompts):
    target = tiny.load(target_folder, tuned=False)  # whose attention multiplies masked values by 0
    drafter = Ppd(target, Ppd.Config(transfer_layers=0))
    drafter.prompt.data[0], drafter.prompt.data[1] = torch.nan, torch.inf
    drafter.pack(target.kernels)
    plain, fast = (
        tiny.run(target, prompts[:1], tiny.greedy(8), x, budget=6) for x in (None, drafter)
    )
    assert fast[0].text == plain[0].text and fast[0].drafted


@pytest.mark.parametrize(("cheap_rows", "least"), [(16, 1.3), (1, 0.95)])
def test_the_measured_budget_sends_prompt_tokens_only_where_rows_are_cheap(
    family, prompts, cheap_rows, least
):
    simulation = Simulation(family.target, EngineConfig(), cheap_rows)
    job, drafter = (prompts[:1], tiny.greedy(200)), simulation.timed(family.packed("ppd:prompts"))
    simulation.speed(*job, drafter)  # which learns what everything costs
    assert simulation.speed(*job, drafter)[0] > least * simulation.speed(*job, None)[0]


@pytest.mark.parametrize(
    ("tokens", "fault"), [([~0, ~2], "has token -3"), ([~0, 5], "a draft below a prompt token")]
)
def test_a_tree_may_hold_only_the_drafters_prompt_tokens_and_no_draft_below_one(tokens, fault):
    Tree([5, ~0, ~1], [ROOT, 0, 1], [0.5] * 3).check(Budget(3), 9, prompt_tokens=2)
    with pytest.raises(ValueError, match=fault):
        Tree(tokens, [ROOT, 0], [0.5] * 2).check(Budget(3), 9, prompt_tokens=2)


@pytest.mark.parametrize("model", ["llama", "granite", "qwen3_moe"])
def test_sparse_is_the_target_itself_while_it_sees_the_whole_text(model, tmp_path):
    target = tiny.load(tiny.write_target(tmp_path, num_hidden_layers=2, **NATIVE[model]))
    drafter = Sparse(target, Sparse.Config(min_gain=0))
    prompts = [tiny.encode(target, text) for text in tiny.sentences(2)]
    requests = tiny.run(target, prompts, tiny.greedy(21), drafter, budget=3, branches=1)
    assert [request.accepted for request in requests] == [[3] * 5] * 2


@torch.no_grad()
def test_sparse_reads_the_first_page_the_recent_ones_and_the_best_match_alone(target):
    engine = Engine(target, EngineConfig(kv_gib=tiny.gib(target, 16)))
    engine.add(request := engine.request([*range(200)], tiny.greedy(2), None))
    engine.step()
    drafter = Sparse(target, Sparse.Config(best_pages=1, recent_pages=2))

    def pages_read(loud):
        """Those whose values change the drafts, once the `loud` page's keys match any query."""
        cache = engine.launcher.cache.clone()
        pages = cache.unflatten(3, (-1, PAGE_SIZE))
        pages[:, 0, :, request.pages[loud]] *= 30

        def chances():
            state, kv = drafter.new_state(Origin()), TargetKV(cache, request.pages, 200)
            drafter.observe([state], [Verified(request.text, torch.empty(200, 0, 0), kv=kv)])
            return drafter.propose([state], [Budget(1)])[0].chances

        read, before = set(), chances()
        for at, page in enumerate(request.pages):
            values = pages[0, 1, :, page].clone()
            pages[0, 1, :, page] = torch.nan
            if chances() != before:
                read.add(at)
            pages[0, 1, :, page] = values
        return read

    for loud in 3, 7:
        read = pages_read(loud)
        assert {0, loud, 10, 11, 12} < read and len(read) == 6  # the window begins in a sixth


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden_act": "gelu"}, "the transformers fallback"),
        ({"kind": "mistral", "sliding_window": 6}, "a sliding window"),
        (NATIVE["mamba2"], "recurrent layers"),
    ],
)
def test_a_target_that_cannot_draft_for_itself_is_refused_by_name(settings, cause, tmp_path):
    target = tiny.load(tiny.write_target(tmp_path, **{"num_hidden_layers": 2} | settings))
    with pytest.raises(UserError, match=f"ppd trains through .*{cause}"):
        first_taps(TrainingConfig(kind="ppd"), target)
    with pytest.raises(UserError, match=f"sparse attends to .*{cause}"):
        Sparse(target)
    with pytest.raises(UserError, match=f"sparse attends to .*{cause}"):
        first_taps(TrainingConfig(kind="medusa+sparse"), target)


def test_a_transfer_through_more_layers_than_there_are_is_refused(target):
    with pytest.raises(UserError, match="transfer_layers: give fewer than the target's 7"):
        first_taps(TrainingConfig(kind="ppd", options={"transfer_layers": 7}), target)
