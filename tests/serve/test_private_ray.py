"""What the real `serve` command keeps off the disk, on a Ray whose first starts fail."""

import json
import socket
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest
from transformers import AutoTokenizer

from draftloop.serve.ports import free_port
from tests import tiny
from tests.processes import DRAFTLOOP, call, open_to_others, started, wait_until

pytestmark = pytest.mark.ray
MARKER, LONG = "PLOVER7431", "L" * 1000


def test_serve_outlasts_failed_starts_and_slow_readers_and_leaves_no_text_behind(config, tmp_path):
    target = tiny.write_target(tmp_path / "target", max_position_embeddings=2048)
    tokenizer = AutoTokenizer.from_pretrained(target)
    tokenizer.add_tokens([LONG])  # so that a short prompt makes a large body and reply
    tokenizer.save_pretrained(target)
    port, prompt = free_port(), MARKER + LONG * 600
    body = {"prompt": prompt, "echo": True, "n": 32, "max_tokens": 1, "store": False}
    flags = "--target", target, "--home", config.home, "--port", port, "--capture"
    env = {"PYTHONPATH": str(Path(__file__).with_name("faulty"))}

    def ask(stream):
        connection = HTTPConnection("127.0.0.1", port)
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": stream}))
        return connection.getresponse()

    def holders(*folders):
        files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
        return [path for path in files if MARKER.encode() in path.read_bytes()]

    def process(word):
        [found] = [x for x in server.family() if word in "".join(x.cmdline()[:1])]
        return found

    def titles():
        for each in server.family():
            with suppress(psutil.NoSuchProcess):
                yield from each.cmdline()[:1]

    with started(*DRAFTLOOP, "serve", *flags, env=env) as server:
        server.wait_for(lambda: "Serving" in server.stderr, seconds=400)
        assert "Ray did not start: The current node timed out. Trying again" in server.stderr
        assert "Ray Serve did not start: HTTP proxies not" in server.stderr
        assert "Traceback" not in server.stderr
        raylet, proxy = process("raylet"), process("ProxyActor")  # the failed tries left none
        scratch = Path(dict(x.partition("=")[::2] for x in raylet.cmdline())["--temp_dir"])
        assert scratch.parent.stat().st_mode & 0o077 == 0

        before = proxy.memory_info().rss
        stalled = [ask(stream) for stream in (True, False) * 3]  # 19 MB each
        assert call(port, "/v1/completions", {"prompt": f"crash {MARKER}"})[0] == 500
        with closing(ask(stream=False)) as prompt_reader:
            choices = json.load(prompt_reader)["choices"]
        assert [choice["text"].startswith(prompt) for choice in choices] == [True] * 32
        assert proxy.memory_info().rss - before < 50 << 20
        for response in stalled:
            assert response.read().count(MARKER.encode()) == 32

        assert holders(scratch, config.home) == []
        assert any("KeyError" in x.read_text() for x in scratch.glob("*/logs/serve/replica*"))
        for user in proxy, process(":replica"):  # the object store's pages were never touched
            assert sum(x.rss for x in user.memory_maps() if "plasma" in x.path) < len(prompt)
        assert open_to_others(config.home / "logs") == []

        server.process.kill()
        # Ray's two agents take a minute more, trying to report that the others have gone.
        wait_until(lambda: all("Agent" in title for title in titles()))
    with started(*DRAFTLOOP, "--version") as next_command:
        next_command.finish()
    assert not scratch.parent.exists()
