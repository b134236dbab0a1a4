"""Exports and imports. `make test` installs the real speculators, for the tests that need it."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config

from draftloop.errors import UserError
from draftloop.pipelines.import_drafter import register_imported
from draftloop.registry.portable import export_drafter, import_drafter
from draftloop.registry.portable.fitting import BARE
from draftloop.registry.resolve import load_version, resolve_drafter
from draftloop.train.trainer import Trainer
from tests import tiny
from tests.processes import draftloop
from tests.registry.theirs import assert_drafts_as_it_trains
from tests.train.logits import logits_of, outputs_of

pytestmark = pytest.mark.xdist_group("family")
PEERS = Path(sys.prefix) / "peers"
KEYS = dict.fromkeys(("dflash", "dspark"), "aux_hidden_state_layer_ids")
KEYS["eagle3"] = "eagle_aux_hidden_state_layer_ids"


def bare(drafter):
    """A DFlash without what every export leaves out."""
    copy = type(drafter)(drafter.target, replace(drafter.config, **BARE["dflash"]))
    copy.load_tensors({name: drafter.tensors()[name] for name in copy.tensors()})
    return copy


@torch.no_grad()
def our_logits(drafter, family):
    """By depth, over the draft vocabulary, and with no copying."""
    sample = family.samples(drafter.taps)[0]
    if drafter.kind == "medusa":
        return [x[:, drafter.vocabulary] for x in logits_of(drafter, sample)]
    if drafter.kind == "dflash":
        drafter = bare(drafter)
    return [drafter.head.logits(drafter.head.norm(x)) for x in outputs_of(drafter, sample)]


def assert_same(ours, theirs):
    assert min(float(x.std()) for x in ours) > 0.05
    for own, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(own, other, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def speculators():
    if not PEERS.exists():
        pytest.skip("speculators is not installed: run make test")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(PEERS)])
        import speculators

        yield speculators


@torch.no_grad()
def their_logits(speculators, folder, drafter, family):
    model = speculators.SpeculatorModel.from_pretrained(str(folder), dtype=torch.float32).eval()
    model.config.transformer_layer_config._attn_implementation = "eager"
    reloaded = type(model)(model.config).eval()  # flex attention would need a compiler
    reloaded.load_state_dict(model.state_dict())
    sample, seen = family.samples(drafter.taps)[0], []
    reloaded.lm_head.register_forward_hook(lambda _, inputs, logits: seen.append(logits[0]))
    taps, text, first = sample.taps.flatten(1).float()[None], sample.text, sample.prompt_length
    documents = torch.zeros(taps.shape[:2], dtype=torch.long)
    if drafter.kind == "eagle3":
        reloaded(taps, torch.tensor([text[1:]]), documents)
        return [x[first - 1 :][: len(sample.hidden) - 1 - depth] for depth, x in enumerate(seen)]
    size, anchors = drafter.config.block_size, 20
    wanted = torch.zeros_like(documents)
    wanted[0, first : first + anchors] = 1
    arguments = taps, torch.tensor([text[:-1]]), wanted, taps[..., :32], documents
    if drafter.config.correction_rank:
        logits, claims, places = dspark_results(speculators, reloaded, arguments, anchors)
    else:
        _, logits, _, _, places = reloaded._backbone_forward(*arguments, max_anchors=anchors)

    def by_depth(x):
        blocks = x[0].unflatten(0, (anchors, size))[places[::size].argsort()]
        return list(blocks[:, not model.config.sample_from_anchor :].unbind(1))

    if drafter.config.confidence:
        hidden = [drafter.head.norm(x[:anchors]) for x in outputs_of(drafter, sample)]
        assert_same([drafter.confidence_head(x)[:, 0] for x in hidden], by_depth(claims))
    return by_depth(logits)


def dspark_results(speculators, model, arguments, anchors):
    """The logits and confidences that its own `forward` gives to its loss, and their positions."""
    found, backbone = [], model._backbone_forward

    def noting(*inputs, **options):
        found.extend(results := backbone(*inputs, **options))
        return results

    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        patch.setattr(model, "_backbone_forward", noting)
        patch.setattr(speculators.models.dspark.core, "compute_metrics", lambda *x, **_: (x, {}))
        _, (logits, _, claims, *_), _ = model(*arguments, max_anchors=anchors)
    return logits, claims, found[-1]


def assert_speculators_agrees(speculators, folder, drafter, family):
    theirs = their_logits(speculators, folder, drafter, family)
    assert_same(
        [x[: len(y)] for x, y in zip(our_logits(drafter, family), theirs, strict=True)], theirs
    )


@pytest.mark.parametrize("name", ["eagle3", "eagle3:deep", "dflash", "dflash:dspark"])
def test_speculators_loads_our_export_and_gives_our_logits(speculators, family, name, tmp_path):
    export_drafter(drafter := family.load(name), tmp_path / "out", "speculators")
    if name == "eagle3:deep":  # speculators keeps a window where the drafts begin
        drafter.config = replace(drafter.config, rooted_window=True)
    assert_speculators_agrees(speculators, tmp_path / "out", drafter, family)


@pytest.mark.parametrize(
    ("kind", "layers", "options"),
    [
        ("eagle3", LlamaConfig, {"norm_before_residual": True}),
        (
            "eagle3",
            Qwen3Config,
            {"norm_before_residual": False, "fc_norm": True, "norm_output": True},
        ),
        ("eagle3", LlamaConfig, {"norm_before_residual": False, "norm_before_fc": True}),
        ("dflash", Qwen3Config, {"block_size": 4, "mask_token_id": 257}),
        ("dflash", "sliding", {"block_size": 4, "mask_token_id": 257, "draft_vocab_size": 259}),
        ("dflash", "sliding", {"mask_token_id": 257, "sliding_window_non_causal": True}),
        ("dspark", Qwen3Config, {"block_size": 3, "mask_token_id": 257, "markov_rank": 8}),
        (
            "dspark",
            Qwen3Config,
            {"block_size": 4, "mask_token_id": 257, "markov_rank": 8, "draft_vocab_size": 259}
            | {"sample_from_anchor": False, "confidence_head_with_markov": False},
        ),
        ("eagle3", "sliding", {"norm_before_residual": False, "target_layer_ids": [1, 3]}),
    ],
)
def test_we_load_what_speculators_wrote_and_give_its_logits(
    speculators, family, config, route, kind, layers, options, tmp_path
):
    sizes = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1, "num_hidden_layers": 2}
    sizes |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    if layers == "sliding":
        layers, types = Qwen3Config, ["sliding_attention", "full_attention"]
        sizes |= {"layer_types": types, "sliding_window": 6, "use_sliding_window": True}
    torch.manual_seed(0)
    tokens = torch.arange(0, 256, 2)
    model = speculators.SpeculatorModel.registry[kind].from_training_args(
        layers(**sizes, initializer_range=0.15),
        torch.isin(torch.arange(259), tokens),
        tokens - torch.arange(128),
        **{"draft_vocab_size": 128, "ttt_steps": 3, "target_layer_ids": [1, 3, 6]} | options,
        verifier_name_or_path=config.target,
    )
    if kind == "dspark":  # these start too small to show
        torch.nn.init.normal_(model.confidence_head.proj.weight, std=10)
        torch.nn.init.normal_(model.markov_head.markov_w1.weight)
    model.save_pretrained(tmp_path / "theirs")
    imported = register_imported(config, str(tmp_path / "theirs"))
    drafter = load_version(imported.version, family.target, route)
    assert (imported.champion, drafter.taps) == (True, tuple(model.target_layer_ids))
    assert_speculators_agrees(speculators, tmp_path / "theirs", drafter, family)

    assert imported.notes == [
        f"Its taps are the boundaries {list(drafter.taps)}, from {KEYS[kind]}."
    ]
    assert_drafts_as_it_trains(drafter, family.samples(drafter.taps)[0])

    export_drafter(drafter, tmp_path / "again", "speculators")
    assert_speculators_agrees(speculators, tmp_path / "again", drafter, family)
    samples = family.samples(drafter.taps)
    trainer = Trainer(
        family.target,
        samples[:4],
        family.recipe(drafter.kind, steps=12, learning_rate=0.6),
        drafter,
    )
    losses = [metrics["loss"] for metrics in trainer.run()]
    assert losses[-1] < (0.9 if kind == "dspark" else 0.8) * losses[0]  # its tables are frozen
    served, prompt = (
        resolve_drafter("champion", family.target, route),
        tiny.encode(family.target, "a"),
    )
    assert tiny.run(family.target, [prompt], tiny.greedy(20), served, budget=5)[0].drafted > 50


@pytest.mark.parametrize(
    ("name", "format_name"),
    [
        ("eagle3", "vllm"),
        ("eagle3", "sglang"),
        ("eagle3:deep", "vllm"),
        ("dflash", "vllm"),
        ("dflash", "sglang"),
        ("dflash:causal", "vllm"),
        ("dflash:dspark", "vllm"),
        ("dflash:refined", "vllm"),
        ("medusa", "vllm"),
        ("lm", "vllm"),
        ("lm:existing", "sglang"),
    ],
)
def test_an_export_comes_back_with_the_same_logits(family, name, format_name, tmp_path):
    exported = export_drafter(ours := family.load(name), tmp_path / "out", format_name)
    assert exported.folder in exported.command
    assert any("copy" in note for note in exported.notes) == getattr(ours.config, "copy", False)
    assert any("path_width" in x for x in exported.notes) == bool(getattr(ours, "path", None))
    back, _ = import_drafter(exported.folder, family.target)
    columns = back.vocabulary.searchsorted(ours.vocabulary)
    assert_same(our_logits(ours, family), [x[:, columns] for x in our_logits(back, family)])


def test_an_export_for_the_plugin_comes_back_with_its_copy_head(family, tmp_path):
    exported = export_drafter(ours := family.load("eagle3"), tmp_path / "out", "vllm-plugin")
    assert '"method": "draftloop"' in exported.command and exported.notes == []
    assert exported.command.startswith("VLLM_PLUGINS=draftloop ")
    back, _ = import_drafter(exported.folder, family.target)
    assert back.config.copy and torch.equal(back.head.copy_head.weight, ours.head.copy_head.weight)
    for name, cause in ("eagle3:deep", "no copy head"), ("dflash", "no layout"):
        with pytest.raises(UserError, match=cause):
            export_drafter(family.load(name), tmp_path / name, "vllm-plugin")


@pytest.mark.parametrize("name", ["lm", "lm:existing"])
def test_transformers_runs_an_exported_draft_model(family, name, tmp_path):
    export_drafter(ours := family.load(name), tmp_path / "out", "vllm")
    model, sample = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32),
        family.samples(())[0],
    )
    logits = model(torch.tensor([sample.text[:-1]])).logits[0, sample.prompt_length :]
    assert_same(our_logits(ours, family), [logits[:, ours.vocabulary]])


def test_the_plain_layouts_have_the_engines_names_and_both_numberings(family, tmp_path):
    configs, names = {}, {}
    for kind in ("eagle3", "dflash", "medusa"):
        export_drafter(family.load(kind), tmp_path / kind, "sglang" if kind == "dflash" else "vllm")
        configs[kind] = json.loads((tmp_path / kind / "config.json").read_text())
        names[kind] = set(load_file(tmp_path / kind / "model.safetensors"))
    key = "eagle_aux_hidden_state_layer_ids"
    assert (configs["eagle3"][key], configs["eagle3"]["eagle_config"][key]) == (
        [2, 3, 4],
        [1, 2, 3],
    )
    assert (
        configs["eagle3"]["norm_before_residual"]
        is configs["eagle3"]["tie_word_embeddings"]
        is False
    )
    assert configs["dflash"]["dflash_config"]["target_layer_ids"] == [1, 2, 3]
    assert (len(names["eagle3"]), len(names["dflash"])) == (15, 14)
    assert {"midlayer.hidden_norm.weight", "d2t"} < names["eagle3"]
    assert {"blocks.2.layers.0.bias", "lm_heads.2.weight", "token_map"} < names["medusa"]


@pytest.mark.parametrize(
    ("name", "format_name", "cause"),
    [
        ("hydra", "vllm", "No format holds hydra"),
        ("suffix", "vllm", "No format holds suffix"),
        ("medusa", "sglang", "sglang has no layout for it. Use vllm"),
        ("medusa:amphista", "vllm", "adapter or attention_layers"),
        ("lm", "speculators", "no layout"),
        ("lm:parallel", "vllm", "option parallel"),
        ("eagle3:deep", "sglang", "option layers"),
        ("dflash:dspark", "sglang", "correction_rank or confidence or from_anchor"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(family, name, format_name, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        export_drafter(family.load(name), tmp_path / "out", format_name)
    assert list(tmp_path.iterdir()) == []


def test_an_imported_model_is_exported_after_its_folder_has_gone(family, tmp_path):
    drafter, _ = import_drafter(str(tiny.write_target(tmp_path / "small", seed=3)), family.target)
    shutil.rmtree(tmp_path / "small")
    back, _ = import_drafter(
        export_drafter(drafter, tmp_path / "out", "vllm").folder, family.target
    )
    assert_same(our_logits(drafter, family), our_logits(back, family))


def test_an_export_overwrites_nothing(family, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(UserError, match="not an empty folder"):
        export_drafter(family.load("eagle3"), tmp_path, "vllm")


TAPS = "eagle_aux_hidden_state_layer_ids"


@pytest.mark.parametrize(
    ("fields", "tensors", "cause"),
    [
        ({"hidden_size": 64}, {}, "hidden_size is 64, and the target's is 32"),
        ({"vocab_size": 300}, {}, "vocab_size is 300"),
        ({TAPS: None, "eagle_config": None}, {}, "states no taps. Pass --taps"),
        ({TAPS: [1, 2, 3]}, {}, "disagree on the taps"),
        ({TAPS: [2, 3, 9], "eagle_config": None}, {}, "from 0 to 7"),
        ({TAPS: "two"}, {}, "cannot be understood"),
        ({"architectures": ["Qwen3DSpineModel"]}, {}, "it is DSpine"),
        ({"architectures": ["LlamaForCausalLM"]}, {"midlayer.hidden_norm.weight": None}, "EAGLE-1"),
        ({"hidden_act": "gelu"}, {}, "SiLU"),
        ({}, {"fc.weight": None, "fuse.weight": torch.ones(1)}, "lacks fc.weight; .*unknown fuse"),
        ({}, {"norm.weight": torch.ones(3)}, r"norm.weight is \[3\], not \[32\]"),
        ({}, {"norm.weight": torch.full([32], torch.nan)}, "NaN"),
        ({"draft_vocab_size": 7}, {}, "draft_vocab_size is 7"),
        ({}, {"t2d": torch.ones(259, dtype=torch.bool)}, "different tokens"),
        ({}, {"d2t": None}, "lacks the tensor d2t"),
        ({}, {"embed_tokens.weight": torch.ones(300, 32)}, r"embedding is \[300, 32\]"),
    ],
)
def test_a_mismatch_is_refused_by_name(family, fields, tensors, cause, tmp_path):
    export_drafter(family.load("eagle3"), folder := tmp_path / "out", "vllm")
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    changed = {
        name: x.clone() for name, x in (load_file(weights) | tensors).items() if x is not None
    }
    save_file(changed, weights)
    with pytest.raises(UserError, match=cause):
        import_drafter(str(folder), family.target)
    if "--taps" in cause:
        assert import_drafter(str(folder), family.target, (1, 2, 5))[0].taps == (1, 2, 5)


def test_a_model_with_another_tokenizer_is_refused(family, tmp_path):
    tokenizer = tiny.write_target(tmp_path) / "tokenizer.json"
    fields = json.loads(tokenizer.read_text())
    fields["model"]["vocab"] |= {
        "a": fields["model"]["vocab"]["b"],
        "b": fields["model"]["vocab"]["a"],
    }
    tokenizer.write_text(json.dumps(fields))
    with pytest.raises(UserError, match="its tokenizer"):
        import_drafter(str(tmp_path), family.target)


def test_the_commands_export_and_then_register_beside_the_champion(config, route, family, tmp_path):
    exported = draftloop(
        "export", family.checkpoint("medusa"), tmp_path / "out", "--home", config.home
    )
    assert f"vllm serve {config.target} --speculative-config" in exported["command"]
    register_imported(config, exported["folder"])
    imported = draftloop(
        "import", exported["folder"], "--target", config.target, "--home", config.home
    )
    assert (imported["version"], imported["kind"], route.champion()) == (2, "medusa", 1)
