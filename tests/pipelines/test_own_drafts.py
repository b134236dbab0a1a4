"""`distill.own_drafts`: a last epoch on the drafter's own rejected drafts."""

from dataclasses import replace

import pytest
import torch

from draftloop.config import TrainingConfig, load_config
from draftloop.data.samples import Samples, write_samples
from draftloop.drafters.base import Narrowed
from draftloop.errors import UserError
from draftloop.pipelines import own_drafts
from draftloop.pipelines.distill import distill
from draftloop.registry.checkpoint import load_drafter
from draftloop.train.trainer import Job, train


def test_the_last_epoch_goes_on_from_the_drafter_and_learns_from_its_drafts(
    target, samples, checkpoint, eagle3, tmp_path
):
    write_samples(tmp_path / "samples", samples[:8])
    stored = Samples([(tmp_path / "samples", row) for row in range(8)])
    first = Job(Narrowed(stored, eagle3.taps, eagle3.taps), TrainingConfig(), tmp_path / "train")
    job = own_drafts.last_epoch(target, first, checkpoint, 3)
    assert [x.text for x in job.samples] == [x.text for x in stored]
    assert [bool(x.branches) for x in job.samples] == [True] * 3 + [False] * 5
    without = replace(job, samples=stored, folder=tmp_path / "without")
    folders = checkpoint, *(train(target, x, lambda *_: None) for x in (job, without))
    start, ours, plain = (load_drafter(x, target).tensors()["fc.weight"] for x in folders)
    assert not torch.equal(ours, plain) and (ours - start).norm() < 0.1 * start.norm()


def test_its_drafts_follow_answers_that_are_trained_on(
    target, samples, checkpoint, eagle3, tmp_path
):
    write_samples(tmp_path / "samples", samples[:4])
    stored = Samples([(tmp_path / "samples", row) for row in range(4)])
    recipe = TrainingConfig(validation=2)
    first = Job(Narrowed(stored, eagle3.taps, eagle3.taps), recipe, tmp_path / "train")
    job = own_drafts.last_epoch(target, first, checkpoint, 1)
    assert [bool(x.branches) for x in job.samples] == [False, False, True, False]


@pytest.mark.parametrize(
    ("setting", "value", "words"),
    [
        ("training.kind", "medusa", "only an eagle3"),
        ("training.kind", "auto", "only an eagle3"),
        ("training.options.branch_weight", 0, "branch_weight"),
        ("training.stream_taps", True, "streamed"),
    ],
)
def test_it_is_refused_before_any_prompt_is_read(config, setting, value, words):
    settings = {"home": config.home, "target": config.target, "engine.device": "cpu"}
    with pytest.raises(UserError, match=f"distill.own_drafts: .*{words}"):
        distill(load_config([], settings | {"distill.own_drafts": 4, setting: value}))
