"""A distillation against an MLflow server that fails. Only Ray's stages are replaced."""

import signal
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest

from draftloop.errors import UserError
from draftloop.pipelines import distill as pipeline
from draftloop.registry import outage, runs, store
from draftloop.registry.resolve import open_target
from draftloop.rollout import promotion
from tests import tiny
from tests.processes import wait_until
from tests.stores import register

STEPS = 20


class Distillation:
    def __init__(self, config, samples, checkpoint, folder, patch):
        prompts = str(tiny.write_prompts(folder / "prompts.jsonl", 16))
        self.config = replace(
            config,
            distill=replace(config.distill, prompts=prompts, max_tokens=8),
            training=replace(config.training, kind="eagle3"),
        )
        self.route, self.trained = open_target(config)[1], []
        self.before_step = lambda step: None

        def train(target, job, on_step, workers):
            self.trained.append((workers.load.args[0], job.folder))
            for step in range(1, STEPS + 1):
                self.before_step(step)
                on_step(step, {"loss": 1 / step})
            return checkpoint

        patch.setattr(pipeline.connection, "connect", lambda *_: nullcontext(True))
        patch.setattr(pipeline, "_needs", lambda *_: [[None], [None]])
        patch.setattr(pipeline, "generate", lambda *_: None)
        patch.setattr(pipeline, "await_room", lambda *_: None)
        patch.setattr(pipeline, "_samples", lambda *_: nullcontext([samples[:2]] * 3))
        patch.setattr(pipeline, "total_steps", lambda *_: STEPS)
        patch.setattr(pipeline, "train", train)

    def __call__(self):
        return pipeline.distill(self.config)

    def runs(self):
        client = self.route.store.client
        experiment = client.get_experiment_by_name(self.route.name).experiment_id
        return client.search_runs([experiment], "attributes.run_name LIKE 'distill%'")

    def losses(self):
        [run] = self.runs()
        return {x.step for x in self.route.store.client.get_metric_history(run.info.run_id, "loss")}

    def check_whole(self, result, versions=1):
        [run] = self.runs()
        assert (run.info.status, self.losses()) == ("FINISHED", {*range(1, STEPS + 1)})
        assert run.data.metrics["tokens_per_step"] == result.tokens_per_step
        assert [entry.version for entry in self.route.versions()] == [*range(1, versions + 1)]
        assert (result.version, result.champion) == (self.route.champion(), True)


