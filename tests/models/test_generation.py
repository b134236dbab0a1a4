"""A model's end tokens and sampling defaults."""

import json
import shutil

import pytest

from draftloop.engine.options import Sampling
from draftloop.models.source import Source
from tests.tiny import END


def source_with(target_folder, tmp_path, generation, **config):
    folder = shutil.copytree(target_folder, tmp_path / "model")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    (folder / "generation_config.json").unlink()
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return Source(str(folder))


@pytest.mark.parametrize(
    ("in_config", "generation", "ends"),
    [
        (None, None, {END}),
        (7, None, {7, END}),
        ([7, 8], {}, {7, 8, END}),
        (7, {"eos_token_id": [7, 258]}, {7, 258, END}),
        (2, {"eos_token_id": 258}, {258, END}),  # Llama's default, which is "#" in this tokenizer
        (None, {"eos_token_id": [-1, 5000]}, {END}),
    ],
)
def test_the_tokenizers_end_token_ends_an_answer_beside_the_models(
    target_folder, tmp_path, in_config, generation, ends
):
    source = source_with(target_folder, tmp_path, generation, eos_token_id=in_config)
    assert (source.end_tokens, source.end_token) == (ends, END)


STATED = {"temperature": 1.0, "top_k": 50, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("generation", "defaults"),
    [
        (None, {}),
        ({"do_sample": True, "max_length": 20, "temperature": None}, {}),
        (STATED | {"do_sample": True}, STATED),
        (
            {"max_new_tokens": 9, "presence_penalty": 1.5},
            {"max_tokens": 9, "presence_penalty": 1.5},
        ),
        ({"skip_special_tokens": False}, {"skip_special_tokens": False}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0.6}),
        ({"temperature": 0, "top_k": -1}, {"temperature": 0, "top_k": 0}),
    ],
)
def test_sampling_defaults_are_those_that_the_model_states(
    target_folder, tmp_path, generation, defaults
):
    source = source_with(target_folder, tmp_path, generation)
    assert source.generation_defaults == defaults
    Sampling.checked(source.generation_defaults)
