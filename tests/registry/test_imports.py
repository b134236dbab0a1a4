"""Imports compute what their authors' loaders do, and exports are what current loaders accept."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftloop.config import TrainingConfig
from draftloop.drafters.kinds import kind_named
from draftloop.drafters.trained.dflash import DFlash
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.drafters.trained.lm import LanguageModel
from draftloop.drafters.trained.medusa import Medusa
from draftloop.errors import UserError
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.registry.portable import export_drafter, import_drafter
from draftloop.train.trainer import Trainer
from tests import tiny
from tests.registry import theirs
from tests.registry.theirs import VOCAB, assert_drafts_as_it_trains, logits

FIXTURES = Path(__file__).parents[1] / "fixtures"
TAPS, SLIDING, FULL = "eagle_aux_hidden_state_layer_ids", "sliding_attention", "full_attention"
WINDOW = {"sliding_window": 6, "use_sliding_window": True, "layer_types": [SLIDING]}
DSPARK = {"architectures": ["Qwen3DSparkModel"], "markov_rank": 8}
MIXED = WINDOW | {"num_hidden_layers": 2, "layer_types": [FULL, SLIDING]}
EMBEDDING = {"embed_tokens.weight": (VOCAB, 32)}
BIASES = {f"midlayer.self_attn.{x}_proj.bias": (64 if x == "q" else 32,) for x in "qkv"}
HEAD_NORMS = {f"midlayer.self_attn.{x}_norm.weight": (16,) for x in "qk"}
YARN = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}


@pytest.fixture
def sample(samples):
    return samples[0]


@pytest.fixture
def imported(target, tmp_path_factory):
    def read(kind, fields=(), tensors=(), **more):
        folder = tmp_path_factory.mktemp("theirs") / kind
        return import_drafter(theirs.write(folder, kind, fields, tensors, **more), target)[0]

    return read


def exported(drafter, folder, format_name="vllm"):
    export_drafter(drafter, folder, format_name)
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def assert_same(ours, theirs):
    torch.testing.assert_close(torch.cat(ours), torch.cat(theirs), atol=2e-3, rtol=0)


def assert_drafts_losslessly(drafter, prompt):
    drafter.pack(drafter.target.kernels)
    [plain] = tiny.run(drafter.target, [prompt], tiny.greedy(8))
    [fast] = tiny.run(drafter.target, [prompt], tiny.greedy(8), drafter, budget=3)
    assert fast.text == plain.text
    assert fast.drafted >= 3


@pytest.mark.parametrize(
    ("kind", "fields", "tensors"),
    [
        ("dflash", {"dflash_config": {"causal": True}}, {}),
        ("dflash", MIXED, {}),
        ("dflash", WINDOW | {"speculators_model_type": "dflash"}, {}),
        ("dflash", {"dflash_config": {"use_swa": True, "swa_window_size": 5}}, {}),
        ("dflash", {"dflash_config": {"attention_value_scale": 3.0}}, {}),
        ("dflash", {"logit_scale": 0.5} | YARN, {}),
        ("dflash", {}, EMBEDDING),
        ("dflash", {"has_own_lm_head": True}, {"lm_head.weight": (VOCAB, 32)}),
        ("eagle3", MIXED, {}),
        ("eagle3", WINDOW | {"sliding_window": 2}, {}),
        ("eagle3", {"eagle_config": {"norm_before_fc": True}}, {"input_norm.weight": (96,)}),
        ("eagle3", {"model_type": "qwen2"}, BIASES),
        ("eagle3", {"model_type": "qwen3"}, HEAD_NORMS),
        ("eagle3", {"logit_scale": 2, "norm_output": True} | YARN, {}),
        ("eagle3", {"draft_vocab_size": VOCAB}, {"t2d": torch.zeros(VOCAB, dtype=torch.bool)}),
        ("eagle3", {}, EMBEDDING),
        (
            "eagle3",
            {"hidden_size": 16, "target_hidden_size": 32},
            {"embed_tokens.weight": (VOCAB, 16)},
        ),
    ],
)
def test_a_setting_holds_in_drafting_training_storage_and_export(
    imported, target, sample, kind, fields, tensors, tmp_path
):
    drafter = imported(kind, fields, tensors)
    ours, plain = logits(drafter, sample), logits(imported(kind), sample)
    assert ours[1].shape != plain[1].shape or (ours[1] - plain[1]).abs().max() > 0.02
    assert_drafts_as_it_trains(drafter, sample)

    save_drafter(drafter, tmp_path / "stored", exact=True)
    stored = load_drafter(tmp_path / "stored", target)
    assert_same(ours, logits(stored.continued(replace(stored.config, vocab_size=1), []), sample))
    export_drafter(stored, tmp_path / "again", "vllm")
    back, notes = import_drafter(str(tmp_path / "again"), target)
    assert_same(ours, logits(back, sample))
    assert not any("unknown" in note for note in notes)
    assert_drafts_losslessly(stored, sample.text)


@pytest.mark.parametrize(
    ("fields", "windows", "causal"),
    [
        ({"dflash_config": {"causal": True}}, (0, 0), (0, 1)),
        ({"dflash_config": {"causal_head": True}}, (0, 0), (0, 1)),
        ({"dflash_config": {"causal": True}, "is_causal": False}, (0, 0), ()),
        (MIXED, (0, 6), (1,)),
        (MIXED | {"dflash_config": {"causal": False, "swa_window_size": 9}}, (0, 9), ()),
        ({"dflash_config": {"use_swa": True}, "sliding_window": 7}, (7, 7), ()),
        (MIXED | {"layer_types": None, "max_window_layers": 1}, (0, 6), (1,)),
    ],
)
def test_dflash_has_the_windows_and_causal_layers_that_vllm_gives_it(
    imported, fields, windows, causal, tmp_path
):
    drafter = imported("dflash", fields | {"num_hidden_layers": 2})
    assert (drafter.shape.windows, drafter.config.causal_layers) == (windows, causal)
    config, _ = exported(drafter, tmp_path / "out")
    assert config["dflash_config"].get("causal") == {0: False, 1: None, 2: True}[len(causal)]
    assert config["dflash_config"].get("causal_head", False) == (len(causal) == 2)


@pytest.mark.parametrize(("kind", "oldest"), [("dflash", [-4, -3, -2]), ("eagle3", [-6, -5, -4])])
def test_a_window_ends_at_each_draft_as_in_the_engines(imported, sample, kind, oldest):
    """`oldest` is the first hidden state that each depth sees, counted from the newest token."""
    drafter, row = imported(kind, WINDOW), 20
    before, seen = logits(drafter, sample), [[], [], []]
    for offset in range(-8, 0):
        taps = sample.taps.clone()
        taps[sample.prompt_length + row + offset] *= -1
        for depth, after in enumerate(logits(drafter, replace(sample, taps=taps))):
            if not torch.equal(after[row], before[depth][row]):
                seen[depth].append(offset)
    # EAGLE's deeper rows also inherit what the root saw, through its output.
    assert [own[0] for own in seen] == (oldest if kind == "dflash" else oldest[:1] * 3)


@pytest.mark.parametrize(
    "fields",
    [
        {"architectures": ["LlamaForCausalLM"]},
        {"architectures": None, "model_type": None},
        {"architectures": ["Qwen2ForCausalLMEagle3"], "model_type": "qwen2"},
        {"model_type": "qwen3", "head_dim": None},
        {"model_type": "of_their_own"},
        {TAPS: None, "eagle_config": {"layer_ids": [2, 3, 4], "use_aux_hidden_state": True}},
    ],
)
def test_an_eagle3_is_known_by_its_tensors(imported, sample, fields):
    assert_same(logits(imported("eagle3", fields), sample), logits(imported("eagle3"), sample))


def test_a_dflash_is_known_by_its_tensors_and_takes_its_authors_defaults(imported):
    nested = {"target_layer_ids": None, "mask_token_id": None, "mask_token": "<end>"}
    fields = {"architectures": ["Qwen3ForCausalLM"], "model_type": "llama", "num_hidden_layers": 2}
    drafter = imported("dflash", fields | {"dflash_config": nested}, taps=2)
    assert (drafter.kind, drafter.taps, drafter.config.mask_token) == ("dflash", (2, 5), tiny.END)


@pytest.mark.parametrize(("kind", "fields"), [("dflash", {}), ("eagle3", {"norm_output": True})])
def test_logit_scale_scales_the_logits_at_every_depth(imported, sample, kind, fields):
    plain = logits(imported(kind, fields), sample)
    assert_same(logits(imported(kind, fields | {"logit_scale": 3}), sample), [3 * x for x in plain])


@pytest.mark.parametrize(
    ("kind", "fields", "tensors", "cause"),
    [
        ("dflash", {"dflash_config": {"loop_twice": False}}, {}, "dflash_config.loop_twice"),
        ("dflash", {"dflash_config": {"sample_from_anchor": True}}, {}, "sample_from_anchor"),
        ("dflash", {"dflash_config": {"projector_type": "domino"}}, {}, "projector_type"),
        ("dflash", {"dflash_config": {"final_logit_softcapping": 30}}, {}, "softcapping is 30"),
        ("dflash", {"dflash_config": {"num_target_layers": 9}}, {}, "num_target_layers is 9"),
        ("dflash", {"dflash_config": {"target_layer_ids": [3, 1, 2]}}, {}, "does not ascend"),
        ("dflash", {"is_neox_style": False}, {}, "is_neox_style"),
        ("dflash", {"layer_types": [SLIDING]}, {}, "no sliding_window"),
        ("dflash", {"layer_types": ["linear_attention"]}, {}, "linear_attention"),
        ("dflash", {"quantization_config": {"quant_method": "fp8"}}, {}, "quantization_config"),
        ("dflash", DSPARK | {"markov_head_type": "rnn"}, {}, "markov_head_type is 'rnn'"),
        ("dflash", DSPARK, {}, "no markov_head.markov_w1.weight"),
        ("dflash", {}, {"markov_head.weight": (4, 4)}, "unknown markov_head"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state"),
        ("eagle3", {"eagle_config": {"extra_norm": True}}, {}, "eagle_config.extra_norm"),
        ("eagle3", {"norm_before_fc": True, "fc_norm": True}, {}, "both norm_before_fc and"),
        ("eagle3", {"transformer_layer_config": {"eagle_config": {"x": 1}}}, {}, "eagle_config.x"),
        ("eagle3", {"num_aux_hidden_states": 4}, {}, "num_aux_hidden_states is 4"),
        ("eagle3", {"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ("eagle3", {"rope_parameters": {"partial_rotary_factor": 0.5}}, {}, "partial_rotary"),
        ("eagle3", {"target_hidden_size": 64}, {}, "target_hidden_size is 64"),
        ("eagle3", {"speculators_model_type": "mtp"}, {}, "speculators_model_type is mtp"),
        ("eagle3", {}, {"layers.0.hidden_norm.weight": (32,)}, "two names for one weight"),
    ],
)
def test_what_we_cannot_compute_is_refused_by_name(imported, kind, fields, tensors, cause):
    with pytest.raises(UserError, match=cause):
        imported(kind, fields, tensors)


def test_an_unknown_setting_outside_the_methods_own_section_is_reported(target, tmp_path):
    folder = theirs.write(tmp_path / "d", "eagle3", {"num_experts": 8, "use_cache": True})
    assert import_drafter(folder, target)[1][-1].endswith("were not used: num_experts.")


def test_a_shard_of_an_earlier_save_is_passed_over(imported, target, sample, tmp_path):
    folder = theirs.write(tmp_path / "d", "eagle3")
    save_file({"norm.weight": torch.zeros(32)}, f"{folder}/model-00002-of-00002.safetensors")
    assert_same(
        logits(import_drafter(folder, target)[0], sample), logits(imported("eagle3"), sample)
    )


def test_an_own_embedding_outlives_training_and_is_exported_as_it_came(
    imported, target, samples, tmp_path
):
    table = target.embedding.half() + 0.01
    start = imported("eagle3", {}, {"embed_tokens.weight": table})
    trainer = Trainer(target, samples[:2], TrainingConfig(steps=1), start)
    list(trainer.run())
    assert torch.equal(trainer.drafter.embed([7]), table[[7]].float())
    for name in ("vllm", "speculators"):
        assert torch.equal(exported(start, tmp_path / name, name)[1]["embed_tokens.weight"], table)
    with pytest.raises(UserError, match="embed_tokens"):  # SGLang would use the target's
        exported(start, tmp_path / "sglang", "sglang")
    copy = {"embed_tokens.weight": target.embedding.half()}
    assert "own_embedding" not in imported("eagle3", {}, copy).tensors()


def test_the_original_medusa_is_read(target, tmp_path):
    tensors = {f"{n}.0.linear.weight": (32, 32) for n in range(2)}
    tensors |= {f"{n}.0.linear.bias": (32,) for n in range(2)}
    tensors |= {f"{n}.1.weight": (VOCAB, 32) for n in range(2)}
    folder = theirs.save(tmp_path / "d", {"medusa_num_heads": 2, "medusa_num_layers": 1}, tensors)
    stored = {name: x.float() for name, x in load_file(f"{folder}/model.safetensors").items()}
    x = torch.randn(3, 32)
    inner = x + torch.nn.functional.silu(
        x @ stored["1.0.linear.weight"].T + stored["1.0.linear.bias"]
    )
    head = import_drafter(folder, target)[0].head.blocks[1]
    assert_same([head.logits(head.features(x))], [inner @ stored["1.1.weight"].T])


# Language models


def small_model(folder, added=(), **settings):
    tiny.write_target(folder, seed=4, **{"num_hidden_layers": 2} | settings)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(added), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def assert_transformers_agrees(folder, drafter, sample):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    wanted = model(torch.tensor([sample.text[:-1]])).logits[0, sample.prompt_length :]
    assert_same(logits(drafter, sample), [wanted[:, drafter.vocabulary]])


@pytest.mark.parametrize(
    "settings",
    [
        {"kind": "mistral", "sliding_window": 6},
        {"kind": "qwen2", **MIXED},
        {"mlp_bias": True, "attention_bias": True, **YARN},
    ],
)
def test_a_language_model_gives_transformers_logits_past_its_window_and_when_exported(
    target, sample, settings, tmp_path
):
    drafter, _ = import_drafter(folder := small_model(tmp_path / "lm", **settings), target)
    assert_transformers_agrees(folder, drafter, sample)
    assert_drafts_as_it_trains(drafter, sample)
    shutil.rmtree(folder)
    export_drafter(drafter, tmp_path / "again", "vllm")
    assert_transformers_agrees(tmp_path / "again", drafter, sample)
    assert_drafts_losslessly(drafter, sample.text)


def test_a_model_cut_from_the_target_keeps_the_windows_of_its_layers(tmp_path):
    types = {"num_hidden_layers": 3, "layer_types": [FULL, FULL, SLIDING]}
    target = tiny.load(tiny.write_target(tmp_path, kind="qwen3", **MIXED | types))
    assert LanguageModel(target).shape.windows == (0, 6)


@pytest.mark.parametrize(
    ("targets", "own", "size"),
    [(["<a>", "<b>"], [], 257), ([], ["<a>", "<b>", "<c>"], 272), (["<a>"], ["<b>"], 258)],
)
def test_a_language_model_may_differ_in_its_special_tokens_and_size(targets, own, size, tmp_path):
    target = tiny.load(small_model(tmp_path / "target", targets))
    drafter, _ = import_drafter(small_model(tmp_path / "lm", own, vocab_size=size), target)
    assert drafter.vocabulary[-1] == min(size, VOCAB) - 1
    config, tensors = exported(drafter, tmp_path / "again")
    assert config["vocab_size"] == len(tensors["lm_head.weight"]) == VOCAB  # as vLLM demands
    assert_drafts_losslessly(drafter, [5, 257, 6, 258])


# Exports


@pytest.mark.parametrize("format_name", ["vllm", "sglang", "speculators"])
def test_an_eagle3_with_the_whole_vocabulary_has_no_map(target, format_name, tmp_path):
    config, tensors = exported(Eagle3(target), tmp_path / "out", format_name)
    assert config["draft_vocab_size"] == VOCAB
    assert not {"d2t", "t2d"} & tensors.keys()


def test_the_speculators_layout_counts_its_taps_where_vllm_looks(target, tmp_path):
    config, _ = exported(Eagle3(target, Eagle3.Config(taps=(2, 5))), tmp_path / "o", "speculators")
    assert config["transformer_layer_config"]["num_aux_hidden_states"] == 2


@pytest.mark.parametrize(
    ("family_name", "kind", "taps", "cause"),
    [
        ("qwen2", DFlash, (2, 3), "dflash on a qwen2 target"),
        ("gemma2", Eagle3, (2, 3, 4), "eagle3 on a gemma2 target"),
        ("llama", Eagle3, (2, 3, 7), "from 0 to 6"),
        ("llama", DFlash, (0, 3), "from 1 to 6"),
    ],
)
def test_sglang_is_refused_hidden_states_that_it_cannot_collect(
    family_name, kind, taps, cause, tmp_path
):
    target = tiny.load(tiny.write_target(tmp_path / "target", kind=family_name))
    drafter = kind(target, kind.Config(taps=taps))
    with pytest.raises(UserError, match=cause):
        export_drafter(drafter, tmp_path / "out", "sglang")
    command = export_drafter(drafter, tmp_path / "out", "vllm").command
    assert ("--model-impl transformers" in command) == (family_name == "gemma2")


def test_an_eagle3_whose_heads_no_llama_config_can_state_is_refused(tmp_path):
    target = tiny.load(tiny.write_target(tmp_path / "t", kind="qwen3", num_attention_heads=6))
    with pytest.raises(UserError, match="6 heads in 32"):
        export_drafter(Eagle3(target), tmp_path / "out", "vllm")


def test_medusa_has_every_row_for_vllm_and_still_its_own_best_token(target, samples, tmp_path):
    drafter = Medusa.untrained(target, Medusa.Config(vocab_size=20), samples)
    assert "0.32 is the last" in export_drafter(drafter, tmp_path / "out", "vllm").notes[0]
    rows, x = (
        load_file(tmp_path / "out/model.safetensors")["lm_heads.0.weight"],
        torch.randn(99, 32),
    )
    best = drafter.vocabulary[drafter.head.lm_heads()[0](x).argmax(1)]
    assert (len(rows), (x @ rows.float().T).argmax(1).tolist()) == (VOCAB, best.tolist())


# What releases stored


@pytest.mark.parametrize(
    "folder", sorted(FIXTURES.glob("imports-*/*/")), ids=lambda x: x.parent.name + x.name
)
def test_a_stored_import_gives_the_logits_that_it_gave_and_drafts_past_its_window(
    target, sample, folder
):
    drafter = load_drafter(folder, target)
    text, taps = list(range(40, 46)), torch.arange(480.0).sin().view(5, 3, 32).bfloat16()
    short = replace(sample, text=text, prompt_length=2, taps=taps, hidden=sample.hidden[:4])
    wanted = json.loads((folder.parent / "logits.json").read_text())[folder.name]
    assert logits(drafter, short)[0][-1, :8].tolist() == pytest.approx(wanted, abs=1e-3)
    assert_drafts_losslessly(drafter, sample.text)


def test_a_checkpoint_keeps_the_older_format_unless_it_needs_the_newer(imported, target, tmp_path):
    def saved(drafter):
        save_drafter(drafter, tmp_path)
        return json.loads((tmp_path / "config.json").read_text())

    older = json.loads((FIXTURES / "imports-1/eagle3/config.json").read_text())
    hybrid = saved(kind_named("eagle3+lookup")(target))
    assert (hybrid["draftloop_format"], [*hybrid["options"]["first"]]) == (1, [*older["options"]])
    assert saved(imported("eagle3", {}, EMBEDDING))["draftloop_format"] == 2
