import re
from dataclasses import replace

import pytest

from draftloop.drafters.trained.medusa import Medusa
from draftloop.drafters.trained.ppd import Ppd
from draftloop.drafters.training_free.suffix import Suffix
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.grammar import Grammars
from draftloop.engine.options import Sampling
from draftloop.engine.relaxed.base import check_drafter, drafts_of, is_math
from draftloop.engine.relaxed.settings import RULES, Setting
from draftloop.errors import UserError
from tests import tiny
from tests.engine.graphed import graphed, is_empty
from tests.relaxed import EXTREMES, Reciting, cut_from, reward_model, rule_of

SAMPLINGS = tiny.greedy(24), tiny.greedy(24, temperature=0.8, top_k=40, seed=3, logprobs=1)


@pytest.fixture(scope="module")
def engine(target):
    return Engine(target, EngineConfig())


@pytest.fixture(scope="module")
def prompts(target):
    return [tiny.encode(target, text) for text in tiny.sentences(3)]


@pytest.fixture(scope="module")
def drafter(target):
    (made := cut_from(target)).pack(target.kernels)
    return made


@pytest.fixture
def extreme(target, target_folder):
    def make(name, lenient):
        model = f",model={reward_model(target_folder)}" if name == "reward" else ""
        sure = ",fallback=0" if name == "bild" else ""
        return rule_of(target, f"{name}:{EXTREMES[name][lenient]}{model}{sure}")

    return make


def answered(engine, prompts, drafter, rule, samplings=SAMPLINGS, at_once=None, **options):
    requests = [
        engine.request(x, own, drafter, rule=rule, **options) for x in prompts for own in samplings
    ]
    list(engine.run(requests, at_once))
    return requests


def texts(requests):
    return [request.text for request in requests]


def spied(rule):
    """Has the rule keep each walk that it is asked about."""
    walks, approves = [], rule.approves
    rule.approves = lambda walk: walks.append(walk) or approves(walk)
    return walks


@pytest.mark.parametrize("name", RULES)
def test_at_its_strictest_a_rule_gives_the_exact_output(engine, prompts, drafter, extreme, name):
    asked = spied(rule := extreme(name, lenient=False))
    plain, strict = (answered(engine, prompts, *x) for x in ((None, None), (drafter, rule)))
    assert [(r.text, r.logprobs) for r in strict] == [(r.text, r.logprobs) for r in plain]
    assert asked and sum(sum(r.accepted) for r in strict) and not sum(r.relaxed for r in strict)


@pytest.mark.parametrize("name", RULES)
def test_a_lenient_rule_keeps_other_tokens_counts_them_and_ignores_the_load(
    engine, prompts, drafter, extreme, name
):
    rule, greedy = extreme(name, lenient=True), SAMPLINGS[:1]
    relaxed = answered(engine, prompts, drafter, rule, greedy)
    assert texts(relaxed) == texts(answered(engine, prompts, drafter, rule, greedy, at_once=1))
    assert sum(request.relaxed for request in relaxed)
    for request in relaxed:  # a fresh prefill shows that the KV was that of the kept tokens
        scored = tiny.finish(engine, request.text, Sampling(max_tokens=0, prompt_logprobs=1))
        answer = scored.prompt_logprobs[request.prompt_length - 1 :]
        told = request.speculation()
        assert told["relaxed"] == sum(x.token not in x.top for x in answer)
        assert (told["exact"], Setting.parse(told["rule"]).config) == (False, rule.config)


@pytest.mark.parametrize("name", ["judge", "reflective"])
def test_with_graphs_it_answers_alike_and_leaves_its_exact_neighbours_alone(
    target, engine, prompts, drafter, extreme, name
):
    rule = rule_of(target, "judge:threshold=0.5") if name == "judge" else extreme(name, True)
    ahead, pairs = graphed(target), [(x, own) for x in prompts for own in (rule, None)]
    mixed = [ahead.request(x, SAMPLINGS[0], drafter, rule=own) for x, own in pairs]
    list(ahead.run(mixed))
    assert texts(mixed[::2]) == texts(answered(engine, prompts, drafter, rule, SAMPLINGS[:1]))
    assert texts(mixed[1::2]) == texts(answered(engine, prompts, None, None, SAMPLINGS[:1]))
    assert texts(mixed[::2]) != texts(mixed[1::2]) and is_empty(ahead)


