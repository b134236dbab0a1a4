"""The method `draftloop` in the real vLLM. It drafts what the gate scores, step by step."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from scipy.stats import chisquare

from draftloop.backends.replies import Generated
from draftloop.backends.upstream import WrongShape
from draftloop.backends.vllm_process import CannotCopy
from draftloop.data.recorder import answer
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.pipelines.evaluation import ChainScorer, Contender
from draftloop.registry.checkpoint import load_drafter
from tests import tiny
from tests.exports import altered, write_export
from tests.vllm.server import running

pytestmark = pytest.mark.vllm

CHAIN, BIAS = 5, "copy_head.bias"
LAYOUTS = {
    # The KV cache holds about four of these requests, and short prompts fill a block.
    "crowded": (
        *("--block-size", 32, "--num-gpu-blocks-override", 14, "--max-model-len", 192),
        "--disable-hybrid-kv-cache-manager",  # as in an export's command. The others do without
    ),
    "sampled-drafts": ("--enable-lora",),  # which wraps the target's head
    "tensor-parallel": ("--tensor-parallel-size", 2),
}
once = pytest.mark.parametrize("server", ["crowded"], indirect=True)


def copying(export, **settings):
    config = {"method": "draftloop", "model": str(export), "num_speculative_tokens": CHAIN}
    return "--speculative-config", json.dumps(config | settings)


@pytest.fixture(scope="module")
def drafter(checkpoint, target):
    """Its draft vocabulary is small, so that much of what it drafts can only be copied.

    So is its window, which these short texts have to outgrow.
    """
    whole = load_drafter(checkpoint, target)
    return whole.with_vocabulary(torch.from_numpy(whole.vocabulary[::2].copy()), window=24)


@pytest.fixture(scope="module")
def exports(drafter, tmp_path_factory):
    """A blank export and a trained one."""
    folder = tmp_path_factory.mktemp("copying")
    return [write_export(drafter, folder / str(x), x, "vllm-plugin") for x in (1, 0)]


@pytest.fixture(scope="module", params=LAYOUTS)
def server(request, exports, target_folder):
    drafts = "probabilistic" if request.param == "sampled-drafts" else "greedy"
    drafting = copying(exports[0], draft_sample_method=drafts)
    with running(target_folder, *drafting, *LAYOUTS[request.param]) as server:
        yield server


def gated(drafter, samples, copies=True):
    scorer = ChainScorer(drafter.target, EngineConfig(), length=CHAIN, copies=copies)
    return [x.accepted for x in scorer.compare(Contender(drafter, samples))[0].recent]


def ask(server, prompt, tokens, **options):
    """The answer, and the drafts that each step accepted."""
    body = {"prompt": list(prompt), "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, "cache_salt": str(time.time_ns())} | options
    server.client.dialect.read(server.client.completion(body), generated := Generated())
    return generated.text()[1], generated.acceptance.per_step


def accepted(server, samples, streams=1, **options):
    """What each step of each sample accepted. The server must give the samples' answers."""

    def one(sample):
        prompt, known = sample.text[: sample.prompt_length], sample.text[sample.prompt_length :]
        tokens, steps = ask(server, prompt, len(known), **options)
        assert tokens == known
        return list(steps)

    with ThreadPoolExecutor(streams) as pool:
        return list(pool.map(one, samples))


def but_last(answers):
    """Only vLLM knows the tokens beyond an answer's end, which its last step may accept."""
    return [steps[:-1] for steps in answers]


def per_step(answers):
    return 1 + sum(map(sum, answers)) / sum(map(len, answers))


def total(server, name):
    return server.client._metrics("")[f"vllm:{name}_total"]


def test_vllm_drafts_what_the_gate_scores(server, exports, drafter, samples):
    assert server.client.drafter().copies
    server.client.load(exports[1], "trained")
    found, expected = accepted(server, samples[:4], 2), gated(drafter, samples[:4])
    print(f"The gate has {per_step(expected):.3f} tokens per step, and vLLM {per_step(found):.3f}")
    assert per_step(found) == pytest.approx(per_step(expected), rel=0.05)
    assert per_step(found) > 1.25 * per_step(gated(drafter, samples[:4], copies=False))


