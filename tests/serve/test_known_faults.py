"""Faults that other speculative servers have had, each tried from outside, through the client.

"Plain" is the same server with `"speculation": false`.
"""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

from draftloop.check.drafters import Knowing, Opinionated, Useless
from draftloop.config import load_config
from draftloop.engine.config import EngineConfig
from draftloop.engine.options import Sampling
from draftloop.errors import UserError
from draftloop.registry.checkpoint import load_drafter
from tests import tiny
from tests.engine.clock import Simulation
from tests.serve.running import running

K = 4  # a knowing drafter's chain, at the budget of 2 K
PROMPT = "a dog runs"
LETTERS = {str(token): 100 for token in range(64, 90)}  # a to z: answers that can be cut anywhere


@pytest.fixture(scope="module")
def serving(target_folder, tmp_path_factory):
    @contextmanager
    def serve(**engine):
        settings = {"home": tmp_path_factory.mktemp("home"), "target": str(target_folder)}
        settings |= {"drafter": "lookup", "engine": {"device": "cpu", "budget": 2 * K} | engine}
        with running(load_config([], settings)) as endpoint:
            yield endpoint

    return serve


@pytest.fixture(scope="module")
def server(serving):
    with serving() as endpoint:
        yield endpoint


def ask(server, drafter, prompt=PROMPT, stream=False, **options):
    """With no drafter, plain."""
    if drafter is not None:
        server.watcher.base = drafter
    body = {"temperature": 0, "max_tokens": 40, "logprobs": 1, "speculation": bool(drafter)}
    create = server.client.completions.create
    return create(model=server.name, prompt=prompt, stream=stream, extra_body=body | options)


def knowing(target, prompt=PROMPT, **options):
    """A drafter that knows the answer under these options, and that answer."""
    tokens = target.source.encode(prompt) if isinstance(prompt, str) else prompt
    [request] = tiny.run(target, [tokens], Sampling.checked({"max_tokens": 40} | options))
    return Knowing(target, [request.text]), request.answer


def same(drafted, plain):
    counts = [(x.usage.completion_tokens, x.usage.total_tokens) for x in (drafted, plain)]
    return drafted.choices == plain.choices and counts[0] == counts[1]


def together(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def test_1_greedy_text_is_the_same_at_every_draft_length(target, eagle3):
    prompts = [tiny.encode(target, text) for text in tiny.sentences(100, seed=1)]
    sampling = Sampling(ignore_eos=True, logprobs=0)  # to the end of the context, 256 tokens
    plain = tiny.run(target, prompts, sampling)
    for length in (1, 4, 8):
        drafter = eagle3 if length == 1 else Knowing(target, [request.text for request in plain])
        drafted = tiny.run(target, prompts, sampling, drafter, budget=2 * length - (length == 1))
        assert [request.logprobs for request in drafted] == [request.logprobs for request in plain]
        assert max(max(request.accepted) for request in drafted) == length


@pytest.mark.parametrize("rule", ["match", "rejection"])
@torch.no_grad()
def test_2_drafts_and_resampling_share_no_noise(serving, target, target_folder, rule):
    theirs = AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.float32)
    chances = {(): 1.0}
    for _ in range(3):
        before, chances = chances, {}
        for answer, chance in before.items():
            top = theirs(torch.tensor([[1, 2, *answer]])).logits[0, -1].double().topk(3)
            shares = zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True)
            chances |= {(*answer, token): chance * share for token, share in shares}
    seconds = Counter()
    for answer, chance in chances.items():
        seconds[answer[1]] += chance
    drafter = Opinionated(target, [token for token, _ in seconds.most_common(3)])

    with serving(rule=rule, budget=3) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr("secrets.randbits", lambda _, seeds=iter(range(10**6)): next(seeds))  # noqa: B008
        options = {"temperature": 1, "top_k": 3, "max_tokens": 3, "n": 128, "logprobs": 0}
        replies = [ask(server, drafter, [1, 2], ignore_eos=True, **options) for _ in range(24)]
    assert all(0 < r.speculation["accepted"] < r.speculation["drafted"] for r in replies)
    name = {target.source.token_bytes(token): token for token in range(257)}
    for position in (1, 2):
        expected, count = Counter(), 24 * 128
        for answer, chance in chances.items():
            expected[answer[position]] += chance * count
        seen = Counter(
            name[raw(choice.logprobs.tokens[position])] for r in replies for choice in r.choices
        )
        assert chisquare([seen[token] for token in expected], [*expected.values()]).pvalue > 1e-3


