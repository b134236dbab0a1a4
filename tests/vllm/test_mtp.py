"""A real vLLM drafts with an exported MTP head as our engine does."""

from dataclasses import replace

import pytest

from draftloop.config import TrainingConfig
from draftloop.data.recorder import answer
from draftloop.drafters.tree import Budget
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.replay import replay, tokens_per_step
from draftloop.registry.portable import export_drafter, import_drafter
from draftloop.train.trainer import Trainer
from tests import tiny
from tests.drafters.mtp_heads import MTP_TARGETS, write_with_mtp
from tests.vllm.server import drafting
from tests.vllm.test_gate import counted

pytestmark = pytest.mark.vllm


def test_vllm_accepts_as_many_drafts_from_a_trained_head_as_our_engine(start_vllm, tmp_path):
    """The target has only attention layers: this vLLM lacks the gated delta layer's kernels."""
    model = MTP_TARGETS["mtp"] | {"layer_types": ["full_attention"] * 2}
    target = tiny.load(write_with_mtp(tmp_path / "target", **model))
    prompts = [tiny.encode(target, text) for text in tiny.sentences(64)]
    answers = dict(answer(Engine(target, EngineConfig()), prompts, tiny.greedy(40), (2,)))
    samples = [answers[at] for at in sorted(answers)]
    options = {"pace": 1, "copy": False, "vocab_coverage": 1}
    recipe = TrainingConfig(kind="mtp", epochs=12, learning_rate=0.02, options=options)
    list((trainer := Trainer(target, samples[8:], recipe)).run())
    export_drafter(trainer.drafter, folder := tmp_path / "export", "vllm")

    exported = import_drafter(str(folder), target)[0]
    exported.pack(target.kernels)
    exported.tree_policy = replace(exported.tree_policy, min_gain=0)
    expected = tokens_per_step([replay(exported, x, Budget(3, branches=1)) for x in samples[:8]])
    found = counted(start_vllm(target.source.name, *drafting(folder, "mtp")), samples[:8])
    print(f"mtp: our engine has {expected:.3f} tokens per step, and vLLM {found:.3f}")
    assert found > 1.3 and expected == pytest.approx(found, rel=0.05)
