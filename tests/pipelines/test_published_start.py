"""A distillation that starts from a published model never ends below it."""

import pytest

from draftloop.config import TrainingConfig
from draftloop.data.samples import Samples, write_samples
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.drafters.tree import Budget
from draftloop.engine.replay import replay, tokens_per_step
from draftloop.pipelines.verdict import score_and_gate, undo_training
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.registry.portable import import_drafter
from draftloop.train.trainer import Trainer


def acceptance(drafter, samples, budget):
    drafter.pack(drafter.target.kernels)
    return tokens_per_step([replay(drafter, sample, Budget(budget)) for sample in samples])


@pytest.fixture
def judge(config, target, samples, tmp_path):
    """Saves a drafter, and gives its verdict on four answers."""
    write_samples(tmp_path / "held_out", samples[:4])
    held_out = Samples([(tmp_path / "held_out", row) for row in range(4)])
    taps = Eagle3.taps_for(target.shape, Eagle3.Config())

    def judged(drafter):
        save_drafter(drafter, tmp_path / "candidate")
        return score_and_gate(config, tmp_path / "candidate", held_out, taps, None)

    return judged


@pytest.mark.parametrize("kind", ["lm", "lm+lookup"])
def test_a_model_that_training_harmed_is_kept_as_published(
    judge, family, target, target_folder, tmp_path, kind
):
    options, own = {"model": str(target_folder)}, family.samples(())
    options = {"first": options} if "+" in kind else options
    recipe = TrainingConfig(kind=kind, options=options, steps=4, learning_rate=20.0)
    list((trainer := Trainer(target, own[8:10], recipe)).run())
    verdict = judge(trainer.drafter)
    harmed = acceptance(load_drafter(tmp_path / "candidate", target), own[:4], verdict.budget)
    assert verdict.as_published
    undo_training(tmp_path / "candidate", target)
    kept = acceptance(load_drafter(tmp_path / "candidate", target), own[:4], verdict.budget)
    assert harmed < kept == pytest.approx(tokens_per_step(verdict.answers), rel=0.02)


def test_a_distillation_starts_as_good_as_the_published_model(family, target, target_folder):
    own = family.samples(())
    recipe = TrainingConfig(kind="lm", options={"model": str(target_folder)})
    start = Trainer(target, own[8:9], recipe).drafter
    published, _ = import_drafter(str(target_folder), target)
    assert acceptance(start, own[:4], 5) == pytest.approx(acceptance(published, own[:4], 5), 0.02)


def test_a_model_that_training_improved_stays_trained(judge, family):
    assert not judge(family.load("lm:existing")).as_published
