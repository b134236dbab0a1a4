"""What the plugin's route refuses. The fake runs the plugin's own code for it."""

import hashlib
import pickle
from contextlib import contextmanager
from dataclasses import replace

import httpx2
import pytest
import torch
from draftloop_vllm.checks import Refusal, check_upload
from draftloop_vllm.routes import PATH, Access
from safetensors.torch import load_file, save

from draftloop.backends.upstream import WrongKey, connect
from tests.fake_upstream import FakeUpstream


def bad_uploads(export):
    """Bodies, by words of the reason for which each is refused."""
    tensors = load_file(export / "model.safetensors")
    fc, d2t, first = tensors["fc.weight"], tensors["d2t"], torch.tensor([0])

    def changed(changes):
        return save({name: x.clone() for name, x in (tensors | changes).items() if x is not None})

    twice = (d2t + torch.arange(len(d2t)))[1].item()
    return {
        "is not a safetensors file": pickle.dumps({"fc.weight": [1.0]}),
        "not a safetensors": changed({})[:-1],
        "lacks fc.weight": changed({"fc.weight": None}),
        "has no 'layers.9.x'": changed({"layers.9.x": fc}),
        "under two names": changed({"model.fc.weight": fc}),
        "fc.weight is [1, ": changed({"fc.weight": fc[:1]}),
        "embed_tokens.weight is [": changed({"embed_tokens.weight": fc}),
        "fc.weight is torch.int8": changed({"fc.weight": fc.to(torch.int8)}),
        "fc.weight is not finite": changed({"fc.weight": fc.index_fill(1, first, torch.nan)}),
        "is not finite": changed({"fc.weight": fc.index_fill(1, first, -torch.inf)}),
        "d2t is torch.float32": changed({"d2t": d2t.float()}),
        "outside the target's": changed({"d2t": d2t + 259}),
        "a token outside": changed({"d2t": d2t.index_fill(0, first, -1)}),
        "a token twice": changed({"d2t": d2t.index_fill(0, first, twice)}),
        "exceeds": bytes(2**21),
    }


def put(http, body, sha256=None, label="bad"):
    query = {"label": label, "sha256": sha256 or hashlib.sha256(body).hexdigest()}
    return http.put(PATH, params=query, content=body)


@contextmanager
def serving(export, **switches):
    fake = FakeUpstream("tiny", export)
    vars(fake).update(switches)
    with fake, httpx2.Client(base_url=fake.url, trust_env=False) as http:
        yield fake, http


def test_a_bad_upload_is_refused_with_its_reason_before_any_swap(blank):
    good = (blank / "model.safetensors").read_bytes()
    with serving(blank) as (fake, http):
        for reason, body in bad_uploads(blank).items():
            response = put(http, body)
            assert response.status_code == (413 if reason == "exceeds" else 400)
            assert reason in response.json()["error"]["message"]
        assert "sha256" in put(http, good, "0" * 64).text
        assert put(http, iter([bytes(2**20)] * 2), "0").status_code == 413  # of unstated length
        for label in ("", "two\nlines", "x" * 201):
            assert put(http, good, label=label).status_code == 400
        assert fake.swaps == []
        assert put(http, good, label="good").json()["label"] == "good"


def test_a_weight_must_be_finite_in_the_servers_own_type(blank):
    tensors = load_file(blank / "model.safetensors")
    body = save(tensors | {"fc.weight": torch.full(tensors["fc.weight"].shape, 1e6)})
    slot, digest = FakeUpstream("tiny", blank).first_slot(), hashlib.sha256(body).hexdigest()
    check_upload(slot, body, digest)
    with pytest.raises(Refusal, match="not finite in float16"):
        check_upload(replace(slot, dtype="float16"), body, digest)


def test_an_open_server_with_no_key_lets_nobody_swap(blank):
    with serving(blank, access=Access(None, guarded=False)) as (fake, http):
        assert put(http, (blank / "model.safetensors").read_bytes()).status_code == 403
        with connect(fake.url) as client, pytest.raises(WrongKey, match="--api-key"):
            client.load(blank, "1")
        assert fake.swaps == []


def test_a_key_for_swaps_shuts_out_the_keys_for_inference(blank):
    with serving(blank, access=Access("swap-key", guarded=True)) as (fake, _):
        with connect(fake.url, "inference-key") as client, pytest.raises(WrongKey, match="only"):
            client.load(blank, "1")
        with connect(fake.url, "swap-key") as client:
            client.load(blank, "2")
        assert fake.swaps == ["2"]
