"""The plugin in the real vLLM, which is started once for each layout."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx2
import pytest
import torch

from draftloop.backends.replies import Generated
from draftloop.backends.slot import DrafterSlot
from draftloop.backends.upstream import NoDrafter, SwapFailed
from draftloop.backends.vllm import DRAFTER_PATH
from tests import tiny
from tests.backends.test_plugin_checks import bad_uploads, put
from tests.exports import altered, chain_drafter, write_export
from tests.fake_upstream import FakeUpstream
from tests.processes import wait_until
from tests.vllm.server import drafting, running

pytestmark = pytest.mark.vllm

FAILING_GAIN = 12288.0  # see cpu/faults.py


class Layout(NamedTuple):
    method: str
    arguments: tuple = ()
    shared_head: bool = False


LAYOUTS = {
    "eagle3": Layout("eagle3", ("--block-size", 32)),  # so that short prompts are cached
    "dflash": Layout("dflash"),
    # LoRA makes vLLM reload layer by layer, and wraps the target's modules.
    "lora": Layout("eagle3", ("--enable-lora",), shared_head=True),
    "tensor-parallel": Layout("dflash", ("--tensor-parallel-size", 2), shared_head=True),
    "data-parallel": Layout("eagle3", ("--data-parallel-size", 2, "--api-server-count", 2)),
}
once = pytest.mark.parametrize("name", ["eagle3"], indirect=True)


@pytest.fixture(scope="module", params=LAYOUTS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def exports(name, family, target, tmp_path_factory):
    """A blank export and a trained one."""
    layout, folder = LAYOUTS[name], tmp_path_factory.mktemp(name)
    pair = [write_export(family.load(layout.method), folder / str(x), blank=x) for x in (1, 0)]
    if not layout.shared_head:
        return pair
    whole = {"lm_head.weight": target.head_weight, "d2t": None, "t2d": None}
    return [
        altered(x, x.with_suffix(".whole"), lambda _: whole, draft_vocab_size=target.shape.vocab)
        for x in pair
    ]


@pytest.fixture(scope="module")
def server(name, exports, target_folder, tmp_path_factory):
    layout = LAYOUTS[name]
    first = shutil.copytree(exports[0], tmp_path_factory.mktemp("first") / "export")
    with running(target_folder, *drafting(first, layout.method), *layout.arguments) as server:
        assert server.client.drafter().label is None
        (first / "model.safetensors").unlink()  # no swap or rollback may depend on it
        yield server


@pytest.fixture
def http(server):
    headers = {"Authorization": f"Bearer {server.key}"}
    with httpx2.Client(base_url=server.url, headers=headers, trust_env=False, timeout=120) as http:
        yield http


@pytest.fixture
def measure(server, samples):
    """Checks the text of some prompts against our engine's, and returns their tokens per step."""

    def answer(sample):
        prompt, generated = list(sample.text[: sample.prompt_length]), Generated()
        body = {"prompt": prompt, "max_tokens": 24, "temperature": 0, "ignore_eos": True}
        # A prefix that was cached would keep the KV of the drafter before.
        body |= {"return_token_ids": True, "cache_salt": str(time.time_ns())}
        server.client.dialect.read(server.client.completion(body), generated)
        assert prompt + generated.text()[1] == list(sample.text[: len(prompt) + 24])
        return generated.acceptance

    def tokens_per_step():
        with ThreadPoolExecutor(4) as pool:
            counts = list(pool.map(answer, samples[8:12]))
        return 1 + sum(x.accepted for x in counts) / sum(x.steps for x in counts)

    return tokens_per_step


def test_a_swap_gives_the_new_drafters_acceptance_and_keeps_the_text(
    name, server, exports, measure, target, samples
):
    client, (blank, trained) = server.client, exports
    slot, own = client.drafter(), DrafterSlot.of_export(blank, 3)
    assert (slot.method, slot.draft_tokens, slot.taps) == (own.method, 3, own.taps)
    assert ("lm_head.weight" in slot.shared) == LAYOUTS[name].shared_head
    before = measure()
    client.load(trained, "trained")
    assert {client.drafter().label for _ in range(4)} == {"trained"}
    after = measure()
    print(f"{name}: {before:.2f} tokens per step, then {after:.2f}")
    drafter = chain_drafter(trained, target)
    prompts = [sample.text[: sample.prompt_length] for sample in samples[8:12]]
    ours = tiny.run(target, prompts, tiny.greedy(24), drafter, budget=3, branches=1)
    expected = 1 + sum(sum(x.accepted) for x in ours) / sum(x.steps for x in ours)
    print(f"On our engine: {expected:.2f}")
    assert before < after == pytest.approx(expected, rel=0.05)
    client.load(blank, "blank")
    assert measure() == before


def test_a_swap_that_fails_on_one_rank_is_undone_on_all(server, exports, measure, tmp_path):
    def ruined(tensors):
        zeros = {name: x * 0 for name, x in tensors.items() if "proj" in name}
        return zeros | {"norm.weight": torch.full_like(tensors["norm.weight"], FAILING_GAIN)}

    server.client.load(exports[1], "trained")
    before = measure()
    with pytest.raises(SwapFailed, match=r"the device is full\. The old drafter is still"):
        server.client.load(altered(exports[1], tmp_path / "x", ruined), "ruined")
    assert server.client.drafter().label == "trained"
    assert measure() == before


