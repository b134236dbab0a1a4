"""Private files and scratch folders."""

import os
import subprocess
import sys
import tempfile

import pytest

from draftloop.data.activity import Heartbeat
from draftloop.storage import replacing
from draftloop.storage.home import make_folder, make_home, private_file
from draftloop.storage.scratch import remove_abandoned_scratch, scratch_folder
from tests.processes import open_to_others

RUN = "0123456789abcdef" * 2
HOLDER = """
import sys
from draftloop.storage.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "prompt").write_text("the owl")
    print(folder, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    assert os.umask(before) == 0o022


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("the owl")


def mode(path):
    return path.stat().st_mode & 0o777


def test_what_is_written_in_a_shared_home_is_private_and_the_home_keeps_its_mode(tmp_path):
    (home := tmp_path / "home").mkdir()
    with replacing(home / "traces/m.default/a.parquet") as scratch:
        assert open_to_others(home) == []
        scratch.unlink()  # as safetensors does
        scratch.write_text("the owl")
    make_folder(home, "work", "m.default", "retrain")
    private_file(home / "logs/serve.log")
    Heartbeat(home).beat()
    assert (len(list(home.rglob("*"))), open_to_others(home), mode(home)) == (10, [], 0o755)


def test_what_an_earlier_release_left_open_is_closed(tmp_path):
    write(tmp_path, "mlflow.db", "mlflow.db-journal", "registry.lock", "logs/serve-80/raylet.out")
    write(tmp_path, "traces/m.default/a.parquet", "lessons/m.default/a.safetensors")
    write(tmp_path, f"artifacts/{RUN}/artifacts/config.json", "traffic/m.default/a.parquet")
    (tmp_path / "traffic").chmod(0o700)
    assert open_to_others(make_home(tmp_path)) == []


def test_a_users_own_files_in_the_home_keep_their_modes(tmp_path):
    home, theirs = tmp_path / "home", ["notes.txt", "work/thesis/a.tex", "logs/nginx.log"]
    write(home, *theirs, "work/m.default/run_id")
    write(tmp_path, "disk/m.default/a.safetensors", "linked")
    (home / "lessons").symlink_to(tmp_path / "disk")
    (home / "work/m.default/link").symlink_to(tmp_path / "linked")
    make_home(home)
    assert {mode(home / name) for name in (*theirs, "../linked")} == {0o644}
    assert {mode(home / name) for name in ("work", "work/thesis", "logs", "lessons")} == {0o755}
    assert {mode(home / name / "m.default") for name in ("work", "lessons")} == {0o700}


def test_scratch_is_removed_once_its_owner_is_killed_and_no_sooner(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    write(tmp_path, "draftloop-main/README.md")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], text=True, **pipes) as holder:
        prompt = tmp_path / holder.stdout.readline().strip() / "prompt"
        with scratch_folder() as own:
            remove_abandoned_scratch()
            assert (prompt.exists(), own.exists(), mode(own.parent)) == (True, True, 0o700)
        holder.kill()
    with monkeypatch.context() as stranger:
        stranger.setattr(os, "geteuid", lambda: os.getuid() + 1)
        remove_abandoned_scratch()
    assert prompt.exists()
    with scratch_folder():
        assert not prompt.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["draftloop-main"]
