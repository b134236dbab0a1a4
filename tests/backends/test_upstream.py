"""The control client, against the fake."""

import json
import pickle
from contextlib import ExitStack

import httpx2
import pytest
import torch

from draftloop.backends.replies import DIALECTS, Acceptance, Generated
from draftloop.backends.upstream import (
    Connection,
    NoDrafter,
    NoPlugin,
    SwapFailed,
    Unreachable,
    UpstreamError,
    WrongKey,
    WrongModel,
    WrongShape,
    connect,
)
from draftloop.config import UPSTREAM_KEY
from draftloop.errors import RequestError, UserError
from tests import tiny
from tests.exports import altered
from tests.fake_upstream import FakeUpstream

both_engines = pytest.mark.parametrize("engine", ["vllm", "sglang"])


@pytest.fixture
def serving():
    """Starts a fake, and returns it with its client."""
    with ExitStack() as stack:

        def start(*arguments, **options):
            fake = stack.enter_context(FakeUpstream(*arguments, **options))
            return fake, stack.enter_context(connect(fake.url, fake.key))

        yield start


@both_engines
def test_a_swap_raises_acceptance_and_keeps_the_text_until_a_restart_undoes_it(
    serving, engine, target, target_folder, samples, blank, trained
):
    fake, client = serving(target_folder, blank, real=True, engine=engine, key="secret")
    assert (client.engine, client.check(str(target_folder)).context) == (engine, tiny.CONTEXT)
    slot = client.drafter()
    assert (slot.method, slot.draft_tokens, slot.label) == ("eagle3", 3, None)

    def tokens_per_step():
        before = client.counters()
        for sample in samples[8:11]:
            prompt = sample.text[: sample.prompt_length]
            assert prompt + client.complete(prompt, tiny.greedy(40)) == list(sample.text)
        added = client.counters().since(before)
        assert (added.requests, added.draft_tokens) == (3, 3 * added.drafts)
        return added.tokens_per_step

    first = tokens_per_step()
    client.load(trained, "chat/7")
    assert client.drafter().label == "chat/7"
    assert tokens_per_step() > 1.2 * first

    before = client.counters()
    fake.restart()
    assert client.drafter().label is None
    assert client.counters().since(before) is None


@both_engines
def test_a_failed_swap_keeps_the_old_label_and_does_not_block_the_next(serving, engine, blank):
    fake, client = serving("tiny", blank, engine=engine)
    client.load(blank, "1")
    fake.failing_swaps = True
    with pytest.raises(SwapFailed, match=f"{fake.url} did not load 2"):
        client.load(blank, "2")
    assert client.drafter().label == "1"
    fake.failing_swaps = False
    client.load(blank, "3")
    assert client.drafter().label == "3"


@both_engines
def test_the_prefix_cache_is_reset_at_the_first_swap_and_then_only_if_asked(serving, engine, blank):
    fake, client = serving("tiny", blank, engine=engine)
    for asked, resets in ((False, 1), (False, 1), (True, 2)):
        client.load(blank, "1", reset_cache=asked)
        assert fake.totals["cache_resets"] == resets


@both_engines
def test_an_export_that_does_not_fit_is_never_sent(serving, engine, blank, tmp_path):
    fake, client = serving("tiny", blank, engine=engine)
    faults = {
        "list of taps": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]},
        "draft vocabulary size is 7": {"draft_vocab_size": 7},
        "norm_before_residual": {"norm_before_residual": True},
        "rope_theta": {"rope_parameters": {"rope_theta": 5.0}},
        "lacks fc.weight": {"change": lambda x: {"fc.weight": None}},
        r"fc.weight is \[3, ": {"change": lambda x: {"fc.weight": x["fc.weight"][:3]}},
        "has no extra": {"change": lambda x: {"extra": torch.ones(1)}},
    }
    for at, (reason, fault) in enumerate(faults.items()):
        with pytest.raises(WrongShape, match=f"another shape than 2: .*{reason}.*Restart it"):
            client.load(altered(blank, tmp_path / str(at), **fault), "2")
    with pytest.raises(SwapFailed, match="not finite"):
        client.load(
            altered(blank, tmp_path / "x", lambda x: {"fc.weight": x["fc.weight"] / 0}), "2"
        )
    with pytest.raises(UserError, match="not an exported drafter"):
        client.load(tmp_path, "2")
    assert fake.swaps == []


def test_sglang_is_sent_nothing_that_could_reach_its_target_or_go_unused(
    serving, blank, tmp_path, monkeypatch
):
    fake, client = serving("tiny", blank, engine="sglang")
    sent, loads = [], pickle.loads
    monkeypatch.setattr(pickle, "loads", lambda x: sent.append(loads(x)) or sent[-1])
    client.load(
        altered(blank, tmp_path / "a", lambda x: {"embed_tokens.weight": torch.ones(259, 32)}), "1"
    )
    assert {name for name, _ in sent[0]} & {"embed_tokens.weight", "d2t", "fc.weight"} == {
        "fc.weight"
    }
    assert len(client.drafter().tokens) == client.drafter().vocab_size
    with pytest.raises(WrongShape, match="another draft vocabulary"):
        client.load(altered(blank, tmp_path / "b", lambda x: {"d2t": x["d2t"] * 0}), "2")
    fake.version = "0.5.9"
    with pytest.raises(NoPlugin, match="into the target"):
        client.load(blank, "2")
    assert len(fake.swaps) == 1

    tied = altered(blank, tmp_path / "c", tie_word_embeddings=True)
    with pytest.raises(NoDrafter, match="one of the target's tensors"):
        serving("tiny", tied, engine="sglang")[1].load(blank, "2")


