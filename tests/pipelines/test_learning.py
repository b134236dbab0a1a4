"""The loop on a real endpoint and a real MLflow store, a step at a time, and its faults."""

import errno
import json
import shutil
import subprocess
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import count

import pytest
import torch

import draftloop
from draftloop.config import TrainingConfig, load_config
from draftloop.data.activity import Courtesy, Heartbeat
from draftloop.data.status_records import read_records
from draftloop.data.traces import read_traces, write_traces
from draftloop.data.traffic import Entry, Selection, Traffic, user_key
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.pipelines import retrain
from draftloop.pipelines.forget import forget
from draftloop.pipelines.learner import Learner, RouteLearner
from draftloop.pipelines.retrain_stages import Stages
from draftloop.registry.checkpoint import save_drafter, target_facts
from draftloop.registry.lineage import Lineages
from draftloop.registry.portable import import_drafter
from draftloop.registry.resolve import load_version, open_target
from draftloop.registry.standing import CHALLENGER, PINNED, WATCH, Standing, Trial
from draftloop.registry.store import Store
from draftloop.rollout import controller
from draftloop.rollout.succession import Place
from tests import live, tiny
from tests.data.sweeps import trim
from tests.pipelines.lineages import learned, read_sources
from tests.processes import DRAFTLOOP, wait_until
from tests.serve.running import running
from tests.stores import register


def configured(home, target_folder, **more):
    settings = {"home": home, "target": str(target_folder), "engine.device": "cpu"}
    return load_config([], settings | live.QUICK | {"serve.capture": True} | more)


@pytest.fixture(scope="module")
def captured(target_folder, tmp_path_factory):
    """The traffic folder that 100 requests leave."""
    config = configured(tmp_path_factory.mktemp("captured"), target_folder)
    with running(config) as server:
        live.crowd(server.client, server.name, 90, seed=0)
        live.crowd(server.client, server.name, 10, seed=1, user="ann")
    return config.home / "traffic"


@pytest.fixture
def config(config, captured, target_folder):
    shutil.copytree(captured, config.home / "traffic", ignore=shutil.ignore_patterns("busy"))
    return configured(config.home, target_folder)


@pytest.fixture
def route_learner(config, target, route):
    return RouteLearner(config, target, route)


def stage(route, version):
    return route.facts(version)["stage"]


def serve_until(config, route_learner, done):
    """Returns the versions that answered. Every text must be plain decoding's."""
    versions = set()
    with running(config) as server:
        # Only the target's passes take time, so that no verdict hangs on this machine's pace.
        launcher, passes = server.engine.launcher, []
        run = launcher.runner.run
        launcher.runner.run = lambda *arguments: passes.append(1) or run(*arguments)
        launcher.stream.clock = passes.__len__
        for seed in range(10, 30):
            route_learner.roll_out()
            if done():
                return versions
            server.watcher.poll()
            replies = live.crowd(server.client, server.name, 16, seed)
            versions |= {reply.speculation["version"] for reply in replies}
            assert (
                replies[0].choices
                == live.ask(
                    server.client, server.name, tiny.sentences(1, seed)[0], store=False
                ).choices
            )
            time.sleep(0.3)
    pytest.fail("the rollout did not end")


def untrained(target, route, folder, **facts):
    save_drafter(Eagle3(target), folder)
    return register(route, folder, **facts)


