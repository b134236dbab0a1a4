"""Checkpoints in every layout that transformers saves or loads, beside transformers."""

import json
import random
import shutil
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from draftloop.errors import UserError
from draftloop.models.decoder import EMBEDDING, HEAD
from draftloop.models.source import Source
from tests import tiny

INDEX = "model.safetensors.index.json"
PROMPT = list(range(60, 70))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def take_tensors(folder):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def write(path, tensors, **options):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".bin":
        torch.save(tensors, path, **options)
    else:
        save_file({name: x.clone() for name, x in tensors.items()}, path)


def write_shards(folder, tensors, pattern="model-{:05}-of-00002.safetensors", index=INDEX):
    places = {name: pattern.format(1 + at % 2) for at, name in enumerate(tensors)}
    for shard in set(places.values()):
        write(folder / shard, {name: x for name, x in tensors.items() if places[name] == shard})
    if index:
        (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def store(folder, files, tensors):
    """Every decoy holds other values under the same names. Returns the variant, if any."""
    decoy = {name: x.flip(0) for name, x in tensors.items()}
    match files:
        case "one file":
            write(folder / "model.safetensors", tensors)
            write(folder / "consolidated.safetensors", decoy)
            write(folder / "model_old.safetensors", decoy)
            write(folder / "pytorch_model.bin", decoy)
        case "one file, and an old index":
            write(folder / "model.safetensors", tensors)
            write_shards(folder, decoy)
        case "shards, and old ones":
            write_shards(folder, tensors)
            write_shards(folder, decoy, "model-{:05}-of-00003.safetensors", None)
            (folder / "model-00003-of-00003.safetensors").write_text("half a download")
        case "shards in a subfolder":
            write_shards(folder, tensors, "parts/weights[{}].safetensors")
        case "shards that overlap":
            write_shards(folder, tensors)
            first = folder / "model-00001-of-00002.safetensors"
            write(first, decoy | {name: x.clone() for name, x in load_file(first).items()})
        case "a file that the config names":
            write(folder / "tuned.safetensors", tensors)
            write(folder / "model.safetensors", decoy)
            edit_config(folder, transformers_weights="tuned.safetensors")
        case "an index that the config names":
            write_shards(folder, tensors, "tuned-{}.safetensors", "tuned.safetensors.index.json")
            write_shards(folder, decoy)
            edit_config(folder, transformers_weights="tuned.safetensors.index.json")
        case "a pickle":
            write(folder / "pytorch_model.bin", tensors)
        case "a pickle from before torch 1.6":
            write(folder / "pytorch_model.bin", tensors, _use_new_zipfile_serialization=False)
        case "pickled shards":
            write_shards(folder, tensors, "pytorch_model-{}.bin", "pytorch_model.bin.index.json")
        case "a variant":
            write(folder / "model.ema.safetensors", tensors)
            return "ema"
        case _:
            options = BY_TRANSFORMERS[files]
            write(folder / "model.safetensors", tensors)
            model = AutoModelForCausalLM.from_pretrained(folder)
            (folder / "model.safetensors").unlink()
            model.save_pretrained(folder, **options)
            return options.get("variant")
    return None


def arrange(head, keys, tensors):
    """The tensors as they are stored, from those of an untied model."""
    table = tensors[EMBEDDING] = tensors[EMBEDDING] / 4  # or a tied model only repeats itself
    match head:
        case "tied, stored as the embedding":
            del tensors[HEAD]
        case "tied, stored as the head":
            tensors[HEAD] = tensors.pop(EMBEDDING)
        case "tied, stored twice":
            tensors[HEAD] = table
    match keys:
        case "of a base model":
            return {name.removeprefix("model."): x for name, x in tensors.items()}
        case "of a wrapped model":
            return {f"model.{name}": x for name, x in tensors.items()}
        case "with unused ones":
            unused = "model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight"
            return tensors | {name: torch.ones(8) for name in unused}
    return tensors


BY_TRANSFORMERS = {
    "save_pretrained": {},
    "save_pretrained, in shards": {"max_shard_size": "20KB"},
    "save_pretrained, a sharded variant": {"max_shard_size": "20KB", "variant": "fp16"},
}
FILES = [
    "one file",
    "one file, and an old index",
    "shards, and old ones",
    "shards in a subfolder",
    "shards that overlap",
    "a file that the config names",
    "an index that the config names",
    "a pickle",
    "a pickle from before torch 1.6",
    "pickled shards",
    "a variant",
    *BY_TRANSFORMERS,
]
HEADS = [
    "untied",
    "tied, stored as the embedding",
    "tied, stored as the head",
    "tied, stored twice",
    "tied, but trained apart",
]
KEYS = ["as usual", "of a base model", "of a wrapped model", "with unused ones"]
TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
MODELS = {
    "llama": {},
    "llama, biases": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"kind": "mistral", "sliding_window": 6},
    "qwen2": {"kind": "qwen2"},
    "qwen3": {"kind": "qwen3"},
    "granite": {"kind": "granite", "logits_scaling": 2.0},
    "gelu, through transformers": {"hidden_act": "gelu"},
}


