"""A checkpoint has format 1 exactly if the release that reads only that format can load it."""

import json

import pytest

from draftloop.drafters.kinds import kind_named
from draftloop.registry.checkpoint import load_drafter, save_drafter

# The options of each kind in that release, which refuses any other.
TRAINED = "vocab_size vocab_coverage loss unroll_decay teacher_temperature min_gain pace "
COPYING = TRAINED + "copy longest_match "
OPTIONS = {
    "eagle3": COPYING + "taps layers mlp_ratio unroll feature_noise feature_loss shape tap_norm "
    "norm_before_residual norm_output",
    "dflash": COPYING + "taps layers mlp_ratio block_size mask_token correction_rank confidence "
    "shape causal_layers",
    "medusa": TRAINED + "heads layers",
    "hydra": COPYING + "heads mlp_ratio",
    "kangaroo": COPYING + "exit_layer mlp_ratio",
    "lm": COPYING + "model layers parallel shape tied",
    "lookup": "longest_match",
    "suffix": "longest_match max_tokens",
    "recycle": "top_tokens max_entries",
    "lookahead": "window ngram",
}
MAY_BE_NULL = {"taps", "shape", "mask_token", "model"}


def manifest_of(target, folder, name, options):
    kind = kind_named(name)
    save_drafter(kind(target, kind.Config.checked(options)), folder)
    assert load_drafter(folder, target).kind == name
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", OPTIONS)
def test_a_checkpoint_with_nothing_new_is_one_that_the_older_release_reads(target, tmp_path, name):
    alone = manifest_of(target, tmp_path, name, {})
    pair = manifest_of(target, tmp_path, f"medusa+{name}", {})
    assert alone["draftloop_format"] == pair["draftloop_format"] == 1
    for options in alone["options"], pair["options"]["second"]:
        assert options.keys() == set(OPTIONS[name].split())
        assert {key for key, value in options.items() if value is None} <= MAY_BE_NULL


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("eagle3", {"window": 9}),
        ("eagle3", {"branch_weight": 0}),
        ("dflash", {"passes": 2}),
        ("medusa", {"ngram": 3}),
        ("hydra", {"short_range": 2}),
        ("kangaroo", {"deeper_exits": [3]}),
        ("gumiho", {}),
        ("ppd", {}),
        ("medusa+sparse", {}),
        ("lookup+medusa", {"second": {"adapter": True}}),
    ],
)
def test_a_newer_kind_or_option_is_stored_in_format_2(target, tmp_path, name, options):
    assert manifest_of(target, tmp_path, name, options)["draftloop_format"] == 2
