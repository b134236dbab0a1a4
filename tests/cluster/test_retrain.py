"""A retrain on two of Ray Train's workers, beside the same retrain in one process."""

import shutil
from dataclasses import replace

import pytest
import torch

from draftloop.pipelines.retrain import Retrainer
from draftloop.registry.resolve import load_version, open_target
from draftloop.train.ray_train import RayWorkers
from tests import live
from tests.pipelines.test_learning import configured
from tests.serve.running import running
from tests.stores import register

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]


def test_two_workers_continue_the_champion_as_one_process_does_and_leave_nothing(
    config, route, target, target_folder, checkpoint, tmp_path, monkeypatch
):
    settings = {"learn.focus": 0.5, "training.optimizer": "adamw", "training.learning_rate": 1e-3}
    alone = configured(config.home, target_folder, **settings)
    with running(alone) as server:
        live.crowd(server.client, server.name, 60, seed=0)
    two = {"stages.train": {"workers": 2, "cpus": 0.5}, "training.deepspeed": "training/zero2.json"}
    pair = replace(configured(config.home, target_folder, **settings | two), route="pair")
    theirs, traffic = open_target(pair)[1], config.home / "traffic"
    shutil.copytree(traffic / route.name, traffic / theirs.name)

    fit, results = RayWorkers.fit, []

    def fit_on_this_node(workers, job, on_step):  # as with a bucket
        pinned = replace(workers, on_this_node=True)
        assert pinned.have_room()
        results.append(fit(pinned, job, on_step))
        return results[-1]

    monkeypatch.setattr(RayWorkers, "fit", fit_on_this_node)
    for own, own_route in (alone, route), (pair, theirs):
        own_route.promote(register(own_route, checkpoint))
        result = Retrainer(own, target, own_route).cycle("test")
        assert (result.version, result.parent) == (2, 1)

    [trained], work = results, config.home / "work" / theirs.name / "retrain"
    assert trained.is_relative_to(work) and not work.exists()
    versions = (1, route), (2, route), (2, theirs)
    start, one, both = (dict(load_version(v, target, r).named_parameters()) for v, r in versions)
    names = [name for name in start if start[name].shape == one[name].shape]
    moved, apart = (torch.cat([(one[n] - x[n]).flatten() for n in names]) for x in (start, both))
    print(f"apart by {apart.norm() / moved.norm():.1e} of the distance moved")
    assert apart.norm() < 0.05 * moved.norm()  # checkpoints are rounded to bfloat16