def test_each_unusable_server_is_named_with_its_remedy(serving, monkeypatch, caplog):
    fake, client = serving("org/model", key="right-key")
    with pytest.raises(NoDrafter, match="speculative-config"):
        client.drafter()
    fake.plugin = False
    with pytest.raises(NoPlugin, match="VLLM_PLUGINS=draftloop"):
        client.drafter()
    with pytest.raises(RequestError, match="out of vocabulary"):
        client.complete([10**6], tiny.greedy(1))
    client.check("org/model")
    assert not caplog.text
    fake.version = "0.37.1"
    client.check("org/model")
    assert "vLLM 0.37.1" in caplog.text

    monkeypatch.delenv(UPSTREAM_KEY, raising=False)
    with pytest.raises(WrongKey, match=f"needs a key. Set {UPSTREAM_KEY}"):
        connect(fake.url)
    for key in ("wrong-key", "wrong\nkey"):
        monkeypatch.setenv(UPSTREAM_KEY, key)
        with pytest.raises(UserError, match=UPSTREAM_KEY) as refusal:
            connect(fake.url)
        assert "wrong" not in str(refusal.value)

    fake.stop()
    with pytest.raises(Unreachable, match=f"{fake.url} does not answer") as refusal:
        client.counters()
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)  # as Ray sends it


def test_neither_a_redirect_nor_a_proxy_variable_leads_to_another_server(serving, monkeypatch):
    other, _ = serving("other")
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, other.url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    fake, client = serving("tiny")
    assert client.check("tiny").model == "tiny"
    fake.redirect = other.url
    with pytest.raises(UpstreamError, match="redirects are not followed"):
        client.complete([1], tiny.greedy(1))
    assert other.seen == []


def test_a_model_is_known_under_an_alias_in_the_hub_cache_and_quantized(serving):
    fake, client = serving("alias")
    target = "meta-llama/Llama-3.1-8B-Instruct"
    for fake.root in (
        target,
        "/cache/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/0e9e39f",
        "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8-dynamic",
        "/models/Llama-3.1-8B-Instruct-quantized.w4a16/",
    ):
        assert client.check(target).model == "alias"
    for fake.root in ("meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-70B-Instruct-FP8"):
        with pytest.raises(WrongModel, match=f"serves alias, and the target is {target}"):
            client.check(target)


@both_engines
def test_ids_and_acceptance_are_read_and_then_hidden_from_a_client_that_did_not_ask(
    serving, engine, blank
):
    fake, _ = serving("tiny", blank, engine=engine)
    dialect = DIALECTS[engine]

    def replies(path, body):
        text = http.post(path, json=body).text
        lines = [x.removeprefix("data: ") for x in text.split("\n\n") if "{" in x]
        varying = {"id": "", "created": 0, "system_fingerprint": ""}  # the proxy moves the last
        return [json.loads(line) | varying for line in lines]

    requests = {
        "/v1/completions": {"prompt": "u:hi\na:"},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "hi"}]},
    }
    modes = {}, {"stream": True}, {"stream": True, "stream_options": {"include_usage": True}}
    with httpx2.Client(base_url=fake.url, trust_env=False) as http:
        for path, request in requests.items():
            for mode in modes:
                body, generated, shown = request | mode | {"max_tokens": 5}, Generated(), []
                added = dialect.extra_fields(body, "chat" in path)
                for reply in replies(path, body | added):
                    dialect.read(reply, generated)
                    shown += [reply] * dialect.hide(reply, added)
                assert generated.text() == (list(b"u:hi\na:"), list(b"abcde"))
                per_step = [1, 1] if engine == "vllm" else None
                assert generated.acceptance == Acceptance(2, 6, 2, per_step)
                assert shown == replies(path, body)


def test_an_answer_with_some_ids_left_out_has_no_text():
    reply = {"prompt_token_ids": [1], "choices": [{"token_ids": [2, 3]}]}
    DIALECTS["vllm"].read(reply | {"usage": {"completion_tokens": 9}}, generated := Generated())
    assert generated.text() is None


@pytest.mark.parametrize("url", ["http://127.0.0.1:80a0", "http://127.0.0.1:80000", "http://[::1"])
def test_a_mistyped_address_is_named_before_anything_is_contacted(url):
    with pytest.raises(UpstreamError, match="http://host:port") as caught:
        Connection(url, None)
    assert caught.value.url == url