def test_from_nothing_a_version_beats_lookup_wins_its_canary_and_is_retrained(
    config, route, route_learner, target, monkeypatch
):
    stages, begin = {}, Stages.begin

    def noting(self, *next_stage):
        wait_until(lambda: read_records(config.home, time.time()))
        stages[self.record.stage] = self.record
        begin(self, *next_stage)

    settings = live.QUICK | {"engine.device": "cpu"}
    with monkeypatch.context() as patch:
        patch.setattr(Stages, "begin", noting)
        first = draftloop.retrain(config.target, home=config.home, settings=settings)
    for record in stages["training"], stages["scoring"]:
        assert (record.done, record.seconds_left, record.trigger) == (record.total, 0, "command")
    assert (first.version, first.parent, first.challenger) == (1, None, True)
    assert "still the challenger" in route_learner.retrain("test").decision
    assert serve_until(config, route_learner, lambda: stage(route, 1) == "kept") == {None, 1}
    assert route.standing() == Standing(champion=1)

    second = route_learner.retrain("test")
    assert (second.version, second.parent) == (2, 1)
    assert second.tokens_per_step > 0.9 * first.tokens_per_step > 1.5
    assert "older requests" in route.facts(2)["data"] and " 0 older" not in route.facts(2)["data"]
    old, new = (set(load_version(v, target, route).vocabulary) for v in (1, 2))
    assert old <= new
    records = [Lineages(config.home).read(route.facts(v)["lineage"]) for v in (1, 2)]
    assert records[1].parent == route.facts(1)["lineage"]
    assert read_sources(route, 2) == {*records[0].traces, *records[1].traces}
    assert "passed" in route.versions()[0].decision and "live speed" in route.versions()[0].decision

    mlflow = route.store.client
    runs = mlflow.search_runs([mlflow.get_experiment_by_name(route.name).experiment_id])
    [chart] = [run for run in runs if run.info.run_name == "live"]
    points = mlflow.get_metric_history(chart.info.run_id, "live_tokens_per_step")
    assert max(point.value for point in points) > 1.2 * min(points, key=lambda p: p.step).value
    assert not live.leaks((config.home / "mlflow.db").read_bytes(), target, tiny.sentences(1)[0])


def test_a_worse_version_is_rejected_and_never_served(config, route, target, checkpoint):
    route.promote(register(route, checkpoint))
    reckless = replace(config, training=replace(config.training, learning_rate=3.0))
    result = RouteLearner(reckless, target, route).retrain("test")
    assert (result.version, result.decision.partition(":")[0]) == (2, "rejected")
    assert route.standing() == Standing(champion=1)


def test_a_version_that_passed_the_gate_but_is_slower_live_is_dropped(
    config, route, route_learner, target, checkpoint, tmp_path
):
    route.promote(register(route, checkpoint))
    untrained(target, route, tmp_path / "bad", stage=controller.GATED, compared_with=1)
    assert serve_until(config, route_learner, lambda: stage(route, 2) == "dropped") == {1, 2}
    route_learner.roll_out()
    assert route.standing() == Standing(champion=1)


def test_a_champion_that_proves_worse_is_rolled_back_for_good(
    config, route, route_learner, target, checkpoint, tmp_path
):
    route.promote(register(route, checkpoint))
    route.promote(untrained(target, route, tmp_path / "bad", stage="promoted"))
    route.set_trial(WATCH, Trial(2, 1, time.time()))
    serve_until(config, route_learner, lambda: stage(route, 2) == "rolled back")
    assert (route.standing(), route.champions()) == (Standing(champion=1), [1])


def won_canary(config, route, checkpoint):
    """Version 2 challenges version 1, and the stored traffic says that it is twice as fast."""
    route.promote(register(route, checkpoint))
    register(route, checkpoint, stage=controller.GATED, compared_with=1)
    for file in Traffic(config.home, route.name).folder.glob("*.parquet"):
        arms = [{"arm": "champion"}, {"arm": "challenger", "drafter_version": 2}]
        traces = [
            replace(t, created=time.time() + 600, passes=20 / (1 + n % 2) + n % 3, **arms[n % 2])
            for n, t in enumerate(read_traces(file))
        ]
        write_traces(file, traces)