def test_a_grammar_holds(target, engine, prompts, extreme):
    grammar = Grammars(target.source).compile("/[a-f]{3}-[0-9]{3}-x[a-f]{9}/")
    drafter = Reciting(target, target.source.encode("ab1c2", False))
    samplings = [replace(own, ignore_eos=False) for own in SAMPLINGS]
    requests = answered(engine, prompts, drafter, extreme("bild", True), samplings, grammar=grammar)
    assert all(re.fullmatch("[a-f]{3}-[0-9]{3}-x[a-f]{9}", r.answer_text()) for r in requests)
    assert all(request.relaxed for request in requests[::2])


def test_a_stop_string_inside_kept_drafts_ends_the_answer(target, engine, prompts, extreme):
    drafter, sampling = (
        Reciting(target, target.source.encode("abcde")),
        tiny.greedy(24, stop=("cd",)),
    )
    for request in answered(engine, prompts, drafter, extreme("bild", True), [sampling]):
        assert request.finish_reason == "stop" and "cd" not in request.answer_text()
        assert target.source.decode(request.answer).endswith("cd")


def test_only_the_target_ends_an_answer(target, engine, prompts, extreme):
    rule, [plain] = extreme("bild", True), answered(engine, prompts[:1], None, None, SAMPLINGS[:1])
    first, second = plain.answer[:2]
    other = min({0, 1, 2} - {first, second})
    for end, length in (second, 2), (other, 24):
        sampling = tiny.greedy(24, stop_token_ids=(end,))
        request = tiny.finish(engine, prompts[0], sampling, Reciting(target, [other]), rule=rule)
        assert request.answer == plain.answer[:length]


@pytest.mark.parametrize("protect", [False, True])
def test_protected_math_is_neither_inserted_nor_replaced(target, engine, prompts, protect):
    rule = rule_of(target, f"bild:rollback=99,fallback=0,protect_math={protect}")
    drafter = Reciting(target, target.source.encode("ab7cd+e", False))
    inserted, replaced = "", ""
    for request in answered(engine, prompts, drafter, rule, [tiny.greedy(100, logprobs=1)]):
        swaps = [x for x in request.logprobs if x.token not in x.top]
        inserted += target.source.decode([x.token for x in swaps])
        replaced += target.source.decode([token for x in swaps for token in x.top])
    assert set(inserted) == set("abcde" if protect else "abcde7+")
    assert bool(re.search(r"[\d+*/=-]", replaced)) != protect
    assert Setting.parse(str(rule)).config == rule.config


def test_math_is_whatever_could_change_a_number_or_an_operation():
    signs = (
        "7",
        " +",
        "-",
        "*",
        "/",
        "%",
        "=",
        "\u00f7",
        "\u00d7",
        "\u00bd",
        "\u00b2",
        "\\",
        "\ufffd",
    )
    assert all(is_math(token, "a") for token in signs)
    assert is_math(".", "2") and is_math(",", "12")
    assert not (is_math(".", "a") or is_math(" apples", "2") or is_math(",", ""))


@pytest.mark.parametrize("limit", [{"top_k": 1}, {"min_p": 1}, {"temperature": 1, "top_p": 0}])
def test_a_greedy_request_that_allows_one_token_gets_it(engine, prompts, drafter, extreme, limit):
    samplings = [tiny.greedy(12, **limit)]
    requests = answered(engine, prompts, drafter, extreme("bild", True), samplings)
    assert texts(requests) == texts(answered(engine, prompts, None, None, samplings))


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_kept_draft_is_one_that_top_k_allows(engine, prompts, drafter, extreme, temperature):
    sampling = tiny.greedy(24, temperature=temperature, top_k=3, seed=1, logprobs=3)
    requests = answered(engine, prompts, drafter, extreme("bild", True), [sampling])
    assert all(x.token in x.top for request in requests for x in request.logprobs)
    assert sum(request.relaxed for request in requests)


