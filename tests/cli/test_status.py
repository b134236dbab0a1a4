"""What `status` and `serve`'s console say of a loop that is at work."""

import json
import shutil
import time
from contextlib import closing
from dataclasses import replace

import pytest

from draftloop.cli import status as command
from draftloop.data import status_records
from draftloop.data.status_records import (
    LearnerRecord,
    Publisher,
    ReplicaRecord,
    RetrainRecord,
    read_records,
)
from draftloop.data.traces import Trace
from draftloop.data.traffic import Traffic
from draftloop.errors import UserError
from draftloop.registry.standing import CANARY, CHALLENGER, CHAMPION, Trial
from draftloop.report.status import StatusReader
from draftloop.report.status_lines import changes
from tests.processes import wait_until
from tests.stores import register
from tests.test_stored_formats import FIXTURES


@pytest.fixture
def publish(config, monkeypatch):
    """Publishes a record as a running process would, until the test ends."""
    monkeypatch.setattr(status_records, "_LOOK_SECONDS", 0.05)
    publishers = []

    def start(record):
        publishers.append(Publisher(config.home, lambda: record))
        wait_until(lambda: record in read_records(config.home, time.time()))
        return publishers[-1]

    yield start
    for publisher in publishers:
        publisher.close()


def replica(route, version=None, challenger=None):
    loaded = {"default": {"champion": version, "challenger": challenger}}
    kind = "eagle3" if version else "lookup"
    return ReplicaRecord(route.target, "r1", "default", kind, version, loaded, [], None)


def capture(route, first, count, accepted, **facts):
    """Requests that came a second apart, each with an answer of 1 + 72 tokens."""
    traces = [
        Trace([1] * 74, 1, "{}", "default", accepted=accepted, created=first + at, **facts)
        for at in range(count)
    ]
    traces = [replace(trace, id=f"{trace.created}{trace.arm}") for trace in traces]
    Traffic(route.store.root, route.name).add("f", traces, [], ())


def test_before_any_version_it_shows_the_replica_and_how_far_off_a_retrain_is(cli, route, publish):
    capture(route, time.time() - 99, 10, [0] * 72)
    assert "No replica serves it" in (idle := cli("status", "--target", route.target))
    assert "neither serve --learn nor retrain --every" in idle
    publish(replica(route))
    publish(LearnerRecord(route.target, None, time.time(), 1000, 7200, 32))
    shown = cli("status")
    assert "Replica r1 drafts with lookup." in shown
    assert "Captured: 10 requests, with 720 answer tokens" in shown
    assert "after 280 more tokens, or in " in shown
    publish(RetrainRecord(route.target, "default", "volume", 0, "training", 30, 120, 95))
    assert "training, 30/120, 0:01:35 left in this stage" in cli("status")
    assert json.loads(cli("status", "--json")) == []
    assert json.loads(cli("status", "--json", "--full", "--route", "other")) == []


def test_a_trials_evidence_leaves_out_the_time_when_nothing_was_drafted(
    cli, route, useless, publish
):
    began = time.time() - 99
    route.promote(register(route, useless))
    route.set_alias(CHALLENGER, register(route, useless, data_until=began + 19.5))
    route.set_trial(CANARY, Trial(2, 1, began))
    for arm, version, accepted in (CHALLENGER, 2, [2] * 24), (CHAMPION, 1, [1] * 36):
        capture(route, began, 8, accepted, arm=arm, drafter_version=version)
        capture(route, began + 20, 5, [0] * 72, arm=arm, drafter_version=version)
    publish(replica(route, 1, 2))
    publish(LearnerRecord(route.target, None, began, 1000, 7200, 20))
    shown = cli("status")
    assert "drafts with version 1 (eagle3), and tries version 2" in shown
    assert "8 requests against 8, of about 20. Another 10 do not count" in shown
    assert "1.50 times as fast" in shown
    assert "not before the challenger's trial ends" in shown
    [full] = json.loads(cli("status", "--json", "--full"))
    assert (full["captured"]["requests"], full["captured"]["new_requests"]) == (26, 10)
    assert full["versions"] == json.loads(cli("status", "--json"))