def test_a_kill_at_any_write_of_a_promotion_is_recovered_from(config, route, target, checkpoint):
    class Killed(BaseException):
        pass

    won_canary(config, route, checkpoint)
    client, writes = route.store.client, ["set_registered_model_alias", "set_registered_model_tag"]
    writes += ["delete_registered_model_alias", "set_model_version_tag"]
    for allowed in count():
        left = [allowed]

        def dying(write, left=left):
            def call(*arguments):
                if not left[0]:
                    raise Killed
                left[0] -= 1
                return write(*arguments)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name in writes:
                patch.setattr(client, name, dying(getattr(client, name)))
            try:
                RouteLearner(config, target, route).roll_out()
                break
            except Killed:
                assert route.champion() in (1, 2)
        RouteLearner(config, target, route).roll_out()
        standing = route.standing()
        assert replace(standing, watch=None) == Standing(champion=2)
        assert (standing.watch.rival, stage(route, 2), route.rollback()) == (1, "promoted", 1)
        route.set_trial(WATCH, None)
        route.note(2, {"stage": controller.GATED})
    assert allowed > 8


def test_approval_and_a_pin_stop_the_loop(config, route, target, checkpoint):
    won_canary(config, route, checkpoint)
    careful = RouteLearner(
        replace(config, learn=replace(config.learn, approval=True)), target, route
    )
    careful.roll_out()
    assert (route.champion(), stage(route, 2)) == (1, "awaiting approval")
    route.set_alias(PINNED, 1)
    eager = RouteLearner(config, target, route)
    eager.roll_out()
    assert route.champion() == 1 and "pinned" in eager.retrain("test").decision
    route.set_alias(PINNED, None)
    route.promote(2)
    careful.roll_out()
    assert route.standing() == Standing(champion=2)


def unreachable_registry(patch, learner, config):
    def refuse(*_, **__):
        raise ConnectionError(errno.ECONNREFUSED, "Connection refused")

    patch.setattr(learner._route.store.client, "get_registered_model", refuse)
    return "Connection refused"


def full_disk(patch, learner, config):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr("draftloop.train.trainer.save_drafter", full)
    return "No space left"


def nan_loss(patch, learner, config):
    forward = Eagle3.forward
    patch.setattr(Eagle3, "forward", lambda *a: (forward(*a)[0] * float("nan"), {}))
    return "diverged"


def second_retrainer(patch, learner, config):
    held = ExitStack()
    held.enter_context(Traffic(config.home, learner._route.name).retraining(0))
    patch.undo = held.close
    return "Another retrain"


@pytest.mark.parametrize("fault", [unreachable_registry, full_disk, nan_loss, second_retrainer])
def test_a_fault_is_logged_once_loses_nothing_and_is_recovered_from(config, route, fault, caplog):
    learner = Learner(replace(config, learn=replace(config.learn, poll_seconds=1e-6)))
    files, patch = sorted(config.home.glob("traffic/*/*.parquet")), pytest.MonkeyPatch()
    cause = fault(patch, learner, config)
    try:
        for _ in range(2):
            learner.retrain_where_due()
    finally:
        patch.undo()
    assert caplog.text.count(cause) == 1
    assert (route.versions(), sorted(config.home.glob("traffic/*/*.parquet"))) == ([], files)
    learner.retrain_where_due()
    assert (route.facts(1)["trigger"], learner.fault_log.faults) == ("volume", {})


def test_a_half_written_file_is_set_aside_and_lost_samples_are_rebuilt(
    config, route, route_learner, caplog
):
    folder = Traffic(config.home, route.name).folder
    whole = min(folder.glob("*.parquet"))
    whole.with_stem(whole.stem + "0").write_bytes(whole.read_bytes()[:-20])
    for samples in folder.glob("*.safetensors"):
        samples.write_bytes(b"half")
    route_learner.roll_out()
    assert route_learner.retrain("test").challenger
    assert caplog.text.count("is damaged") == len(list(folder.glob("*.damaged"))) == 1


def test_a_fall_in_acceptance_triggers_a_retrain(config, route, target, checkpoint):
    patient = replace(config, learn=replace(config.learn, new_tokens=10**9))
    for promised, versions in (2.0, 1), (9.0, 3):
        route.promote(register(route, checkpoint, tokens_per_step=promised))
        RouteLearner(patient, target, route).retrain_if_due()
        assert len(route.versions()) == versions
    assert route.facts(3)["trigger"] == "acceptance"


