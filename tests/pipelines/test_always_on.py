"""The loop by itself, on real Ray Serve and MLflow."""

import resource
import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from itertools import count

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.registry.checkpoint import save_drafter
from draftloop.registry.resolve import open_target
from draftloop.report.status import StatusReader
from draftloop.rollout.controller import GATED
from draftloop.serve.ports import free_port
from tests import live, tiny
from tests.processes import DRAFTLOOP, client, started
from tests.stores import register

pytestmark = pytest.mark.ray


def test_it_learns_through_faults_and_keeps_bad_versions_out(config, tmp_path):
    # Wide, so that as with a real target a pass costs much more than drafting for it.
    folder = tiny.write_target(tmp_path / "wide", intermediate_size=16384)
    config = replace(config, target=str(folder))
    target, route = open_target(config)
    save_drafter(Eagle3(target), tmp_path / "bad")
    route.promote(register(route, tmp_path / "bad"))
    port, seeds, log = free_port(), count(), config.home / "logs" / "serve.log"
    settings = live.QUICK | {"serve.port": port, "learn.new_tokens": 10**9, "learn.fall": 1}
    settings |= {"engine.threads": 1, "learn.epochs": 3, "capture.flush_seconds": 1}
    settings |= {"learn.period_seconds": 1, "learn.least_answers": 16}
    sets = [f"--set={key}={value}" for key, value in settings.items()]
    flags = "--target", config.target, "--home", config.home, *sets

    def traffic_until(condition, **options):
        def send():
            seed = next(seeds)
            replies = live.crowd(client(port), config.target, 8, seed, **options)
            prompts = [tiny.encode(target, text) for text in tiny.sentences(8, seed)]
            plain = [
                target.source.decode(r.answer) for r in tiny.run(target, prompts, tiny.greedy(32))
            ]
            assert [reply.choices[0].message.content for reply in replies] == plain
            time.sleep(0.3)
            return condition()

        server.wait_for(send)

    def actor(name):
        return next(p for p in server.family() if f":{name}" in " ".join(p.cmdline()))

    with started(*DRAFTLOOP, "run", "pipelines/always_on.yaml", *flags) as server:
        server.wait_for(lambda: "Serving" in server.stderr)
        traffic_until(lambda: list(config.home.glob("traffic/*/*.parquet")))
        whole = min(config.home.glob("traffic/*/*.parquet"))
        whole.with_stem(whole.stem + "0").write_bytes(whole.read_bytes()[:-20])

        # A disk that takes a line of the log, and no file of traces.
        replica, unlimited = actor("replica"), resource.RLIM_INFINITY
        replica.rlimit(resource.RLIMIT_FSIZE, (2000, unlimited))
        traffic_until(lambda: "route default failed" in log.read_text())
        replica.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))

        server.wait_for(lambda: "is damaged" in log.read_text())
        poisoned = list(config.home.glob("traffic/*/*.safetensors"))
        for path in poisoned:
            samples = load_file(path).items()
            write = {name: x * torch.nan if "hidden" in name else x.clone() for name, x in samples}
            save_file(write, path, {"draftloop.lessons": "1"})
        live.crowd(client(port), config.target, 100, next(seeds))
        server.wait_for(lambda: "diverged" in log.read_text())
        for path in poisoned:
            path.unlink()
        server.wait_for(lambda: route.standing().canary)
        actor("learner").kill()
        with closing(sqlite3.connect(config.home / "mlflow.db", timeout=30)) as registry:
            registry.execute("BEGIN EXCLUSIVE")
            for _ in range(3):
                traffic_until(lambda: True, store=False)
        traffic_until(lambda: route.champion() > 1)
        assert server.addresses() == {"127.0.0.1"}

        # As a second retrainer would, hold the lock, so that only this test makes versions.
        with FileLock(config.home / "work" / route.name / "retrain.lock", timeout=120):
            traffic_until(lambda: not route.standing().challenger)
            champion = route.champion()
            bad = register(route, tmp_path / "bad", stage=GATED, compared_with=champion)
            traffic_until(lambda: route.facts(bad)["stage"] == "dropped")
            traffic_until(lambda: "Another retrain" in log.read_text())
            assert route.champion() == champion
        server.wait_for(lambda: f"Version {bad}: dropped" in server.stderr)
        assert "Retraining (trigger: period)" in server.stderr
        assert f"drafts with version {champion}" in server.stderr
        [status] = StatusReader(route.store, None, None, config.learn).read()
        assert status.next_retrain.tokens_left > config.learn.new_tokens  # the server's own setting
        server.process.terminate()
        server.finish()
    assert log.read_text().count("is damaged") == log.read_text().count("route default failed") == 1
    assert not live.leaks(log.read_bytes(), target, tiny.sentences(1)[0])