@pytest.fixture
def distill(served, samples, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_SIGNAL_DELAY", 0.05)
    monkeypatch.setattr(runs, "_GRACE", 0.05)
    return Distillation(served, samples, checkpoint, tmp_path, monkeypatch)


@contextmanager
def once(condition, action):
    """Beside the block, and at the latest when it ends."""
    ended = threading.Event()

    def watch():
        wait_until(lambda: ended.is_set() or condition())
        action()

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextmanager
def ctrl_c_while_hanging(server):
    """The block must end while the server still hangs, and leave no thread that Python awaits."""

    def press():
        if server.hanging.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threads = set(threading.enumerate())
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
        try:
            with pytest.raises(KeyboardInterrupt), once(server.hanging.is_set, press):
                yield
            wait_until(lambda: all(x.daemon for x in set(threading.enumerate()) - threads), 10)
        finally:
            signal.signal(signal.SIGINT, before)
            server.mend()


@pytest.mark.parametrize("fault", ["refused", "503", "hang"])
def test_training_goes_on_through_an_outage_and_the_rest_waits_for_its_end(
    distill, mlflow_server, fault, caplog, monkeypatch
):
    def fail(step):
        if step == 5 and fault == "refused":
            mlflow_server.refuse()
        elif step == 5:
            mlflow_server.fault = lambda path: fault

    if fault == "hang":
        monkeypatch.setattr(outage, "SLOW", 0.5)
    distill.before_step = fail
    mend = mlflow_server.listen if fault == "refused" else mlflow_server.mend
    with once(lambda: "Scoring waits for MLflow" in caplog.text, mend):
        result = distill()
    assert "Scoring waits for MLflow" in caplog.text
    distill.check_whole(result)


@pytest.mark.parametrize("fault", ["lost", "cut"])
def test_whichever_call_fails_there_is_one_run_one_version_and_one_copy_of_it(
    distill, mlflow_server, useless, fault, caplog
):
    distill.route.promote(register(distill.route, useless))
    seen = Counter()

    def first_of_each(path):
        kind = "".join(part for part in path.split("/") if not part.startswith("m-"))
        seen[kind] += 1
        return fault if seen[kind] == 1 and "registered-models/search" not in path else None

    mlflow_server.fault = first_of_each
    result = distill()
    mlflow_server.mend()
    distill.check_whole(result, versions=2)
    assert "Registration waits for MLflow" in caplog.text
    assert len(list(mlflow_server.home.glob("artifacts/**/model.safetensors"))) == 2


def test_a_request_that_arrives_after_its_repetition_registers_nothing(
    distill, checkpoint, tmp_path, monkeypatch
):
    route, late = distill.route, []
    create = route.store.client.create_model_version

    def delayed(*arguments, **options):
        late.append(lambda: create(*arguments, **options))
        raise TimeoutError

    with runs.open_run(route, "test", {}, tmp_path / "marker") as run:
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(route.store.client, "create_model_version", delayed)
            route.register(checkpoint, run.id, {})
        assert route.register(checkpoint, run.id, {}) == 1
    with pytest.raises(Exception, match="Invalid model version source"):
        late[0]()


def test_an_outage_that_never_ends_is_named_and_the_next_try_loses_nothing(
    distill, mlflow_server, checkpoint, monkeypatch
):
    monkeypatch.setattr(outage, "PATIENCE", 0)
    distill.before_step = lambda step: setattr(mlflow_server, "fault", lambda path: "503")
    with pytest.raises(UserError, match="Run the command again"):
        distill()
    mlflow_server.mend()
    monkeypatch.setattr(outage, "PATIENCE", 60)
    monkeypatch.setattr(pipeline, "train", lambda *_: checkpoint)  # it repeats no step
    distill.check_whole(distill())


@pytest.mark.parametrize("call", ["model-versions/create", "registered-models/alias"])
def test_ctrl_c_ends_a_distillation_while_mlflow_hangs_and_it_resumes(distill, mlflow_server, call):
    def from_then_on(path):
        return "hang" if call in path or mlflow_server.hanging.is_set() else None

    mlflow_server.fault = from_then_on
    with ctrl_c_while_hanging(mlflow_server):
        distill()
    distill.check_whole(distill())


@pytest.mark.parametrize("call", ["registered-models/search", "model.safetensors", "/alias"])
def test_ctrl_c_ends_a_promotion_while_mlflow_hangs(distill, mlflow_server, checkpoint, call):
    register(distill.route, checkpoint)
    mlflow_server.fault = lambda path: "hang" if call in path else None
    with ctrl_c_while_hanging(mlflow_server):
        promotion.promote(distill.config, 1, pin=False)


@pytest.mark.parametrize("fault", ["cut", "hang"])
def test_a_server_that_has_never_answered_is_not_waited_for(
    distill, mlflow_server, fault, monkeypatch
):
    monkeypatch.setattr(store, "_FIRST_ANSWER", 0.2)
    mlflow_server.fault = lambda path: fault
    with pytest.raises(UserError, match=r"registry\.uri: cannot open the MLflow store"):
        distill()
    assert distill.trained == []


def test_workers_get_the_drivers_revision_and_other_weights_do_not_resume_a_run(
    distill, target, other_target, monkeypatch
):
    def stop(step):
        raise RuntimeError

    def resolve(own, revision):
        monkeypatch.setattr(own.source, "revision", revision)
        monkeypatch.setattr(pipeline, "open_target", lambda config: (own, distill.route))

    distill.before_step = stop
    for own, revision in (target, "a" * 40), (target, "a" * 40), (other_target, "b" * 40):
        resolve(own, revision)
        with pytest.raises(RuntimeError):
            distill()
    configs, folders = zip(*distill.trained, strict=True)
    assert [config.revision[0] for config in configs] == ["a", "a", "b"]
    assert folders[0] == folders[1] != folders[2]
    assert sorted(run.data.params["target.revision"][0] for run in distill.runs()) == ["a", "b"]