def test_a_champion_that_gained_much_is_retrained_until_one_gains_little(
    config, route, target, checkpoint
):
    gained = {"tokens_per_step": 1.2, "rival_tokens_per_step": 1.0}
    route.promote(register(route, checkpoint, data_until=1.0, **gained))
    patient = replace(config.learn, new_tokens=10**9, period_seconds=1e12)
    route_learner = RouteLearner(replace(config, learn=patient), target, route)
    assert route_learner._trigger() == "gain"
    register(route, checkpoint, data_until=2.0, stage="rejected")
    assert route_learner._trigger() is None


def test_a_first_retrain_never_ends_below_the_published_model(
    config, route, target, target_folder, caplog
):
    options = {"model": str(target_folder)}
    harmful = TrainingConfig(kind="lm", options=options, steps=4, learning_rate=20.0)
    few = replace(config.learn, held_out=0.08, least_answers=4, most_traces=8)
    result = RouteLearner(replace(config, training=harmful, learn=few), target, route).retrain(
        "test"
    )
    registered = load_version(result.version, target, route)
    published, _ = import_drafter(str(target_folder), target)
    name = "layers.0.self_attn.o_proj.weight"
    assert torch.equal(registered.tensors()[name], published.tensors()[name])
    assert result.tokens_per_step > 2 and "made the drafter worse" in caplog.text


@pytest.mark.parametrize("served", [1, 2])
def test_a_retrain_learns_from_rejected_drafts_only_if_its_parent_made_them(
    config, route, target, checkpoint, served, monkeypatch
):
    shutil.rmtree(config.home / "traffic")
    versions = [register(route, checkpoint) for _ in range(2)]
    route.promote(served)
    with running(replace(config, capture=replace(config.capture, branches=True))) as server:
        live.crowd(server.client, server.name, 12, seed=0, user="ann")
    route.promote(versions[0])

    def check(target, job, *_):
        assert [bool(x.branches) for x in job.samples] == [served == 1] * len(job.samples)
        raise InterruptedError

    monkeypatch.setattr(retrain, "train", check)
    eager = replace(config, learn=replace(config.learn, held_out=0.6, least_answers=4))
    with pytest.raises(InterruptedError):
        RouteLearner(eager, target, route).retrain("test")
    forget(config.locations, Selection(0, time.time(), user_key("ann")))
    assert not list(config.home.glob("**/*-*.safetensors"))


def test_rejected_drafts_of_another_routes_version_with_the_same_number_are_not_learned(
    config, route, target, checkpoint
):
    own, _ = route.sibling("sql"), [register(route, checkpoint) for _ in range(2)]
    register(own, checkpoint)
    register(own, checkpoint, parent=1, parent_route="sql")
    entries = [Entry("", checkpoint, 0, 0, 0.5, 9, 3, 3, None, x) for x in (None, 1, 2)]
    retrainer = retrain.Retrainer(config, target, own)
    found = [retrainer._drafted_by(Place(own, version), entries) for version in (1, 2)]
    assert [[x.version for x in each] for each in found] == [[None], [None, 2]]


def test_validation_leaves_a_retrain_new_traces_and_none_of_its_own_prompts(
    config, route, target, checkpoint, monkeypatch
):
    entries = retrain.Retrainer(config, target, route).entries()
    route.promote(register(route, checkpoint, data_until=entries[49].created))

    def check(target, job, *_):
        texts, aside = [tuple(x.text) for x in job.samples], job.recipe.validation
        assert 0 < aside <= 25 and not set(texts[:aside]) & set(texts[aside:])
        new = {tuple(read_traces(x.file)[x.row].text) for x in entries[50:]}
        assert len(new & set(texts[aside:])) >= aside - 2
        raise InterruptedError

    monkeypatch.setattr(retrain, "train", check)
    learn, recipe = replace(config.learn, least_answers=4), replace(config.training, validation=99)
    with pytest.raises(InterruptedError):
        RouteLearner(replace(config, learn=learn, training=recipe), target, route).retrain("test")


