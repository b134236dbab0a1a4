"""A whole home that commit 65023b9 made. `tests/fixtures/home-1/make.py` says what it holds."""

import hashlib
import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

import draftloop
from draftloop.config import load_arguments
from tests import live, tiny
from tests.serve.running import running

ARCHIVE = Path(__file__).parent.parent / "fixtures/home-1/home.tar.xz"
SETTINGS = live.QUICK | {
    "engine.device": "cpu",
    "serve.capture": True,
    "capture.retention_days": 36500,  # its traffic is from January 2025
    "learn.least_answers": 4,
}
CAPTURED = 112  # requests


@pytest.fixture
def config(tmp_path):
    """The old home, changed only where it names the folder that it and its target were in."""
    home, target = tmp_path / "home", tiny.write_target(tmp_path / "tiny")
    digest = hashlib.sha256(bytes(target)).hexdigest()[:8]

    def here(text):
        return text.replace("/PLACE", str(tmp_path)).replace("PATHHASH", digest)

    with tarfile.open(ARCHIVE) as archive:
        for entry in archive.getmembers():
            entry.name = here(entry.name)
        archive.extractall(tmp_path, filter="tar")
    with closing(sqlite3.connect(home / "mlflow.db")) as database:
        database.executescript(here((home / "mlflow.sql").read_text()))
    (home / "mlflow.sql").unlink()
    for manifest in home.rglob("config.json"):
        manifest.write_text(here(manifest.read_text()))
    return load_arguments({"target": str(target), "home": home}, (), SETTINGS)


def plain(server, text):
    return server.client.chat.completions.create(
        model=server.name,
        messages=[{"role": "user", "content": text}],
        temperature=0,
        max_tokens=32,
        store=False,
        extra_body={"ignore_eos": True, "speculation": False},
    )


def test_an_old_home_serves_ends_its_canary_retrains_forgets_and_reports(cli, config, tmp_path):
    def command(*words):
        return json.loads(cli(*words, "--set", "capture.retention_days=36500", "--json"))

    def aliases():
        return {row["version"]: row["aliases"] for row in command("status")}

    assert aliases() == {1: ["champion"], 2: ["challenger"]}

    with running(config) as server:
        replies = live.crowd(server.client, server.name, 48, seed=3)
        for version in 1, 2:
            own = [at for at, x in enumerate(replies) if x.speculation["version"] == version]
            assert sum(replies[at].speculation["steps"] for at in own) < 31 * len(own) / 1.2
            for at in own[:4]:
                assert replies[at].choices == plain(server, tiny.sentences(48, 3)[at]).choices

    # First it ends the canary. Which version wins that depends on this machine's pace.
    result = draftloop.retrain(config.target, home=config.home, settings=SETTINGS)
    [route] = command("report", tmp_path / "report.html")["routes"]
    moves = {(version, stage): reason for _, version, stage, reason in route["events"]}
    winner = 2 if (2, "promoted") in moves else 1
    assert "its live speed is" in moves[2, "promoted" if winner == 2 else "dropped"]
    assert {(1, "promoted"), (2, "canary")} < set(moves)
    assert route["live"]["requests"] == CAPTURED + 48
    assert (result.version, result.parent) == (3, winner)
    assert result.tokens_per_step > 1.5
    assert "champion" in aliases()[winner]

    # The old code kept no record of what version 2 learned from, so that has to be recovered.
    forgotten = command("forget", "--user", "ann")
    assert forgotten["traces"] == 10
    assert {row["version"] for row in forgotten["versions"]} - {3} == {2}
    [route] = command("report", tmp_path / "report.html")["routes"]
    assert (route["live"]["requests"], len(route["versions"])) == (CAPTURED + 48 - 10, 3)
