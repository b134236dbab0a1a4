"""`serve --backend vllm`, with the real command and the real vLLM."""

import json
import os
import signal

import pytest

from draftloop.registry.slots import recorded_slot
from draftloop.serve.ports import free_port
from tests import live, tiny
from tests.processes import DRAFTLOOP, call, client, started
from tests.serve.proxy.asking import stored
from tests.serve.running import metrics, total
from tests.stores import register
from tests.vllm.server import PYTHON, START_SECONDS

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3 * START_SECONDS)]


def test_a_replica_serves_swaps_and_replaces_a_killed_vllm(config, route, checkpoint, target):
    port, [prompt] = free_port(), tiny.sentences(1)
    backend = {"kind": "vllm", "python": PYTHON, "args": ["--dtype", "float32"]}
    flags = "--target", config.target, "--home", config.home, "--port", port, "--capture"
    # The starter gets the shape of the checkpoint that is promoted below.
    flags += f"--set=backend={json.dumps(backend)}", "--set=training.options.vocab_size=64"

    def ask(**options):
        return live.ask(client(port), config.target, prompt, **options)

    def versions():
        status, found = call(port, "/drafters")
        return [replica["version"] for replica in found["replicas"]] if status == 200 else None

    def vllm_processes():
        return [x for x in server.family() if "launch.py" in " ".join(x.cmdline())]

    with started(*DRAFTLOOP, "serve", *flags) as server:
        server.wait_for(lambda: "Serving" in server.stderr, START_SECONDS)
        blank = ask()
        assert (blank.speculation["drafter"], blank.speculation["version"]) == ("eagle3", None)
        assert server.wait_for(lambda: recorded_slot(route)).copies

        route.promote(register(route, checkpoint))
        server.wait_for(lambda: versions() == [1])
        *chunks, last = ask(stream=True, stream_options={"include_usage": True})
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert text == blank.choices[0].message.content
        assert last.speculation["version"] == 1
        assert last.speculation["steps"] < 0.7 * blank.speculation["steps"]
        assert not any(getattr(chunk.choices[0], "token_ids", None) for chunk in chunks)
        assert total(metrics(port), "vllm:request_queue_time_seconds_count") == 2  # vLLM's own

        old = vllm_processes()
        [api_server] = [x for x in old if x.pid == os.getpgid(x.pid)]
        api_server.send_signal(signal.SIGKILL)
        server.wait_for(lambda: not set(old) & set(vllm_processes()))
        server.wait_for(vllm_processes)  # the old replica may take a moment to fail its /health
        server.wait_for(lambda: call(port, "/health")[0] == 200, START_SECONDS)
        again = ask()
        assert again.choices[0].message.content == text
        assert again.speculation == last.speculation
        server.process.terminate()
        server.finish()
    traces = stored(config)
    length = tiny.greedy(blank.usage.completion_tokens)
    [ours] = tiny.run(target, [tiny.encode(target, prompt)], length)
    assert [trace.text for trace in traces] == [ours.text] * 3
    assert (traces[-1].drafter_version, traces[-1].arm) == (1, "champion")