def test_new_weights_keep_the_champion_serving_and_are_a_reason_to_retrain_once(
    config, route_learner, route, checkpoint, other_target, target
):
    route.promote(register(route, checkpoint, **target_facts(other_target.source)))
    learn = replace(config.learn, new_tokens=10**9, least_gain=10)
    for _ in range(2):
        patient = RouteLearner(replace(config, learn=learn), target, route)
        patient.roll_out()
        patient.retrain_if_due()
    assert (route.champion(), len(route.versions())) == (1, 2)
    expected = {"trigger": "weights", "parent": "1", **target_facts(target.source)}
    assert expected.items() <= route.facts(2).items()


def test_a_new_shape_under_the_same_name_sets_the_old_drafters_aside(
    config, checkpoint, target, tmp_path
):
    folder = tiny.write_target(tmp_path / "model")
    config = replace(config, target=str(folder))
    route = open_target(config)[1]
    route.promote(register(route, checkpoint, **target_facts(target.source)))
    learner = Learner(config)  # it outlives the old weights
    tiny.write_target(folder, seed=1, num_hidden_layers=6)
    route_learner = RouteLearner(config, *open_target(config))
    route_learner.roll_out()
    assert route.champion() == 1  # no replica has shown that it runs the new weights
    with running(config) as server:
        replies = live.crowd(server.client, server.name, 80, seed=0)
    assert {reply.speculation["drafter"] for reply in replies} == {"lookup"}
    learner.roll_out()
    assert (route.champion(), stage(route, 1)) == (None, "set aside")
    result = route_learner.retrain("test")
    assert (result.version, result.parent) == (2, None)
    assert (
        route.facts(2)["target_fingerprint"]
        == route_learner.fingerprint
        != target.source.fingerprint
    )


def test_forget_deletes_traces_and_samples_and_names_the_versions(
    config, route, route_learner, target, checkpoint
):
    register(route, checkpoint)
    route_learner.retrain("test")
    store, fingerprint = Traffic(config.home, route.name), target.source.fingerprint
    touched = {f for f in store.folder.glob("*.parquet") if any(t.user for t in read_traces(f))}
    command = *DRAFTLOOP, "forget", "--user", "ann", "--home", config.home, "--json"
    report = json.loads(subprocess.check_output(command))
    assert (report["traces"], [entry["version"] for entry in report["versions"]]) == (10, [2])
    assert len(store.entries(fingerprint)) == 90
    assert not [path for file in touched for path in store.folder.glob(f"{file.stem}*")]

    middle = store.entries(fingerprint)[29].created
    assert forget(config.locations, Selection(0, time.time(), route="other")).traces == 0
    assert forget(config.locations, Selection(0, middle, route="default")).traces == 30


def test_a_version_whose_traces_were_forgotten_in_training_is_not_registered(
    config, route, route_learner, monkeypatch
):
    gate = retrain.gate

    def forgetting(*arguments):
        forget(config.locations, Selection(0, time.time(), user_key("ann")))
        return gate(*arguments)

    monkeypatch.setattr(retrain, "gate", forgetting)
    with pytest.raises(draftloop.UserError, match="discarded"):
        route_learner.retrain("test")
    assert route.versions() == []


def test_forget_deletes_while_the_registry_is_down_and_lists_later(
    config, route_learner, monkeypatch
):
    route_learner.retrain("test")
    selection = Selection(0, time.time(), user_key("ann"))
    (leftover := next(config.home.glob("traffic/*/")) / ".tmpKilled").write_text("half a sample")
    with (
        monkeypatch.context() as patch,
        pytest.raises(draftloop.UserError, match="10 traces are deleted"),
    ):
        patch.setattr("draftloop.pipelines.forget.find_routes", lambda *_: 1 / 0)
        forget(config.locations, selection)
    assert [entry.version for entry in forget(config.locations, selection).versions] == [1]
    assert not leftover.exists()


