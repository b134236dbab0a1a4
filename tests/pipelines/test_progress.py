"""No wait is silent, and work is counted by request."""

import io
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
from rich.console import Console

from draftloop.config import BackendConfig
from draftloop.pipelines import distill, progress
from draftloop.pipelines.corpus import Task, prepare
from draftloop.pipelines.generate import Answerer, Tally
from tests import tiny
from tests.fake_upstream import FakeUpstream


class Screen(io.StringIO):
    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()

    def write(self, text):
        with self.changed:
            self.changed.notify_all()
            return super().write(text)

    def shows(self, text, times=1):
        with self.changed:
            return self.changed.wait_for(lambda: self.getvalue().count(text) >= times, 60)


@pytest.mark.parametrize("terminal", [False, True])
def test_the_innermost_stage_keeps_showing_though_it_reports_nothing(monkeypatch, terminal):
    screen, threads = Screen(), set(threading.enumerate())
    console = Console(file=screen, force_terminal=terminal, _environ={"TERM": "xterm"})
    monkeypatch.setattr(progress, "console", console)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.01)
    with progress.progress("Outer"):
        with progress.progress("Inner", 9) as update:
            assert screen.shows("Inner: 0/9", 2)
            update(4)
            assert screen.shows("Inner: 4/9", 2)
        assert screen.shows("Outer: ", screen.getvalue().count("Outer: ") + 1)
    for thread in set(threading.enumerate()) - threads:
        thread.join(60)
        assert not thread.is_alive()


def test_a_worker_reports_each_request_of_a_shard(config, target, route, tmp_path):
    tasks = (Task(tiny.encode(target, text)) for text in tiny.sentences(5))
    settings, reports = replace(config.distill, max_tokens=4), []
    corpus = prepare(tasks, settings, target, route, (1,), tmp_path, tmp_path)
    answerer = Answerer(lambda: (target, config.engine), corpus, lambda *x: reports.append(x))
    answerer({"shard": 0})
    assert reports == [(0, done) for done in range(1, 6)]


def test_the_count_never_falls_and_ends_only_when_the_last_shard_is_written():
    corpus, counts = SimpleNamespace(shards=[SimpleNamespace(size=4)] * 3, size=12), []
    tally = Tally(corpus, [1, 2], counts.append)
    for shard, done in (1, 2), (2, 1), (1, 1), (1, 4), (2, 9):  # shard 1 began again
        tally.note(shard, done)
    tally.finish(1), tally.note(1, 3), tally.finish(2)
    assert counts == [4, 6, 7, 8, 10, 11, 12]


def test_a_servers_answers_are_counted_one_by_one(config, tmp_path, monkeypatch):
    counts, count = [], progress._Stage.count

    def noted(stage, done):
        counts.append((stage.title, done))
        count(stage, done)

    monkeypatch.setattr(progress._Stage, "count", noted)
    prompts = str(tiny.write_prompts(tmp_path / "prompts.jsonl", 6))
    config = replace(config, distill=replace(config.distill, prompts=prompts, max_tokens=4))
    with FakeUpstream(config.target) as server:
        distill.generate_only(replace(config, backend=BackendConfig(upstreams=[server.url])))
    assert [done for title, done in counts if title == "Answering prompts"] == [*range(7)]