def raw(name):
    return bytes.fromhex(name[8:]) if name.startswith("bytes:") else name.encode()


def test_3_a_seed_gives_one_text_whatever_the_history_neighbours_or_drafter(server, target, eagle3):
    options = {"temperature": 1, "seed": 7, "ignore_eos": True}
    alone = ask(server, None, **options)
    assert alone.choices != ask(server, None, **options | {"seed": 8}).choices
    crowd = together(lambda seed: ask(server, eagle3, **options | {"seed": seed}), range(16))
    swapped = ask(server, knowing(target, **options)[0], **options)
    assert same(crowd[7], alone) and crowd[7].speculation["drafted"]
    assert same(swapped, alone) and swapped.speculation["accepted"] > 25


def test_4_greedy_seeded_and_unseeded_requests_mix(serving, eagle3):
    # Unseeded, but with one token left to choose from, so that its text is known.
    kinds = [{}, {"temperature": 1, "seed": 1}, {"temperature": 1, "top_k": 1}]
    jobs = [{"prompt": text} | kind for text in tiny.sentences(4) for kind in kinds]
    with serving(rule="rejection") as server:
        mixed = together(lambda job: ask(server, eagle3, **job), jobs)
        assert all(same(x, ask(server, None, **job)) for x, job in zip(mixed, jobs, strict=True))
    assert all(sum(x.speculation["accepted"] for x in mixed[kind::3]) for kind in range(3))


@pytest.mark.parametrize(
    "options",
    [
        *({"frequency_penalty": penalty} for penalty in (-2, 0.5, 2)),
        {"presence_penalty": 2},
        {"repetition_penalty": 1.5},
        {"min_tokens": 3 * K, "logit_bias": {str(tiny.END): 100}},
    ],
)
def test_5_penalties_and_min_tokens_count_every_token_of_a_run(server, target, options):
    plain = ask(server, None, **options)
    drafted = ask(server, knowing(target, **options)[0], **options)
    assert same(drafted, plain) and drafted.speculation["accepted"] >= 2 * K
    assert plain.choices != ask(server, None).choices
    if "min_tokens" in options:
        assert plain.usage.completion_tokens == 3 * K + 1


def test_6_drafted_tokens_have_the_logprobs_that_rescoring_gives(server, target):
    prompt = target.source.encode(" ".join(tiny.sentences(3)))
    drafter, answer = knowing(target, prompt)
    drafted = ask(server, drafter, prompt, logprobs=3)
    rescored = ask(server, None, prompt + answer, logprobs=3, echo=True, max_tokens=1)
    ours, theirs = drafted.choices[0].logprobs, rescored.choices[0].logprobs
    assert drafted.speculation["accepted"] > 25
    assert ours.token_logprobs == theirs.token_logprobs[len(prompt) : -1]
    assert ours.top_logprobs == theirs.top_logprobs[len(prompt) : -1]
    assert max(ours.token_logprobs) < 0


