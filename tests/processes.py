"""Run the real command line, and see what it leaves behind."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import psutil

ROOT = Path(__file__).parent.parent
DRAFTLOOP = (sys.executable, "-m", "draftloop")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def call(port, path, body=None):
    """The status and JSON of one request to a local server. The status is 0 if none listens."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = direct.open(f"http://127.0.0.1:{port}{path}", data, timeout=30)
    except urllib.error.HTTPError as error:
        response = error
    except OSError:
        return 0, None
    with response:
        is_json = "json" in response.headers.get("content-type", "")
        return response.status, json.load(response) if is_json else None


def client(port):
    direct = openai.DefaultHttpxClient(trust_env=False)
    address = f"http://127.0.0.1:{port}/v1"
    return openai.OpenAI(base_url=address, api_key="-", max_retries=0, http_client=direct)


class Command:
    """A process whose descendants can be found, even once orphaned, by a variable they inherit."""

    def __init__(self, arguments, env, log, quiet):
        self._mark, self._log = uuid.uuid4().hex, log
        self.process = subprocess.Popen(
            list(map(str, arguments)),
            # Ray's workers would otherwise write their titles over their environment.
            env=os.environ | env | {"TEST_MARK": self._mark, "SPT_NOENV": "1"},
            stdout=log if quiet else subprocess.PIPE,
            stderr=log,
            text=True,
            cwd=ROOT,
            start_new_session=True,
        )

    @property
    def stderr(self):
        return Path(self._log.name).read_text()

    def wait_for(self, condition, seconds=180):
        def met():
            assert self.process.poll() is None, self.stderr
            return condition()

        return wait_until(met, seconds)

    def family(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TEST_MARK") == self._mark
        ]

    def addresses(self):
        """Every address that the family listens on or is connected to."""
        found = set()
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                for link in process.net_connections("inet"):
                    found |= {
                        end.ip.removeprefix("::ffff:") for end in (link.laddr, link.raddr) if end
                    }
        return found

    def finish(self, status=0):
        """Wait for the end. Returns stdout."""
        stdout, _ = self.process.communicate(timeout=400)
        assert self.process.returncode == status, f"{self.stderr}{stdout}"
        assert "Traceback" not in self.stderr, self.stderr
        assert [process.cmdline() for process in self.family()] == []
        return stdout

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)


@contextmanager
def started(*arguments, env=None, quiet=False):
    """`quiet` is for one whose output nobody reads, which would fill a pipe."""
    with tempfile.NamedTemporaryFile("w") as log:
        command = Command(arguments, env or {}, log, quiet)
        try:
            yield command
        finally:
            command.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                command.process.wait(30)
            for process in command.family():
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def draftloop(*arguments):
    """Run a command to its end, and return what it reports."""
    with started(*DRAFTLOOP, *arguments, "--json") as command:
        printed = command.finish()
        assert printed.startswith(("[", "{")), printed
        return json.loads(printed)


def open_to_others(folder):
    """Whatever under that folder gives its group or other users any access."""
    return [x for x in folder.rglob("*") if not x.is_symlink() and x.stat().st_mode & 0o077]
