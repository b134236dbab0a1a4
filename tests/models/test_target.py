import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from draftloop.config import EngineConfig
from draftloop.errors import UserError
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.pages import new_cache
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.models.text import TextStream
from tests import tiny


def read(target, tokens, taps=(), branches=()):
    cache = new_cache(target.shape, target.shape.layers, 4, target.kernels)
    text = range(len(tokens) - len(branches))
    rows = Rows.of([Segment([3, 0, 2, 1], text, branches)], target.device)
    hidden, tapped = target.decoder(target.embed(tokens), cache, rows, taps)
    return target.head(target.decoder.norm(hidden)), tapped


@pytest.mark.parametrize(
    ("tuned", "changes", "kernels"),
    [
        (True, {}, "cpu"),
        (False, {}, "reference"),
        (True, {"tie_word_embeddings": True, "num_key_value_heads": 4}, "cpu"),
        (True, {"dtype": torch.float32}, "reference"),
    ],
)
def test_logits_and_taps_equal_those_of_transformers(tmp_path, tuned, changes, kernels):
    folder = tiny.write_target(tmp_path, **changes)
    target = Target(Source(str(folder)), EngineConfig(device="cpu", tuned=tuned))
    tokens = list(range(10, 60))
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = theirs(torch.tensor([tokens]), output_hidden_states=True)
    logits, tapped = read(target, tokens, taps=(0, 2))
    assert target.kernels.name == kernels
    torch.testing.assert_close(logits, expected.logits[0], atol=2e-4, rtol=2e-4)
    for boundary in (0, 2):
        torch.testing.assert_close(tapped[boundary], expected.hidden_states[boundary][0])


def test_a_pass_stays_on_its_device_and_reads_nothing_back(target_folder):
    """The meta device refuses both a tensor from another device and a read of a value."""
    target = Target(Source(str(target_folder)), EngineConfig(device="cpu"))
    target.device = torch.device("meta")
    target.kernels = Kernels(target.device, torch.bfloat16)
    logits, _ = read(target, list(range(7)), branches=[[5], [5, 6]])
    assert (logits.device.type, logits.dtype, logits.shape) == ("meta", torch.bfloat16, (7, 259))


def test_the_fingerprint_follows_the_weights_not_the_folder(target, other_target, tmp_path):
    moved = shutil.copytree(target.source.folder, tmp_path / "moved")
    assert Source(str(moved)).fingerprint == target.source.fingerprint
    assert other_target.source.fingerprint != target.source.fingerprint


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mistral"}, "'mistral'"),
        ({"attention_bias": True}, "biases"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "rotary"),
        ({"intermediate_size": 48}, "disagree"),
        ({"num_hidden_layers": 8}, "lack"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(target_folder, tmp_path, changes, cause):
    path = shutil.copytree(target_folder, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=cause):
        Source(str(path.parent))


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
@pytest.mark.parametrize("content", ["{", "[1]"])
def test_a_damaged_settings_file_is_refused(target_folder, tmp_path, name, content):
    folder = shutil.copytree(target_folder, tmp_path / "model")
    (folder / name).write_text(content)
    with pytest.raises(UserError, match="cannot load this model"):
        Source(str(folder))


def test_truncated_weights_are_refused(target_folder, tmp_path):
    path = shutil.copytree(target_folder, tmp_path / "model") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UserError, match="damaged weights"):
        Source(str(path.parent))


@given(text=st.text(max_size=12), noise=st.lists(st.integers(0, 256), max_size=8), data=st.data())
def test_streamed_pieces_add_up_to_the_whole_text(target, text, noise, data):
    tokens = target.source.encode(text) + noise + target.source.encode(text)
    stream, pieces, rest = TextStream(target.source.decode), [], tokens
    while rest:
        size = data.draw(st.integers(1, 3))
        pieces.append(stream.push(rest[:size], last=size >= len(rest)))
        rest = rest[size:]
    assert "".join(pieces) == target.source.decode(tokens)