def test_the_targets_embedding_and_head_are_never_written(
    server, exports, measure, target, tmp_path
):
    client = server.client
    tables = {"embed_tokens.weight": target.embedding, "lm_head.weight": target.head_weight}
    shared = {name: tables[name].float() for name in client.drafter().shared}
    for name, table in shared.items():
        with pytest.raises(SwapFailed, match=f"{name} is its own"):
            client.load(altered(exports[1], tmp_path / name, lambda _, x={name: -table}: x), "own")
    rough = {name: x + 0.08 * x.std() * torch.randn_like(x) for name, x in shared.items()}
    client.load(altered(exports[1], tmp_path / "copy", lambda _: rough), "copy")
    assert measure() > 1


@once
def test_a_request_that_spans_swaps_keeps_its_text(server, exports, samples):
    sample, swaps = samples[8], 0
    prompt = list(sample.text[: sample.prompt_length])
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.client.complete, prompt, tiny.greedy(40))
        while not answer.done():
            server.client.load(exports[swaps % 2], str(swaps := swaps + 1), reset_cache=swaps == 2)
    assert swaps > 2
    assert prompt + answer.result() == list(sample.text)


@once
def test_a_reset_rids_the_prefix_cache_of_the_old_drafters_kv(server, exports, samples, tmp_path):
    def accepted():
        body = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}
        prompts = [(sample.text * 3)[:130] for sample in samples[8:12]]
        replies = [server.client.completion(body | {"prompt": prompt}) for prompt in prompts]
        return [x["metrics"]["speculative_decoding"]["per_step_accepted"] for x in replies]

    client, key = server.client, "midlayer.self_attn.v_proj.weight"
    client.load(exports[1], "trained", reset_cache=True)
    fresh = accepted()
    other = altered(exports[1], tmp_path / "other", lambda x: {key: -10 * x[key]})
    client.load(other, "other", reset_cache=True)
    accepted()
    client.load(exports[1], "trained")
    stale = accepted()
    print("Drafts accepted with fresh and stale KV:", *(sum(map(sum, x)) for x in (fresh, stale)))
    assert stale != fresh
    client.load(exports[1], "trained", reset_cache=True)
    assert accepted() == fresh


@once
def test_bad_uploads_are_refused_and_the_old_drafter_goes_on(server, http, exports, measure):
    server.client.load(exports[1], "trained")
    before = measure()
    for reason, body in bad_uploads(exports[0]).items():
        response = put(http, body)
        assert response.status_code in (400, 413)
        assert reason in response.json()["error"]["message"]
    assert put(http, (exports[0] / "model.safetensors").read_bytes(), "0" * 64).status_code == 400
    assert server.client.drafter().label == "trained"
    assert measure() == before


@once
def test_the_key_guards_the_route_and_development_routes_stay_off(server, http, exports):
    label = server.client.drafter().label
    assert http.post("/collective_rpc", json={"method": "x"}).status_code == 404
    http.headers["Authorization"] = "Bearer wrong"
    assert http.get(DRAFTER_PATH).status_code == 401
    del http.headers["Authorization"]
    assert put(http, (exports[0] / "model.safetensors").read_bytes()).status_code == 401
    assert server.client.drafter().label == label


@once
def test_the_counters_add_up_what_the_replies_report(server):
    client, generated = server.client, Generated()
    before = client.counters()
    client.dialect.read(client.completion({"prompt": "a", "max_tokens": 9}), generated)
    added = wait_until(lambda: (x := client.counters().since(before)).requests and x)
    told = generated.acceptance
    assert (added.drafts, added.draft_tokens, added.accepted, added.requests) == (
        *(told.steps, told.drafted, told.accepted),
        1,
    )


def fields(value, path=""):
    """Every path in a JSON value, with the type that it leads to."""
    if isinstance(value, dict):
        return {x for key, part in value.items() for x in fields(part, f"{path}.{key}")}
    if isinstance(value, list):
        return {x for part in value for x in fields(part, f"{path}[]")}
    return {(path, type(value).__name__)}


@once
def test_the_fake_says_nothing_that_vllm_does_not_and_hiding_restores_a_reply(
    server, http, exports, target_folder
):
    def replies(client, path, body):
        parts = client.post(path, json=body).raise_for_status().text.split("\n\n")
        return [json.loads(part.removeprefix("data: ")) for part in parts if "{" in part]

    server.client.load(exports[0], "blank")
    dialect = server.client.dialect
    requests = {
        "/v1/completions": {"prompt": "u:the owl\na:"},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "the owl"}]},
    }
    with (
        FakeUpstream(target_folder, exports[0], real=True) as fake,
        httpx2.Client(base_url=fake.url, trust_env=False) as to_fake,
    ):
        for path, request in requests.items():
            for stream in (False, True):
                body = request | {"stream": stream, "max_tokens": 6, "temperature": 0}
                added = dialect.extra_fields(body, "chat" in path)
                real, faked = (replies(x, path, body | added) for x in (http, to_fake))
                assert fields(faked) <= fields(real)
                readings = Generated(), Generated()
                for reading, parts in zip(readings, (real, faked), strict=True):
                    for part in parts:
                        dialect.read(part, reading)
                assert readings[0].text() == readings[1].text() is not None
                assert readings[0].acceptance.per_step == readings[1].acceptance.per_step
                shown = [part for part in real if dialect.hide(part, added)]
                # A stream's fingerprint is on its last chunk, and is lost with the usage chunk.
                lost = {("[].system_fingerprint", "str")} if stream else set()
                assert fields(shown) | lost == fields(replies(http, path, body))


def test_a_server_with_no_drafter_says_so(start_vllm, target_folder):
    with pytest.raises(NoDrafter, match="no --speculative-config"):
        start_vllm(target_folder).client.drafter()
