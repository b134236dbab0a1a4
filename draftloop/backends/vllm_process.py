"""Starts, watches and ends one `vllm serve`, which listens on loopback behind a key of its own."""

import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from draftloop.backends.slot import COPYING_METHOD
from draftloop.backends.upstream import Unreachable, Upstream, connect
from draftloop.config import UPSTREAM_KEY
from draftloop.errors import UserError

_OURS = "--host", "--port", "--uds", "--api-key"
_ACCEPTANCE = "--per-request-spec-decode-metrics"
_GRACE_SECONDS = 15
_LAST_LINES = 12
_ERROR = re.compile(r"^(?!.* WARNING ).*([Ee]rror: |Exception: |Value error, )")
# The plugin's own refusal, or vLLM's of a method that nothing has registered.
_CANNOT_COPY = re.compile(
    rf"'{COPYING_METHOD}' cannot run|(method: |input_value=)'{COPYING_METHOD}'"
)

# The shell becomes vLLM, and leaves a watchdog in its process group. That waits on a pipe that only
# we hold, so the whole group ends even if we are killed. It also keeps the group's id from reuse.
_WATCHED = f"""
exec 3<&0
(trap '' TERM; read -r _ <&3; kill -TERM 0; sleep {_GRACE_SECONDS}; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" </dev/null 3<&-
"""


class VllmFailed(UserError):
    """vLLM did not start."""


class CannotCopy(VllmFailed):
    """vLLM, or the plugin in it, refused the plugin's speculative method."""


class VllmProcess:
    """One run of vLLM. It starts when this is made, and ends with `stop` or with this process."""

    def __init__(
        self,
        python: str | None,
        model: str,
        args: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        log: IO[str] | None = None,
    ) -> None:
        """`env` is laid over ours. vLLM's output goes to `log`, or else to stderr."""
        flags = {arg.partition("=")[0].replace("_", "-") for arg in args}
        if taken := [flag for flag in _OURS if flag in flags]:
            raise UserError(f"backend.args: remove {taken[0]}, which draftloop sets itself.")
        self._python = os.path.expanduser(python or sys.executable)  # noqa: PTH111, which drops ./
        port = _free_port()
        self.url, self.key = f"http://127.0.0.1:{port}", secrets.token_hex(32)
        command = [self._python, "-m", "vllm.entrypoints.cli.main", "serve", model, *args]
        if names_drafter(args) and _ACCEPTANCE not in flags:  # with no drafter, vLLM refuses it
            command += [_ACCEPTANCE, "detailed"]
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "sh", *command, "--host", "127.0.0.1", "--port", str(port)],
            env=_environment(os.environ | dict(env or {}), self.key, self._python),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._stopping, self._stopped = threading.Lock(), False
        self._last_lines = deque[str](maxlen=200)
        self._refusal = ""  # to copy, which the tracebacks of many workers may follow
        self._reader = threading.Thread(target=self._relay, args=(log or sys.stderr,), daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def status(self) -> int | None:
        """None while it runs. vLLM's API server exits when its engine dies."""
        return self._process.poll()

    def wait_ready(self, seconds: float) -> Upstream:
        """Its client, once it answers. If it does not, it is ended, and VllmFailed says why."""
        deadline = time.monotonic() + seconds
        while (status := self.status) is None and time.monotonic() < deadline:
            with suppress(Unreachable):
                return connect(self.url, self.key)
            time.sleep(0.2)
        self.stop()
        if status is None:
            problem = f"did not answer within {seconds:g} s. Raise backend.start_seconds"
        elif status in (126, 127) or any("No module named 'vllm'" in x for x in self._last_lines):
            problem = f"cannot be run by {self._python}. Set backend.python to a Python that has it"
        else:
            problem = f"ended with status {status} before it answered. Check backend.args"
        failure = CannotCopy if self._refusal else VllmFailed
        raise failure(f"vLLM {problem}. It wrote:\n{self._excerpt()}".rstrip())

    def stop(self) -> None:
        """End it and all that it started. Any thread may call this, and more than once."""
        with self._stopping:
            if self._stopped:
                return
            self._stopped = True
            self._signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_SECONDS)
            self._signal(signal.SIGKILL)
            self._process.wait()
            assert self._process.stdin
            self._process.stdin.close()
            self._reader.join(_GRACE_SECONDS)  # its output ends when the last worker has gone

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def _relay(self, log: IO[str]) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                self._last_lines.append(line)
                if _CANNOT_COPY.search(line):
                    self._refusal = line
                with suppress(OSError, ValueError):  # a pipe that nobody empties would stall vLLM
                    print(line, end="", file=log, flush=True)

    def _excerpt(self) -> str:
        """The errors among its last lines: the cause is often far above the final traceback."""
        errors = [line for line in self._last_lines if _ERROR.search(line)]
        lines = list(errors or self._last_lines)[-_LAST_LINES:]
        return "".join(lines if self._refusal in lines else [self._refusal, *lines])


def names_drafter(args: Sequence[str]) -> bool:
    """Whether these arguments start vLLM with a drafter."""
    flags = "--speculative-config", "--spec-", "-sc"
    return any(arg.replace("_", "-").startswith(flags) for arg in args)


def _environment(inherited: Mapping[str, str], key: str, python: str) -> dict[str, str]:
    plugins = {*inherited.get("VLLM_PLUGINS", "").split(","), "draftloop"} - {""}
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    # In the environment, the key is hidden from `ps` and from the arguments that vLLM logs.
    ours = {"VLLM_API_KEY": key, UPSTREAM_KEY: key, "VLLM_PLUGINS": ",".join(sorted(plugins))}
    if os.sep in python:  # vLLM compiles kernels with its environment's `ninja`
        ours["PATH"] = os.pathsep.join(
            [str(Path(python).parent), inherited.get("PATH", os.defpath)]
        )
    return {**quiet, **inherited, **ours}


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
