"""How Ray's workers start, and how they fail."""

import logging
import traceback
from contextlib import contextmanager
from dataclasses import replace

import pytest
import ray
import torch

from draftloop.cluster.connection import retried
from draftloop.cluster.logs import redact_tracebacks
from draftloop.cluster.placement import worker_refusals
from draftloop.cluster.remote import Delegate, delegate, target_loader
from draftloop.config import load_config
from draftloop.errors import UserError
from draftloop.pipelines.generate import Answerer
from draftloop.pipelines.kind_selection import score_kind
from draftloop.serve import app
from draftloop.train.hidden_states import HiddenStateWorker
from draftloop.train.ray_train import _train

WORKERS = {
    "generate": lambda config: Answerer(target_loader(config, "generate"), None),
    "taps": lambda config: HiddenStateWorker(target_loader(config, "taps"), None, ()),
    "train": lambda config: _train(target_loader(config, "train"), None, None, print),
    "train ": lambda config: score_kind(target_loader(config, "train"), None, None, None),
    "evaluate": lambda config: Delegate().call(str, config, "evaluate"),
    "retrain": lambda config: app.Learning(config),
    "serve": lambda config: app.Replica.__mro__[1](config),
}


@pytest.fixture
def no_driver(monkeypatch):
    def init():
        raise RuntimeError("Found no NVIDIA driver on your system.")

    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [0])
    monkeypatch.setattr(app, "confine_replica_port", lambda: None)


@pytest.mark.parametrize("stage", WORKERS)
def test_a_worker_that_cannot_see_its_gpu_fails_with_the_cause(stage, no_driver, tmp_path):
    with pytest.raises(UserError, match=f"stages.{stage.strip()}: .* no NVIDIA driver"):
        WORKERS[stage](load_config([], {"target": "unread", "home": tmp_path}))


def test_a_pod_that_retrains_by_itself_needs_its_gpu_unless_told_to_use_the_cpu(no_driver):
    config = load_config([], {"stages.retrain.gpus": 1})
    with pytest.raises(UserError, match="no NVIDIA driver"):
        delegate(config, "retrain", str)
    on_cpu = replace(config, engine=replace(config.engine, device="cpu"))
    assert delegate(on_cpu, "retrain", lambda config: config.engine.device) == "cpu"


def test_a_constructors_refusal_reaches_the_user_without_its_traceback():
    refusal = UserError("No GPU.")
    text = "".join(traceback.format_exception(refusal))
    died = ray.exceptions.ActorDiedError(ray.exceptions.RayTaskError("__init__", text, refusal))
    with pytest.raises(UserError, match=r"^No GPU\.$"), worker_refusals():
        raise died


def test_a_start_that_keeps_failing_ends_in_a_plain_error(caplog, tmp_path):
    @contextmanager
    def start():
        raise Exception("The node timed out.\nMore words.")
        yield

    with (
        pytest.raises(UserError, match=f"in 4 tries: The node timed out. The load .*{tmp_path}"),
        retried("Ray", start, tmp_path),
    ):
        pass
    assert caplog.text.count("Trying again") == 3


def test_replicas_and_the_learner_are_given_the_commit_that_a_name_had(monkeypatch, tmp_path):
    commits = iter(["a" * 40, "b" * 40])
    monkeypatch.setattr(app, "resolve_revision", lambda name, revision: next(commits))
    config = load_config([], {"target": "org/model", "home": tmp_path, "serve.learn": True})
    replica, learner = app.application(config)._bound_deployment.init_args
    assert replica.revision == learner._bound_deployment.init_args[0].revision == "a" * 40


def test_a_logged_traceback_has_its_lines_and_types_and_no_users_text(caplog):
    factory, text = logging.getLogRecordFactory(), "the owl"
    redact_tracebacks()
    try:
        try:
            int(text)
        except ValueError as error:
            raise OSError(28, "No space left") from error
    except OSError:
        logging.getLogger("any.library").exception("Step %d failed.", 3)
    finally:
        logging.setLogRecordFactory(factory)
    assert text not in caplog.text
    assert all(x in caplog.text for x in ("Step 3", "int(text)", "ValueError", "No space left"))