class Layout(NamedTuple):
    files: str
    head: str
    keys: str
    model: str
    types: list  # each tensor has one of them
    stated_type: str | None


def draw_layouts(seed):
    """Every way to store the files with every way to store the head. The rest is drawn."""
    draw = random.Random(seed)
    for files in FILES:
        for head in HEADS:
            types = draw.sample(TYPES, draw.choice([1, 1, 2]))
            stated = draw.choice([None, "bfloat16", "float32"])
            yield Layout(files, head, draw.choice(KEYS), draw.choice([*MODELS]), types, stated)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {
        name: tiny.write_target(
            tmp_path_factory.mktemp("original"), dtype=torch.float32, num_hidden_layers=2, **options
        )
        for name, options in MODELS.items()
    }


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals["llama"], tmp_path / "model")


@torch.no_grad()
def assert_same_answer(folder, variant=None, tuned=False):
    target = tiny.load(folder, tuned=tuned)
    [ours] = tiny.run(target, [PROMPT], tiny.greedy(4, logprobs=0), kv_gib=0.001)
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, variant=variant)
    logits = theirs(torch.tensor([ours.text[:-1]])).logits[0, len(PROMPT) - 1 :]
    logprobs, tokens = logits.log_softmax(1).max(1)
    assert ours.text[len(PROMPT) :] == tokens.tolist()
    found = torch.tensor([entry.logprob for entry in ours.logprobs])
    torch.testing.assert_close(found, logprobs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("layout", [*draw_layouts(0)], ids=lambda x: "; ".join(x[:4]))
def test_a_checkpoint_gives_the_tokens_that_transformers_gives(originals, tmp_path, layout):
    folder, draw = shutil.copytree(originals[layout.model], tmp_path / "model"), random.Random(0)
    edit_config(folder, tie_word_embeddings=layout.head != "untied", dtype=layout.stated_type)
    tensors = {name: x.to(draw.choice(layout.types)) for name, x in take_tensors(folder).items()}
    variant = store(folder, layout.files, arrange(layout.head, layout.keys, tensors))
    assert_same_answer(folder, variant)


def test_no_matrix_is_rounded_to_suit_the_tuned_kernels(folder):
    tensors = take_tensors(folder)
    write(
        folder / "model.safetensors",
        tensors | {x: tensors[x].bfloat16() for x in (EMBEDDING, HEAD)},
    )
    assert_same_answer(folder, tuned=True)


@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_a_model_that_was_saved_without_its_head_is_tied_again(tmp_path, kind):
    tiny.write_target(tmp_path, kind=kind, num_hidden_layers=2, tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).model.save_pretrained(
        tmp_path / "base"
    )
    shutil.copytree(tmp_path / "base", tmp_path, dirs_exist_ok=True)
    assert_same_answer(tmp_path)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {"sliding_window": 3}),  # neither architecture has a window
        ("granite", {"sliding_window": 3}),
        ("mistral", {"sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]}),
        ("mixtral", {"output_router_logits": True}),
        ("llama", {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    ],
)
def test_a_setting_that_another_tool_left_means_what_it_means_to_transformers(
    tmp_path, kind, config
):
    edit_config(tiny.write_target(tmp_path, kind=kind, num_hidden_layers=2), **config)
    assert_same_answer(tmp_path)


class Mischief:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickles_code_is_not_run(folder):
    torch.save(take_tensors(folder) | {"x": Mischief(folder / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="something other than tensors"):
        Source(str(folder))
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("files", "config", "cause"),
    [
        ({"model-00002-of-00002.safetensors": None}, {}, "00002-of-00002.*is missing"),
        ({INDEX: None}, {}, "shards.*but no index"),
        ({INDEX: "{}"}, {}, "index.*is damaged"),
        ({INDEX: '{"weight_map": {"a": "../b.safetensors"}}'}, {}, "outside its folder"),
        ({INDEX: None, "model.a.safetensors": "", "model.b.safetensors": ""}, {}, "variants"),
        ({"shard-00001-model-00001-of-00001.safetensors": ""}, {}, "distributed checkpoint"),
        ({"adapter_config.json": "{}", "adapter_model.safetensors": ""}, {}, "PEFT adapter"),
        ({"adapter_config.json": "{}", "config.json": None}, {}, "PEFT adapter"),
        ({"config.json": None}, {}, "no config.json"),
        ({}, {"transformers_weights": "tuned.safetensors"}, "tuned.safetensors.*is missing"),
        ({}, {"is_causal": False}, "is_causal"),
        ({}, {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_whole_is_refused_with_the_cause(
    folder, files, config, cause
):
    write_shards(folder, take_tensors(folder))
    edit_config(folder, **config)
    for name, text in files.items():
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        Source(str(folder))


def test_an_untied_model_with_no_head_is_refused_and_not_given_a_random_one(folder):
    write(folder / "model.safetensors", arrange(HEADS[1], "as usual", take_tensors(folder)))
    with pytest.raises(UserError, match=r"lm_head\.weight, and tie_word_embeddings is false"):
        Source(str(folder))


def fingerprint(original, folder, head, keys="as usual", files="a pickle"):
    shutil.copytree(original, folder)
    edit_config(folder, tie_word_embeddings=head != "untied")
    store(folder, files, arrange(head, keys, take_tensors(folder)))
    return Source(str(folder)).fingerprint


def test_the_fingerprint_follows_the_weights_that_run_however_they_are_stored(originals, tmp_path):
    layouts = zip(HEADS * 3, KEYS[:3] * 5, FILES[:11], strict=False)
    found = {True: set(), False: set()}
    for at, layout in enumerate(layouts):
        tied = layout[0].startswith("tied, stored")
        found[tied].add(fingerprint(originals["llama"], tmp_path / str(at), *layout))
    assert len(found[True]) == len(found[False]) == 1
    assert found[True] != found[False]


def test_a_head_that_differs_in_one_row_is_used_and_changes_the_fingerprint(folder):
    edit_config(folder, tie_word_embeddings=True)
    tensors = arrange("tied, stored twice", "as usual", take_tensors(folder))
    write(folder / "model.safetensors", tensors)
    tied = Source(str(folder))
    assert tied.ties_head
    before = tied.fingerprint
    tensors[HEAD] = tensors[HEAD].index_fill(0, torch.tensor(1), 2.0)
    write(folder / "model.safetensors", tensors)
    assert not Source(str(folder)).ties_head
    assert Source(str(folder)).fingerprint != before


@pytest.mark.parametrize(
    ("model", "head", "keys", "beside", "released"),
    [
        ("llama", "untied", "with unused ones", False, "e3da89c4bb3729ac0d1fc01d42f18ad8"),
        (
            "llama",
            "tied, stored as the embedding",
            "as usual",
            True,
            "96b029f8135d3244f8cbd37f10f92e13",
        ),
        ("qwen3", "tied, stored twice", "as usual", False, "d4e823c5bdc8a36049c08dccad4a27e3"),
        (
            "granite",
            "tied, stored as the head",
            "as usual",
            False,
            "0df6ece66132c36ca7705aeb1a100afa",
        ),
    ],
)
def test_a_fingerprint_that_stored_drafters_hold_does_not_change(
    originals, tmp_path, model, head, keys, beside, released
):
    folder = shutil.copytree(originals[model], tmp_path / "model")
    edit_config(folder, tie_word_embeddings=head != "untied")
    write_shards(folder, arrange(head, keys, take_tensors(folder)))
    if beside:
        write(folder / "model_mtp.safetensors", {"mtp.weight": torch.ones(4)})
    assert Source(str(folder)).fingerprint == released
