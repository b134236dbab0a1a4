"""Plant markers in requests to the real `serve`, and search all that it has written for them."""

import json
import re
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from draftloop.serve.ports import free_port
from tests.processes import DRAFTLOOP, call, draftloop, started, wait_until

pytestmark = pytest.mark.ray
RETENTION_SECONDS = 20
SLACK_SECONDS = 3


def holders(folders, marker, tokens):
    """The kinds of files that hold the marker, as text or as token ids in any form."""
    forms = [re.escape(marker.encode()), rb",\s*".join(b"%d" % token for token in tokens)]
    forms += [re.escape(np.array(tokens, kind).tobytes()) for kind in ("<i2", "<i4", "<i8")]
    pattern, found = re.compile(b"|".join(forms)), set()
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        try:
            content = path.read_bytes()
            if content.startswith(b"PAR1") and content.endswith(b"PAR1"):  # it is compressed
                content = json.dumps(pq.read_table(path).to_pylist(), default=str).encode()
        except FileNotFoundError:
            continue
        if pattern.search(content):
            found.add(path.suffix)
    return found


def test_a_marker_is_nowhere_after_store_false_forget_or_the_retention_time(config, target):
    port, home = free_port(), config.home
    flags = "--target", config.target, "--home", home, "--port", port, "--capture"
    settings = (
        "--set=capture.flush_seconds=0.2",
        f"--set=capture.retention_days={RETENTION_SECONDS / 86400}",
    )
    markers = private, forgotten, expired = "HERON-5521-a", "CURLEW-9034-b", "DUNLIN-7710-c"

    def ask(marker, **options):
        messages = [{"role": "user", "content": f"My code is {marker}."}]
        body = {"messages": messages, "max_tokens": 8, "ignore_eos": True, "stop": marker} | options
        assert call(port, "/v1/chat/completions", body | {"temperature": marker})[0] == 400
        assert call(port, "/v1/chat/completions", body | {"stream": True})[0] == 200
        return call(port, "/v1/chat/completions", body)[1]["usage"]["prompt_tokens_details"]

    def found(marker):
        return holders(folders, marker, target.source.encode(marker))

    with started(*DRAFTLOOP, "serve", *flags, *settings) as server:
        server.wait_for(lambda: "Serving" in server.stderr, seconds=400)
        [raylet] = [x for x in server.family() if x.name() == "raylet"]
        folders = home, Path(dict(x.partition("=")[::2] for x in raylet.cmdline())["--temp_dir"])

        ask(private, store=False)
        assert ask(forgotten, safety_identifier="ann")["cached_tokens"] > 0
        wait_until(lambda: found(forgotten) == {".parquet", ".safetensors"})
        assert found(private) == set()

        assert draftloop("forget", "--user", "ann", "--home", home)["traces"] > 0
        assert found(forgotten) == set()

        ask(expired)
        deadline = time.time() + RETENTION_SECONDS
        wait_until(lambda: found(expired) == {".parquet", ".safetensors"})
        wait_until(lambda: not found(expired), 4 * RETENTION_SECONDS)
        time.sleep(max(0, deadline + SLACK_SECONDS - time.time()))  # memory has its own thread
        for marker in forgotten, expired:  # nor does the prefix cache still know them
            body = {"messages": [{"role": "user", "content": f"My code is {marker}."}]}
            reply = call(port, "/v1/chat/completions", body | {"max_tokens": 1})[1]
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        draftloop("forget", "--all", "--home", home)

        server.process.terminate()
        server.finish()
        assert list((home / "logs").rglob("replica*"))
        assert [marker for marker in markers if found(marker) or marker in server.stderr] == []
