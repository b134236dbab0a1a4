"""Versions outlive their runs, under MLflow's real `gc`, in the home and behind a server."""

import json
import shutil
from pathlib import Path
from string import Template

import pytest
from click.testing import CliRunner

from draftloop.errors import UserError
from draftloop.registry.resolve import open_target, resolve_drafter, usable_version
from draftloop.registry.runs import open_run
from draftloop.registry.versions import Route
from draftloop.rollout import controller, promotion
from tests.stores import register

FIXTURES = Path(__file__).parent.parent / "fixtures"


class Registry:
    def __init__(self, config, folder, monkeypatch):
        self.config, self._folder, self._patch = config, folder, monkeypatch
        self.route = open_target(config)[1]
        self.client = self.route.store.client

    def collect(self, what):
        """Delete every run, or their experiment, and then collect the garbage."""
        from mlflow.cli import gc
        from mlflow.tracking._tracking_service import utils

        experiment = self.client.get_experiment_by_name(self.route.name).experiment_id
        runs = [run.info.run_id for run in self.client.search_runs([experiment])]
        if what == "experiment":
            self.client.delete_experiment(experiment)
        for run in runs if what == "runs" else ():
            self.client.delete_run(run)
        flags = ["--backend-store-uri", f"sqlite:///{self._folder / 'mlflow.db'}"]
        with self._patch.context() as patch:  # gc sets these for the whole process
            patch.setattr(utils, "_tracking_uri", None)
            patch.setenv("MLFLOW_TRACKING_URI", "")
            flags += ["--tracking-uri", self.route.store.uri]
            said = CliRunner().invoke(gc, flags, catch_exceptions=False).output
        assert runs and all(f"{run} has been permanently deleted" in said for run in runs)

    def register_in_run(self, checkpoint):
        """As format 1 did."""
        name, tags = self.route.name, {"draftloop.format": "1", "draftloop.data_until": "1"}
        if not self.route.versions():
            own = {"draftloop.target": self.route.target, "draftloop.route": self.route.route}
            self.client.create_registered_model(name, {"draftloop.format": "1"} | own)
        run = self.client.create_run(self.route.store.experiment(name).experiment_id).info
        self.client.log_artifacts(run.run_id, str(checkpoint), "drafter")
        self.client.log_text(run.run_id, "its traces", "sources.json")
        self.client.create_model_version(name, f"{run.artifact_uri}/drafter", run.run_id, tags)

    @property
    def checkpoints(self):
        return len(list(self._folder.glob("artifacts/**/model.safetensors")))


@pytest.fixture(params=["home", "server"])
def registry(request, config, monkeypatch):
    if request.param == "home":
        return Registry(config, config.home, monkeypatch)
    server = request.getfixturevalue("mlflow_server")
    return Registry(request.getfixturevalue("served"), server.home, monkeypatch)


@pytest.mark.parametrize("what", ["runs", "experiment"])
def test_versions_of_both_formats_outlive_gc_and_pruning_frees_their_files(
    registry, target, checkpoint, what
):
    route = registry.route
    registry.register_in_run(checkpoint)
    route.promote(1)
    route.promote(register(route, checkpoint, data_until=2))
    registry.collect(what)

    assert resolve_drafter("champion", target, route).version == 2
    assert promotion.rollback(registry.config).version == 1
    assert [route.run_file(v, "sources.json") for v in (1, 2)] == ["its traces", None]
    route.promote(register(route, checkpoint))
    route.delete(1)
    assert (controller.prune(route, keep=1), registry.checkpoints) == ([2], 1)
    assert resolve_drafter("champion", target, route).version == 3


def test_an_old_version_is_protected_by_the_loop_and_pruned_with_its_copy(registry, checkpoint):
    registry.register_in_run(checkpoint)
    controller.advance(registry.route, [], None, registry.config.learn)
    assert registry.checkpoints == 2
    registry.route.delete(1)
    assert registry.checkpoints == 0


def test_an_old_version_that_gc_took_already_is_named_and_holds_nothing_up(
    registry, target, checkpoint
):
    route = registry.route
    registry.register_in_run(checkpoint)
    route.promote(1)
    registry.collect("runs")
    with pytest.raises(UserError, match="deleted with its MLflow run"):
        resolve_drafter("champion", target, route)
    assert usable_version(1, target, route) is route.run_file(1, "sources.json") is None
    assert register(route, checkpoint) == 2
    route.delete(1)


@pytest.mark.parametrize("registry", ["server"], indirect=True)
def test_a_run_that_is_collected_while_it_trains_still_gives_a_version(
    registry, target, checkpoint, tmp_path, caplog
):
    with open_run(registry.route, "test", {}, tmp_path / "marker") as run:
        registry.collect("experiment")
        run.log({"loss": 1.0})
        version = registry.route.register(checkpoint, run.id, {})
    assert resolve_drafter(str(version), target, registry.route).version == 1
    assert "refuses this run's metrics" in caplog.text


def test_a_versions_files_are_private(config, route, checkpoint):
    register(route, checkpoint)
    stored = [config.home / "mlflow.db", config.home / "registry.lock"]
    stored += config.home.glob("artifacts/**/*")
    assert [path for path in stored if path.stat().st_mode & 0o077] == []


def test_registry_entries_of_format_2(route, target, tmp_path):
    client, route = route.store.client, Route(route.store, "acme/tiny", "sql")
    model = client.create_logged_model(route.store.experiment(route.name).experiment_id)
    client.log_model_artifacts(model.model_id, str(FIXTURES / "checkpoint-1"))
    shutil.copytree(FIXTURES / "checkpoint-1", tmp_path / "copy" / "drafter")
    text = Template((FIXTURES / "registry-2.json").read_text())
    stored = json.loads(text.substitute(COPY=(tmp_path / "copy").as_uri(), MODEL_ID=model.model_id))
    name, gone = stored["name"], (tmp_path / "gone" / "drafter").as_uri()
    client.create_registered_model(name, stored["tags"])
    client.create_model_version(name, gone, "0" * 32, stored["copied"])
    client.create_model_version(name, model.artifact_location, "1" * 32, stored["logged"])
    assert [resolve_drafter(version, target, route).version for version in "12"] == [1, 2]

    route.note(2, {"format": 3})
    with pytest.raises(UserError, match="is 3; this release reads"):
        resolve_drafter("2", target, route)
