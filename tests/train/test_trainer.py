from itertools import islice

import pytest
import torch

from draftloop.config import TrainingConfig
from draftloop.drafters.tree import Budget
from draftloop.engine.replay import replay, tokens_per_step
from draftloop.errors import UserError
from draftloop.registry.checkpoint import load_drafter
from draftloop.train.shampoo import root_by_eigenvectors, root_by_products
from draftloop.train.trainer import Trainer, drafter_kind


def test_training_raises_acceptance_on_unseen_answers(target, samples, checkpoint):
    scores = []
    untrained = Trainer(target, samples[8:], TrainingConfig()).drafter
    for drafter in (untrained, load_drafter(checkpoint, target)):
        drafter.pack(target.kernels)
        scores.append(
            tokens_per_step([replay(drafter, sample, Budget(5)) for sample in samples[:8]])
        )
    assert scores[1] > 1.3 * scores[0]


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(target, samples, tmp_path):
    config = TrainingConfig(epochs=3, batch_size=3)
    unbroken, stopped, resumed = (Trainer(target, samples[:16], config) for _ in range(3))
    list(unbroken.run())
    list(islice(stopped.run(), 8))
    stopped.save(tmp_path / "state")
    resumed.restore(tmp_path / "state")
    assert len(list(resumed.run())) == 18 - 8
    torch.testing.assert_close(resumed.drafter.state_dict(), unbroken.drafter.state_dict())


def test_divergence_stops_the_run_and_names_the_cure(target, samples):
    trainer = Trainer(target, samples[:8], TrainingConfig())
    trainer.drafter.fuse.fc.weight.data.fill_(float("inf"))
    with pytest.raises(UserError, match="learning_rate"):
        list(trainer.run())


def test_a_diverged_run_is_not_saved(target, samples, tmp_path):
    trainer = Trainer(target, samples[:8], TrainingConfig())
    trainer.drafter.fuse.fc.weight.data.fill_(float("inf"))
    next(steps := trainer.run())
    with pytest.raises(UserError, match="diverged"):
        trainer.save(tmp_path / "state")
    steps.close()
    assert not (tmp_path / "state").exists()


def test_each_step_is_reported_once_after_the_next_is_launched_or_before_a_save(
    target, samples, tmp_path
):
    trainer, reports = Trainer(target, samples[:8], TrainingConfig(steps=4)), []
    for _ in trainer.run(lambda step, metrics: reports.append((step, trainer.step))):
        if trainer.step == 2:
            trainer.save(tmp_path / "state")
    assert reports == [(1, 2), (2, 2), (3, 4), (4, 4)]


@pytest.mark.parametrize(("size", "rank"), [(16, 64), (256, 1), (256, 40)])
def test_shampoos_root_is_the_same_by_products_as_by_eigenvectors(size, rank):
    gradients = torch.randn(3, size, rank, generator=torch.Generator().manual_seed(0))
    gradients *= torch.tensor([1e-6, 1, 1e3])[:, None, None]
    covariance = gradients @ gradients.mT
    wanted, found = root_by_eigenvectors(covariance), root_by_products(covariance)
    assert ((found - wanted).norm(dim=(1, 2)) < 2e-3 * wanted.norm(dim=(1, 2))).all()
    assert root_by_products(0 * covariance).isfinite().all()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"kind": "lookup"}, "Use eagle3"), ({"options": {"depth": 2}}, "training.options.depth")],
)
def test_a_wrong_recipe_is_refused(settings, cause):
    with pytest.raises(UserError, match=cause):
        drafter_kind(TrainingConfig(**settings))


@pytest.mark.parametrize(
    ("stated", "hidden", "rate"), [(None, 576, 3e-3), (None, 3500, 5e-4), (0.01, 3500, 0.01)]
)
def test_a_wider_target_gets_a_lower_rate_unless_one_is_stated(stated, hidden, rate):
    assert TrainingConfig(learning_rate=stated).rate_for(hidden) == pytest.approx(rate)