def test_after_forget_a_clean_version_replaces_the_champion_though_it_is_slower(
    config, route, route_learner, target, checkpoint, tmp_path
):
    route.promote(untrained(target, route, tmp_path / "clean"))
    route.promote(learned(route, checkpoint, ["ann"], until=time.time()))
    learned(route, checkpoint, ["bob"], parent=(route, 2), until=time.time())
    route.set_alias(CHALLENGER, 3)
    listed = forget(config.locations, Selection(0, time.time(), user_key("ann"))).versions
    assert [entry.version for entry in listed] == [2, 3]
    route_learner.roll_out()
    assert (route.standing(), stage(route, 3)) == (Standing(champion=2), "dropped")

    route_learner.retrain_if_due()  # with no new traffic
    facts = route.facts(4)
    assert (facts["trigger"], facts["parent"], facts["stage"]) == ("forget", "1", "promoted")
    assert (route.standing(), route.champions()) == (Standing(champion=4), [1, 4])
    assert route_learner._trigger() is None
    kept = {
        entry.id for entry in Traffic(config.home, route.name).entries(route_learner.fingerprint)
    }
    assert set() < read_sources(route, 4) <= kept


def test_a_route_does_not_inherit_what_default_learned_from_forgotten_text(
    config, route, target, checkpoint
):
    sql = route.sibling("sql")
    Traffic(config.home, route.name).folder.rename(Traffic(config.home, sql.name).folder)
    route.promote(learned(route, checkpoint, ["eve"]))
    forget(config.locations, Selection(0, time.time(), user_key("eve")))
    result = RouteLearner(config, target, sql).retrain("test")
    assert (result.version, result.parent, result.champion) == (1, None, True)


def test_a_version_whose_parent_was_tainted_in_training_is_not_registered(
    config, route, route_learner, checkpoint, monkeypatch
):
    route.promote(learned(route, checkpoint, ["eve"]))

    def forgetting(*_):
        forget(config.locations, Selection(0, time.time(), user_key("eve")))
        return checkpoint

    monkeypatch.setattr(retrain.Retrainer, "_train", forgetting)
    with pytest.raises(draftloop.UserError, match="discarded"):
        route_learner.retrain("test")
    assert len(route.versions()) == 1


def test_no_sample_is_trimmed_under_a_retrain(config, route):
    store, none = Traffic(config.home, route.name), replace(config.capture, lessons_gib=0)
    with store.retraining(0):
        trim(store, none)
    assert any(store.folder.glob("*.safetensors"))
    trim(store, none)
    assert not any(store.folder.glob("*.safetensors"))


def test_threads_that_open_the_store_and_write_to_it_do_not_wait_on_each_other(config):
    store, done = Store(config.locations), threading.Event()

    def write():
        with store.writing():
            threading.Thread(target=lambda: store.client, daemon=True).start()
            time.sleep(0.3)
            store.client.search_experiments()
        done.set()

    threading.Thread(target=write, daemon=True).start()
    assert done.wait(60)


def test_pruning_spares_aliases_rollbacks_and_distilled_versions(config, route, checkpoint):
    register(route, checkpoint)
    for _ in range(6):
        register(route, checkpoint, data_until=1)
    for version in (2, 4):
        route.promote(version)
    route.set_alias(CHALLENGER, 5)
    assert controller.prune(route, keep=1) == [3, 6]
    assert len(list(config.home.glob("artifacts/**/model.safetensors"))) == 5
    assert route.rollback() == 2


def test_training_rests_while_a_replica_is_busy_and_only_then(tmp_path, monkeypatch):
    courtesy, rests = Courtesy(tmp_path), []
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: rests.append(seconds) or sleep(seconds))
    for busy in (False, True):
        if busy:
            Heartbeat(tmp_path).beat()
        sleep(0.05)
        courtesy.give_way()
        assert (sum(rests) > 0.1) == busy
