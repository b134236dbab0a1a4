"""Hidden states from an extracting vLLM, and the files that they come in."""

import os
import re
import shlex
from contextlib import closing

import pytest
import torch

from draftloop.backends import extractor
from draftloop.backends.extractor import Extractor, start_command
from draftloop.backends.upstream import UpstreamError
from draftloop.cluster.placement import refusal_in
from draftloop.data.hidden_states import hidden_states, within
from draftloop.data.traces import Trace
from draftloop.engine.config import EngineConfig
from draftloop.errors import UserError
from tests import tiny
from tests.fake_extractor import FakeExtractor
from tests.fake_upstream import FakeUpstream
from tests.quantized import quantized_copy

TEXTS = [([*range(10, 40)], 20), ([*range(10, 30), 7, 8], 1), ([3, 4], 1)]
TAPS = 2, 3, 4


@pytest.fixture
def fake(target_folder, tmp_path):
    with FakeExtractor(target_folder, (*TAPS, 7), tmp_path / "shared") as server:
        yield server


@pytest.mark.parametrize(("kind", "taps"), [("llama", (1, 3)), ("gemma2", (1, 4))])
def test_it_gives_the_samples_that_our_engine_gives_and_leaves_no_file(tmp_path, kind, taps):
    folder = tiny.write_target(tmp_path / "model", kind=kind, num_hidden_layers=4)
    with FakeExtractor(folder, (1, 2, 3, 4), tmp_path / "shared") as fake:
        found = []
        for url in None, fake.url:
            states = hidden_states(tiny.load(folder, tuned=False), EngineConfig(), url, taps)
            with closing(states):
                found.append(list(states.samples(TEXTS)))
    for ours, theirs in zip(*found, strict=True):
        assert (ours.text, ours.prompt_length) == (theirs.text, theirs.prompt_length)
        torch.testing.assert_close(theirs.taps, ours.taps, atol=1e-3, rtol=0.01)
        torch.testing.assert_close(theirs.hidden, ours.hidden, atol=1e-3, rtol=0.01)
    assert not list(fake.folder.iterdir())
    assert len({seen.body["cache_salt"] for seen in fake.seen}) == len(fake.seen)


@pytest.mark.parametrize(
    ("layers", "stated", "cause"),
    [
        (
            (1, 3, 4, 7),
            (1, 3, 4, 7),
            r"layers \[1, 3, 4, 7\], and the drafter needs \[2, 3, 4, 7\]",
        ),
        ((2, 3, 4), None, r"extracts 3 layers, and the drafter needs \[2, 3, 4, 7\]"),
        ((2, 3, 4), (2, 3, 4, 7), "extracts 3 layers, and its name is layers-2-3-4-7"),
        ((2, 3, 4, 5), None, "its last layer id is not 7"),
    ],
)
def test_other_layers_are_named_with_the_right_command(fake, target, layers, stated, cause):
    fake.layers, fake.stated = layers, stated
    with pytest.raises(UpstreamError, match=cause) as refusal:
        Extractor(fake.url, target, TAPS)
    assert str(refusal.value).endswith(start_command(target.source, TAPS))
    assert refusal_in(refusal.exconly()) == str(refusal.value)  # as from a Ray worker


def test_one_that_does_not_state_its_layers_is_used_with_a_warning(fake, target, caplog):
    fake.stated = None
    Extractor(fake.url, target, TAPS).close()
    assert "add layers-2-3-4-7 to its --served-model-name" in caplog.text


def test_an_ordinary_server_is_no_extractor(target):
    with FakeUpstream(target.source.name) as fake, pytest.raises(UserError, match="not extract"):
        Extractor(fake.url, target, TAPS)


def test_the_command_is_printed_when_an_extractor_is_needed(target_folder, tmp_path):
    target = tiny.load(quantized_copy(target_folder, tmp_path / "awq", "awq"))
    with pytest.raises(UserError, match=r"quantized \(awq\).*--extractor") as refusal:
        hidden_states(target, EngineConfig(), None, TAPS)
    words = shlex.split(str(refusal.value).splitlines()[-1])
    assert '_layer_ids": [2, 3, 4, 7]' in words[words.index("--speculative-config") + 1]


@pytest.mark.parametrize("name", ["model.safetensors", f"cmpl-draftloop-{'0' * 32}-0.safetensors"])
def test_a_file_that_is_not_the_requests_own_is_never_touched(fake, target, name):
    fake.path = fake.folder / name
    for path in fake.path, fake.folder / f"{name}.lock":
        path.write_text("the user's")
    with pytest.raises(UserError, match="not this request's"):
        Extractor(fake.url, target, TAPS)
    assert fake.path.read_text() == "the user's"


def test_a_folder_that_is_not_shared_is_named_before_any_users_text_is_sent(
    fake, target, monkeypatch
):
    monkeypatch.setattr(extractor, "APPEAR_SECONDS", 0)
    fake._write_late = lambda path, content: None
    with pytest.raises(UserError, match=f"{re.escape(str(fake.folder))}, where .* cannot read"):
        Extractor(fake.url, target, TAPS)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: {"hidden_states": x["hidden_states"][1:]}, "of shape"),
        (lambda x: {"hidden_states": x["hidden_states"] / 0}, "overflow"),
        (lambda x: {"token_ids": x["token_ids"] + 1}, "other than the prompt's"),
    ],
)
def test_a_wrong_file_is_refused_and_deleted(fake, target, change, cause):
    with closing(Extractor(fake.url, target, TAPS)) as states:
        fake.change = lambda tensors: tensors | change(tensors)
        with pytest.raises(UserError, match=cause):
            states.sample(*TEXTS[0])
    assert not list(fake.folder.iterdir())


def test_what_a_killed_run_left_is_deleted_and_nothing_else(fake, target):
    ours = "cmpl-draftloop-{}-0-12345678.safetensors".format
    abandoned, in_use = [ours("a" * 32), ours("a" * 32) + ".lock"], ours("b" * 32)
    others = ["cmpl-1234-0-12345678.safetensors", "cmpl-draftloop-notes.txt"]
    for name in *abandoned, *others, in_use:
        (fake.folder / name).touch()
        os.utime(fake.folder / name, None if name == in_use else (0, 0))
    Extractor(fake.url, target, TAPS).close()
    assert {path.name for path in fake.folder.iterdir()} == {*others, in_use}


@pytest.mark.parametrize(
    ("length", "prompt", "kept", "kept_prompt"),
    [
        (8, 5, range(8), 5),
        (20, 3, range(10), 3),
        (40, 30, range(25, 35), 5),
        (32, 30, range(22, 32), 8),
    ],
)
def test_a_text_beyond_the_context_keeps_the_answers_start(length, prompt, kept, kept_prompt):
    assert within(Trace([*range(length)], prompt, "{}", "default"), 10) == ([*kept], kept_prompt)
