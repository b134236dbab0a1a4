"""Starting and ending a vLLM, with the fake or a shell script in its place."""

import io
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from draftloop.backends.upstream import WrongKey, connect
from draftloop.backends.vllm_process import CannotCopy, VllmFailed, VllmProcess
from draftloop.errors import UserError
from tests.fake_upstream import ROOT, fake_python
from tests.processes import wait_until


def script(folder, text):
    (path := folder / "python").write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def group(leader):
    """The live processes of that process group."""
    found = []
    for process in psutil.process_iter(["status"]):
        with suppress(ProcessLookupError):
            if os.getpgid(process.pid) == leader and process.info["status"] != "zombie":
                found.append(process)
    return found


def test_it_serves_behind_a_key_that_no_command_line_shows_and_is_seen_to_die(tmp_path):
    with VllmProcess(str(fake_python(tmp_path)), "tiny", log=io.StringIO()) as process:
        with process.wait_ready(120) as client:
            assert client.check("tiny").model == "tiny"
        with pytest.raises(WrongKey):
            connect(process.url, "another")
        assert not any(process.key in " ".join(x.cmdline()) for x in group(process.pid))
        assert process.status is None
        os.kill(process.pid, signal.SIGKILL)
        assert wait_until(lambda: process.status) == -signal.SIGKILL
    wait_until(lambda: not group(process.pid))


@pytest.mark.parametrize(
    ("text", "seconds", "message"),
    [
        ("echo 'ValueError: no room'; seq 50; exit 1", 60, "(?s)backend.args.*ValueError: no room"),
        (f'exec {sys.executable} -S "$@"', 60, "Set backend.python"),
        ("sleep 600 & wait", 0.3, "Raise backend.start_seconds"),
    ],
    ids=["crash", "no vllm", "hang"],
)
def test_one_that_does_not_start_is_explained_and_leaves_nothing(tmp_path, text, seconds, message):
    process = VllmProcess(script(tmp_path, text), "tiny", log=io.StringIO())
    with pytest.raises(VllmFailed, match=message):
        process.wait_ready(seconds)
    wait_until(lambda: not group(process.pid))


def test_its_workers_end_when_its_parent_is_killed(tmp_path):
    python = script(tmp_path, "sleep 600 & wait")
    code = (
        "from draftloop.backends.vllm_process import VllmProcess\n"
        f"process = VllmProcess({python!r}, 'tiny')\nprint(process.pid, flush=True)\ninput()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) as parent:
        leader = int(parent.stdout.readline())

        def workers():
            return [x for x in group(leader) if x.cmdline() == ["sleep", "600"]]

        [worker] = wait_until(workers)
        parent.kill()
    wait_until(lambda: worker not in group(leader))
    os.killpg(leader, signal.SIGKILL)  # the watchdog, which would wait out its grace


def test_arguments_cannot_open_it_to_the_network():
    with pytest.raises(UserError, match="remove --host"):
        VllmProcess(None, "tiny", ["--host=0.0.0.0"])


def test_it_finds_the_programs_of_its_environment_which_may_be_under_the_home(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ninja").symlink_to(script(tmp_path, "command -v ninja; exit 1"))
    with pytest.raises(VllmFailed) as caught:
        VllmProcess("~/python", "tiny", log=io.StringIO()).wait_ready(60)
    assert str(caught.value).splitlines()[-1] == str(tmp_path / "ninja")


@pytest.mark.parametrize("later_lines", [0, 500])
def test_a_refusal_to_copy_is_found_above_any_length_of_traceback(tmp_path, later_lines):
    said = "CannotCopy: The speculative method 'draftloop' cannot run: its lm_head is quantized"
    python = script(tmp_path, f'echo "{said}"; seq {later_lines}; echo OSError: no core; exit 1')
    with pytest.raises(CannotCopy, match="lm_head is quantized"):
        VllmProcess(python, "tiny", log=io.StringIO()).wait_ready(60)
