"""The real command, on real Ray Serve and MLflow."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import pytest

from draftloop.serve.ports import free_port
from tests import tiny
from tests.processes import DRAFTLOOP, call, client, draftloop, started
from tests.stores import damaged, register

pytestmark = pytest.mark.ray


def stream(api, model, text):
    *chunks, last = api.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": text}],
        temperature=0,
        max_tokens=120,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    return "".join(chunk.choices[0].delta.content for chunk in chunks), last.speculation


def test_distill_promote_and_rollback_reach_running_replicas_and_change_no_text(
    config, route, target, checkpoint, tmp_path
):
    texts = tiny.sentences(6, seed=5)
    plain = tiny.run(target, [tiny.encode(target, text) for text in texts], tiny.greedy(120))
    expected = {t: target.source.decode(r.answer) for t, r in zip(texts, plain, strict=True)}
    for folder in (checkpoint, damaged(checkpoint, tmp_path, "NaN")):
        register(route, folder)
    port, home, seen, done = free_port(), ("--home", config.home), [], threading.Event()

    def traffic():
        api = client(port)
        for text in cycle(texts):
            answer, speculation = stream(api, config.target, text)
            assert answer == expected[text]
            seen.append(speculation)
            if done.wait(0.2):
                return

    def replicas():
        return call(port, "/drafters")[1]["replicas"]

    def follows(version):
        server.wait_for(lambda: [x["version"] for x in replicas()] == [version, version])
        start = len(seen) + len(clients)  # these may have begun before the swap
        server.wait_for(lambda: len(seen) > start + 6 or any(x.done() for x in clients))
        assert {speculation["version"] for speculation in seen[start:]} == {version}
        assert sum(speculation["accepted"] for speculation in seen[start:]) > 0

    prompts = tiny.write_prompts(tmp_path / "prompts.jsonl", 40)
    distill = "distill", "--target", config.target, "--prompts", prompts, "--max-tokens", 32
    flags = "--port", port, "--replicas", 2, "--set", "serve.poll_seconds=0.3"
    flags += "--set", "engine.budget=5"  # drafting for so small a target does not pay
    with (
        started(*DRAFTLOOP, "serve", "--target", config.target, *home, *flags) as server,
        ThreadPoolExecutor() as pool,
    ):
        server.wait_for(lambda: "Serving" in server.stderr)
        clients = [pool.submit(traffic) for _ in range(2)]
        try:
            follows(None)
            for command, version in ((distill, 3), (("promote", 1), 1), (("rollback",), 3)):
                assert draftloop(*command, *home)["version"] == version
                follows(version)
            route.promote(2)  # as from MLflow's UI, which checks nothing
            server.wait_for(lambda: all("NaN" in (x["error"] or "") for x in replicas()))
            follows(3)
            # Ray's dashboard process probes cloud metadata unless its HOME has this file.
            [dashboard] = [
                p for p in server.family() if "dashboard.py" in " ".join(p.cmdline()[:3])
            ]
            assert (Path(dashboard.environ()["HOME"]) / "ray_bootstrap_config.yaml").exists()
            assert server.addresses() == {"127.0.0.1"}
        finally:
            done.set()
            for each in clients:
                each.result()
        server.process.terminate()
        server.finish()