@pytest.mark.parametrize("offset", range(K + 1))
def test_7_an_end_token_inside_an_accepted_run_ends_the_answer(server, target, offset, monkeypatch):
    # The run crosses into a new page, which must not be reused with the drafts that were cut off.
    prompt, options = [*range(offset, offset + 29)], {"presence_penalty": 2, "frequency_penalty": 2}
    drafter, endless = knowing(target, prompt, ignore_eos=True, **options)
    answer = endless[: offset + 2]
    monkeypatch.setattr(server.source, "end_tokens", frozenset(answer[-1:]))
    drafted = ask(server, drafter, prompt, **options)
    assert (drafted.choices[0].finish_reason, drafted.speculation["steps"]) == ("stop", 1)
    assert drafted.usage.completion_tokens == len(answer)
    assert drafted.choices[0].text == target.source.decode(answer[:-1])
    assert same(drafted, ask(server, None, prompt, **options))

    follow_up = [*prompt, *answer, 1, 2, 3]
    again = ask(server, drafter, follow_up, ignore_eos=True, max_tokens=5)
    [fresh] = tiny.run(target, [follow_up], tiny.greedy(5, logprobs=1))
    assert again.usage.prompt_tokens_details.cached_tokens >= 16
    assert again.choices[0].logprobs.token_logprobs == [entry.logprob for entry in fresh.logprobs]


@pytest.mark.parametrize("start", range(2 * K + 2))
def test_8_a_stop_string_inside_an_accepted_run_is_neither_streamed_nor_outrun(
    server, target, start
):
    options = {"logit_bias": LETTERS, "frequency_penalty": 2}
    drafter, answer = knowing(target, **options)
    text = target.source.decode(answer)
    stop = text[start : start + 3]
    options |= {"stop": [stop, text[0] + "!"]}
    whole = ask(server, drafter, **options)
    *chunks, last = ask(
        server, drafter, stream=True, stream_options={"include_usage": True}, **options
    )
    parts, cut = [chunk.choices[0] for chunk in chunks], text.index(stop)
    assert same(whole, ask(server, None, **options)) and whole.speculation["accepted"]
    assert "".join(part.text for part in parts) == whole.choices[0].text == text[:cut]
    assert parts[-1].finish_reason == whole.choices[0].finish_reason == "stop"
    assert sum(len(part.logprobs.tokens) for part in parts) == cut + 3
    assert last.usage.completion_tokens == len(whole.choices[0].logprobs.tokens) == cut + 3


