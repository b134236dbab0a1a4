import os
from functools import cache

import pytest
from hypothesis import settings

from draftloop.config import TrainingConfig, load_config
from draftloop.data.recorder import answer
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.registry.resolve import open_target
from draftloop.registry.store import NO_TELEMETRY
from draftloop.train.trainer import Trainer
from tests import tiny
from tests.drafters.mtp_heads import MTP_TARGETS, write_with_mtp
from tests.family import Family
from tests.stores import EmptyStore

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

# A developer's own cluster, store and home must stay out of the tests.
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "DRAFTLOOP_HOME"):
    os.environ.pop(name, None)
os.environ.update(NO_TELEMETRY)
# On the tiny target a drafter's measured time is Python's overhead, so the gate is given a cost.
os.environ["DRAFTLOOP_DRAFTING_COST"] = "0.8"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes every test that starts Ray, so that there is one cluster at a time."""
    for item in items:
        if item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture(autouse=True)
def no_hidden_drafter_failure(request, caplog):
    """The engine falls back to plain decoding, so a crash in a drafter would not show in a text."""
    yield
    if "broken_drafter" not in request.node.name:
        assert [
            r.getMessage() for r in caplog.get_records("call") if "drafter failed" in str(r.msg)
        ] == []


@pytest.fixture(autouse=True)
def usual_priority(monkeypatch):
    """A retrain lowers its priority for good, which would slow this worker's later tests."""
    monkeypatch.setattr(os, "nice", lambda increment: 0)


@pytest.fixture(scope="session")
def target_folder(tmp_path_factory):
    return tiny.write_target(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def target(target_folder):
    return Target(Source(str(target_folder)), EngineConfig(device="cpu"))


@pytest.fixture(scope="session")
def other_target(tmp_path_factory):
    folder = tiny.write_target(tmp_path_factory.mktemp("other"), seed=1)
    return Target(Source(str(folder)), EngineConfig(device="cpu"))


@pytest.fixture(scope="session")
def samples(target):
    prompts = [tiny.encode(target, text) for text in tiny.sentences(64)]
    taps = Eagle3.taps_for(target.shape, Eagle3.Config())
    answers = dict(answer(Engine(target, EngineConfig()), prompts, tiny.greedy(40), taps))
    return [answers[index] for index in range(len(prompts))]


@pytest.fixture(scope="session")
def checkpoint(target, samples, tmp_path_factory):
    """An eagle3 that has trained on all but the first eight samples."""
    config = TrainingConfig(epochs=6, learning_rate=2e-2, options={"vocab_coverage": 0.8})
    trainer = Trainer(target, samples[8:], config)
    list(trainer.run())
    folder = tmp_path_factory.mktemp("eagle3")
    save_drafter(trainer.drafter, folder)
    return folder


@pytest.fixture(scope="session")
def eagle3(checkpoint, target):
    drafter = load_drafter(checkpoint, target)
    drafter.pack(target.kernels)
    return drafter


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    return EmptyStore(tmp_path_factory.mktemp("store"))


@pytest.fixture
def config(target_folder, empty_store, tmp_path):
    """The tiny target, and a home of this test's own."""
    home = empty_store.copy_to(tmp_path / "home")
    return load_config([], {"home": home, "target": str(target_folder), "engine.device": "cpu"})


@pytest.fixture
def route(config):
    return open_target(config)[1]


@pytest.fixture(scope="session")
def family(target, samples, tmp_path_factory):
    return Family(target, samples, tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="session")
def mtp_families(tmp_path_factory):
    """A family for each variant of mtp, on a Qwen3.5 that ships a random head."""
    families = {}
    for name, model in MTP_TARGETS.items():
        folder = tmp_path_factory.mktemp("qwen")
        target = tiny.load(write_with_mtp(folder / "target", **model))
        prompts = [tiny.encode(target, text) for text in tiny.sentences(64)]
        answers = dict(answer(Engine(target, EngineConfig()), prompts, tiny.greedy(40), ()))
        families[name] = Family(target, [answers[at] for at in sorted(answers)], folder)
    return families


@pytest.fixture(scope="session")
def useless(target, tmp_path_factory):
    """The checkpoint of an eagle3 whose weights are all zero."""
    drafter, folder = Eagle3(target, Eagle3.Config(copy=False)), tmp_path_factory.mktemp("useless")
    for weight in drafter.parameters():
        weight.data.zero_()
    save_drafter(drafter, folder)
    return folder


@pytest.fixture(scope="session")
def vision_folders(tmp_path_factory):
    """Gives the folder of a family's tiny vision model."""
    from tests.vision import write_vision_target

    return cache(lambda family: write_vision_target(tmp_path_factory.mktemp(family), family))