def test_every_move_by_hand_is_listed_and_is_news_once(cli, route, useless):
    for _ in range(3):
        register(route, useless)
    for version in 1, 2, 1:
        cli("promote", version)
    reader = StatusReader(route.store, None, None, None)
    first = reader.read()
    route.store.client.set_registered_model_alias(route.name, CHAMPION, "3")
    by_hand = "Version 3: promoted: an operator moved the alias in MLflow."
    assert list(changes(first, second := reader.read())) == [f"[default] {by_hand}"]
    cli("rollback")
    back = "Version 3: rolled back: an operator returned to version 1."
    assert list(changes(second, reader.read())) == [f"[default] {back}"]
    moves = [line[23:] for line in cli("status").partition("Moves\n")[2].splitlines()]
    chosen = [f"Version {version}: promoted: an operator chose it." for version in (1, 2, 1)]
    assert moves == [back, by_hand, *chosen]
    route.store.client.set_registered_model_alias(route.name, CHAMPION, "3")
    assert route.events()[0][:3] == (None, 3, "promoted")


def test_the_console_of_serve_prints_each_event_and_no_old_one(
    config, route, useless, publish, capsys
):
    route.record(register(route, useless), "promoted", "long ago")
    config, printed = replace(config, serve=replace(config.serve, poll_seconds=0.1)), []

    def await_line(text):
        wait_until(lambda: printed.append(capsys.readouterr().err) or text in "".join(printed))

    with command.events_on_console(config):
        running = publish(replica(route))
        await_line("[default] Replica r1 drafts with lookup.")
        with closing(publish(RetrainRecord(route.target, "default", "volume", 0, "scoring"))):
            await_line("Retraining (trigger: volume): scoring.")
        await_line("The retrain has ended.")
        route.record(register(route, useless, tokens_per_step=2.5), "canary", "it is tried")
        await_line("Version 2: canary: it is tried.")
        running.close()
        await_line("Replica r1 has stopped.")
    assert "Version 2 is registered, at 2.50 tokens per step." in "".join(printed)
    assert len("".join(printed).splitlines()) == 6


def test_watch_prints_again_only_when_something_has_changed(cli, route, useless, monkeypatch):
    register(route, useless)
    pauses = iter([None, lambda: route.record(1, "kept", "it is good"), None])

    class Clock:
        @staticmethod
        def sleep(_):
            if (step := next(pauses, SystemExit)) is SystemExit:
                raise SystemExit(0)
            return step and step()

    monkeypatch.setattr(command, "time", Clock)
    shown = cli("status", "--watch")
    assert (shown.count("Versions"), shown.count("kept: it is good")) == (2, 1)
    assert "never ends" in cli("status", "--watch", "--json", status=2)


def test_records_of_format_1_count_while_fresh_and_a_later_format_is_refused(tmp_path):
    folder, written = shutil.copytree(FIXTURES / "status-1", tmp_path / "status"), 1798185600
    loaded = {"sql": {"champion": 2, "challenger": 3}}
    assert read_records(tmp_path, written + 5) == [
        LearnerRecord("acme/tiny", None, written - 600, 20000, 3600, 32),
        ReplicaRecord("acme/tiny", "r1", "sql", "eagle3", 2, loaded, [], None),
        RetrainRecord("acme/tiny", "sql", "volume", written - 60, "training", 30, 120, 95.5),
    ]
    assert read_records(tmp_path, written + 60) == []  # their processes were killed
    file = next(folder.iterdir())
    file.write_text(file.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(UserError, match="status format 2"):
        read_records(tmp_path, written)
    with closing(Publisher(tmp_path, lambda: LearnerRecord("m", None, 0, 1, 1, 4))):
        wait_until(lambda: read_records(tmp_path, time.time()))
    wait_until(lambda: not list(folder.iterdir()))
