"""A run may end with an average of its weights, or with the best ones."""

from itertools import islice

import pytest
import torch

from draftloop.config import TrainingConfig
from draftloop.drafters.tree import Budget
from draftloop.engine.replay import replay, tokens_per_step
from draftloop.errors import UserError
from draftloop.registry.checkpoint import load_drafter
from draftloop.train.trainer import Trainer
from draftloop.train.zero import read_deepspeed_config


def test_an_average_over_the_whole_run_is_the_mean_of_its_steps(target, samples):
    plain = Trainer(target, samples[:8], TrainingConfig(steps=5))
    seen = [plain.drafter.fuse.fc.weight.detach().clone() for _ in plain.run()]
    averaged = Trainer(target, samples[:8], TrainingConfig(steps=5, average=1))
    list(averaged.run())
    torch.testing.assert_close(averaged.drafter.fuse.fc.weight, torch.stack(seen).mean(0))


def test_answers_set_aside_are_never_trained_on(target, samples):
    trainer = Trainer(target, samples[:10], TrainingConfig(validation=3, epochs=2))
    assert sorted(at for batch in trainer.batches() for at in batch) == sorted([*range(3, 10)] * 2)


def test_a_run_that_does_harm_stops_after_an_epoch_and_ends_as_it_began(
    target, samples, checkpoint
):
    config = TrainingConfig(validation=4, epochs=9, learning_rate=1.0)
    trainer = Trainer(target, samples[:16], config, load_drafter(checkpoint, target))
    before = {name: x.clone() for name, x in trainer.drafter.state_dict().items()}
    assert len(list(trainer.run())) == trainer.steps == 3
    torch.testing.assert_close(trainer.drafter.state_dict(), before)


def test_a_run_that_learns_goes_on_and_keeps_what_it_learned(target, samples):
    scores, config = [], TrainingConfig(validation=4, epochs=2)
    trained, untrained = (Trainer(target, samples, config) for _ in range(2))
    assert len(list(trained.run())) > len(samples) / config.batch_size
    for drafter in trained.drafter, untrained.drafter:
        drafter.pack(target.kernels)
        scores.append(tokens_per_step([replay(drafter, x, Budget(11)) for x in samples[:4]]))
    assert scores[0] > scores[1]


def test_a_resumed_run_selects_the_weights_of_an_unbroken_one(target, samples, tmp_path):
    config = TrainingConfig(epochs=3, validation=2, average=0.5)
    unbroken, stopped, resumed = (Trainer(target, samples[:14], config) for _ in range(3))
    list(unbroken.run())
    list(islice(stopped.run(), 2))
    stopped.save(tmp_path / "state")
    resumed.restore(tmp_path / "state")
    list(resumed.run())
    torch.testing.assert_close(resumed.drafter.state_dict(), unbroken.drafter.state_dict())


@pytest.mark.parametrize("name", ["average", "validation"])
def test_deepspeed_refuses_it_by_name(name):
    with pytest.raises(UserError, match=f"training.{name}"):
        read_deepspeed_config(TrainingConfig(deepspeed="training/zero1.json", **{name: 1}))
