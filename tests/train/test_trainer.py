from itertools import islice

import pytest
import torch

from draftloop.config import TrainingConfig
from draftloop.drafters.tree import Budget
from draftloop.engine.replay import replay, tokens_per_step
from draftloop.errors import UserError
from draftloop.registry.checkpoint import load_drafter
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