@once
def test_a_swap_under_load_carries_the_copy_head(server, exports, samples, tmp_path):
    shy = altered(exports[1], tmp_path / "shy", lambda x: {BIAS: torch.full_like(x[BIAS], -99)})
    swaps = 0
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(accepted, server, samples[:6], 3)
        while not load.done():
            server.client.load([*exports, shy][swaps % 3], str(swaps := swaps + 1))
    assert load.result() and swaps > 3
    server.client.load(shy, "shy")
    before = per_step(accepted(server, samples[:2], 2))
    server.client.load(exports[1], "trained")
    assert per_step(accepted(server, samples[:2], 2)) > 1.25 * before


@once
def test_a_reused_slot_holds_no_candidate_of_its_last_request(server, exports, samples, tmp_path):
    """The request before leaves the very answer in the slot, for a drafter that copies eagerly."""
    eager = altered(exports[1], tmp_path / "eager", lambda x: {BIAS: x[BIAS] + 99})
    server.client.load(eager, "eager")
    sample, found = samples[0], []
    for left in [5] * 150, (sample.text * 3)[:150]:
        ask(server, left, 2)
        found.append(accepted(server, [sample]))
    assert found[0] == found[1]


@once
def test_a_preempted_request_keeps_its_text_and_goes_on_copying(server, exports, drafter, samples):
    server.client.load(exports[1], "trained")
    before = total(server, "num_preemptions")
    found = accepted(server, samples[:8], 8)
    assert total(server, "num_preemptions") > before
    assert per_step(found) == pytest.approx(per_step(gated(drafter, samples[:8])), rel=0.05)


@once
def test_a_cached_prefix_is_copied_from(server, exports, drafter, target, samples):
    server.client.load(exports[1], "trained")
    prompt = (samples[0].text + samples[1].text)[:100]
    [(_, sample)] = answer(Engine(target, EngineConfig()), [prompt], tiny.greedy(30), drafter.taps)
    hits, first = total(server, "prefix_cache_hits"), accepted(server, [sample], cache_salt="x")
    assert total(server, "prefix_cache_hits") == hits
    assert accepted(server, [sample], cache_salt="x") == first
    assert total(server, "prefix_cache_hits") >= hits + 64
    expected, plain = (but_last(gated(drafter, [sample], copies)) for copies in (True, False))
    assert but_last(first) == expected != plain


@once
def test_a_plain_export_is_not_swapped_in(server, drafter, tmp_path):
    with pytest.raises(WrongShape, match="its method is eagle3, and the server's is draftloop"):
        server.client.load(write_export(drafter, tmp_path / "plain"), "plain")


@pytest.mark.parametrize("server", ["crowded", "sampled-drafts"], indirect=True)
def test_sampled_text_has_the_targets_distribution(server, exports, target_folder, samples):
    """Each token's rank under the target, made continuous, must be uniform."""
    from transformers import AutoModelForCausalLM

    server.client.load(exports[1], "trained")
    prompt, temperature = samples[0].text, 0.5
    with ThreadPoolExecutor(16) as pool:
        answers = list(
            pool.map(lambda x: ask(server, prompt, 24, temperature=temperature, seed=x), range(16))
        )
    assert per_step([steps for _, steps in answers]) > 1.2
    texts = torch.tensor([prompt + tokens for tokens, _ in answers])
    model = AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.float32)
    with torch.no_grad():
        shares = (model(texts).logits[:, len(prompt) - 1 : -1] / temperature).softmax(2)
    own = shares.gather(2, texts[:, len(prompt) :, None])
    noise = torch.rand(own.shape, generator=torch.Generator().manual_seed(0))
    ranks = (shares * (shares > own)).sum(2, keepdim=True) + noise * own
    assert chisquare(ranks.histc(8, 0, 1).double()).pvalue > 1e-3


def test_what_it_cannot_honour_is_refused_at_the_start(
    start_vllm, exports, drafter, target_folder, tmp_path
):
    refusals = {
        "use_local_argmax_reduction": copying(exports[0], use_local_argmax_reduction=True),
        "has no copy head": copying(write_export(drafter, tmp_path / "plain")),
    }
    for reason, arguments in refusals.items():
        with pytest.raises(CannotCopy, match=f"{reason}.*export champion DIR --format vllm"):
            start_vllm(target_folder, *arguments)
    with pytest.raises(CannotCopy, match=r"this is 0\.37\.0.*--format vllm"):
        start_vllm(target_folder, *copying(exports[0]), env={"PRETENDED_VERSION": "0.37.0"})