def test_9_max_tokens_is_met_exactly(server, target):
    drafter, _ = knowing(target, ignore_eos=True)
    for limit in range(1, 3 * K + 3):
        reply = ask(server, drafter, max_tokens=limit, ignore_eos=True)
        [choice] = reply.choices
        assert len(choice.logprobs.tokens) == reply.usage.completion_tokens == limit
        assert choice.finish_reason == "length"
        assert reply.speculation["steps"] == -(-(limit - 1) // (K + 1))


def test_11_drafting_stays_inside_the_context(server, target, eagle3):
    prompt = [7] * (tiny.CONTEXT - 3 * K)
    for drafter in (eagle3, Useless(target)):
        for limit in range(2 * K, 3 * K + 1):
            reply = ask(server, drafter, prompt, max_tokens=limit, ignore_eos=True)
            assert same(reply, ask(server, None, prompt, max_tokens=limit, ignore_eos=True))
            assert reply.speculation["drafted"]
    with pytest.raises(openai.BadRequestError, match="context of 256"):
        ask(server, eagle3, prompt, max_tokens=3 * K + 1)
    assert ask(server, eagle3).speculation["accepted"]


def test_12_a_drafter_with_a_shorter_context_stops_there(server, target, checkpoint):
    short = load_drafter(checkpoint, target)
    cache = short.backbone.kv_cache
    short.context, cache.rotations = 128, cache.rotations[:128].clone()
    short.pack(target.kernels)
    text, furthest = cache.text, []
    cache.text = lambda state, rows: furthest.append(rows.stop) or text(state, rows)
    for length, drafts in (150, False), (100, True), (10, True):
        prompt, options = target.source.encode("a cat " * 30)[:length], {"max_tokens": 80}
        reply = ask(server, short, prompt, ignore_eos=True, **options)
        assert same(reply, ask(server, None, prompt, ignore_eos=True, **options))
        assert bool(reply.speculation["accepted"]) == drafts
    assert 120 < max(furthest) < 128


def test_13_padding_is_served_and_another_vocabulary_is_refused(
    server, checkpoint, eagle3, tmp_path
):
    assert len(server.source.tokenizer) < 258 < server.source.shape.vocab
    padding = ask(server, eagle3, logit_bias={"258": 100}, max_tokens=5)
    assert (padding.choices[0].text, padding.usage.completion_tokens) == ("", 5)

    padded = tiny.write_target(tmp_path / "padded", vocab_size=272)
    renamed = tiny.write_target(tmp_path / "renamed") / "tokenizer.json"
    renamed.write_text(renamed.read_text().replace('"a":', '"aa":'))
    for folder in (padded, renamed.parent):
        with pytest.raises(UserError, match="belongs to another target"):
            load_drafter(checkpoint, tiny.load(folder))


def test_14_a_prefix_hit_accepts_as_a_cold_start_does_across_swaps(
    server, target, checkpoint, eagle3
):
    newer = load_drafter(checkpoint, target)
    newer.pack(target.kernels)
    prompt = " ".join(tiny.sentences(7, seed=3))
    plain = ask(server, None, prompt)
    cold, *warm = (ask(server, drafter, prompt) for drafter in (eagle3, eagle3, newer))
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert same(cold, plain) and cold.speculation["accepted"] > 10
    for reply in warm:
        assert reply.usage.prompt_tokens_details.cached_tokens >= len(prompt) - 16
        assert (reply.choices, reply.speculation) == (cold.choices, cold.speculation)


@pytest.mark.parametrize("good", [True, False])
def test_15_no_load_is_slower_than_plain_and_drafting_resumes(target, checkpoint, good):
    """On a simulated clock. `benchmarks/load.py` does it on a real one."""
    drafter = load_drafter(checkpoint, target) if good else Useless(target)
    drafter.pack(target.kernels)
    simulation = Simulation(target, EngineConfig(max_requests=64))
    simulation.timed(drafter)
    speedups, nodes = [], []
    for streams in (1, 4, 16, 64, 1):
        job = [tiny.encode(target, text) for text in tiny.sentences(streams)], tiny.greedy(100)
        speed, requests = simulation.speed(*job, drafter)
        speedups.append(speed / simulation.speed(*job, None)[0])
        nodes.append(sum(r.drafted for r in requests) / sum(r.steps for r in requests))
    assert min(speedups) >= 0.95
    assert sum(nodes) > 0 and nodes[3] < 0.3
    assert (speedups[0] > 1.5 and speedups[-1] > 1.5) == good


def test_16_requests_that_wait_or_are_skipped_get_their_own_text(serving, eagle3):
    prompts = tiny.sentences(16)
    with serving(max_requests=4, prefill_rows=3) as server:
        crowd = together(lambda prompt: ask(server, eagle3, prompt), prompts)
        assert all(same(x, ask(server, None, p)) for x, p in zip(crowd, prompts, strict=True))
    assert sum(reply.speculation["accepted"] for reply in crowd) > 100


def test_17_a_full_batch_in_a_small_pool_waits_or_fails_alone(serving, target):
    prompts, options = tiny.sentences(12), {"logprobs": 20, "echo": True, "max_tokens": 30}

    def attempt(prompt):
        try:
            return ask(server, Useless(target), prompt, **options)
        except openai.BadRequestError as refusal:
            return str(refusal)

    with serving(budget=256, kv_gib=tiny.gib(target, 12)) as server:
        refusal, *crowd = together(attempt, ["x" * 200, *prompts])
        assert "context of 192" in refusal
        for reply, prompt in zip(crowd, prompts, strict=True):
            assert same(reply, ask(server, None, prompt, **options))
    assert sum(reply.speculation["drafted"] for reply in crowd) > 100


def test_17_the_rows_of_a_pass_are_bounded_whatever_the_budget(target):
    requests = tiny.run(target, [[1, 2]] * 32, tiny.greedy(2), Useless(target), budget=256)
    assert sum(request.drafted for request in requests) == 1024