def test_a_request_with_a_bias_or_a_penalty_is_exact(engine, prompts, drafter, extreme):
    samplings = tiny.greedy(12, logit_bias={5: -100}), tiny.greedy(12, frequency_penalty=1.0)
    requests = answered(engine, prompts, drafter, extreme("bild", True), samplings)
    assert texts(requests) == texts(answered(engine, prompts, None, None, samplings))
    assert all(request.speculation()["exact"] for request in requests)


def test_the_rule_and_not_the_drafters_confidence_ends_a_chain(target, engine, prompts, drafter):
    lengths = []
    for fallback in 0, 1:
        asked = spied(rule := rule_of(target, f"bild:rollback=0,drafts=7,fallback={fallback}"))
        answered(engine, prompts, drafter, rule, SAMPLINGS[:1])
        lengths.append({len(walk.tree) for walk in asked})
    assert lengths == [{7}, {1}]


def test_a_step_is_kept_whole_or_rewritten_by_the_target(target, engine, prompts):
    drafter = Reciting(target, target.source.encode("abcd\n"))
    scored, rule = [], rule_of(target, "router:drafts=20")
    rule.keeps = lambda walk: scored.append(walk) or len(scored) != 3
    request = tiny.finish(engine, prompts[0], tiny.greedy(30), drafter, rule=rule)
    steps = [target.source.decode(drafts_of(walk)) for walk in scored]
    assert all(step.endswith("\n") and step.count("\n") == 1 for step in steps)
    assert [len(walk.path) == len(walk.tree) for walk in scored[:3]] == [True, True, False]
    refused = request.text[: scored[2].root + 1]
    own = tiny.finish(engine, refused, tiny.greedy(len(request.text) - len(refused)))
    line = target.source.decode(own.answer).partition("\n")[0]
    assert len(line) > 4 and target.source.decode(request.text[len(refused) :]).startswith(line)


def test_the_second_reading_is_that_of_the_repeated_drafts(target, engine, prompts, drafter):
    asked = spied(rule := rule_of(target, "reflective:weight=1,drafts=4"))
    answered(engine, prompts, drafter, rule, SAMPLINGS[:1])
    walk = next(walk for walk in asked if any(walk.approved))
    drafts = drafts_of(walk)
    text = walk.request.text[: walk.root + 1] + walk.tree.tokens + drafts[-1:]
    again = tiny.finish(engine, text, Sampling(max_tokens=0, prompt_logprobs=1)).prompt_logprobs
    pairs = zip(again[walk.root :], again[-len(drafts) :], strict=False)
    assert walk.approved == [x.token not in x.top and y.token in y.top for x, y in pairs]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lenient", "not a relaxed rule"),
        ("bild:rolback=1", "rolback: no such setting"),
        ("judge:threshold=2", "threshold"),
        ("reward", "name a reward model"),
        ("reward:model={target}", "no reward model"),
    ],
)
def test_a_bad_rule_is_refused_with_the_cause(target, target_folder, text, cause):
    with pytest.raises(UserError, match=cause):
        rule_of(target, text.format(target=target_folder))


def test_a_drafter_that_remembers_other_requests_or_has_prompt_tokens_is_refused(target):
    check_drafter(Medusa(target))
    for drafter in Suffix(target), Medusa(target, Medusa.Config(ngram=3)):
        with pytest.raises(UserError, match="earlier requests"):
            check_drafter(drafter)
    with pytest.raises(UserError, match="prompt tokens"):
        check_drafter(Ppd(target, Ppd.Config(transfer_layers=0)))
