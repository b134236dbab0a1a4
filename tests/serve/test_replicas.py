"""Scaling, replacement and draining, on real Ray Serve: known faults 21 to 23."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from draftloop.serve.ports import free_port
from tests.processes import DRAFTLOOP, call, client, started
from tests.serve.running import metrics, total
from tests.stores import register

pytestmark = pytest.mark.ray


def test_replicas_scale_drain_and_are_replaced_and_their_counts_add_up(
    config, route, checkpoint, tmp_path
):
    for _ in range(2):
        route.promote(register(route, checkpoint))
    port, home = free_port(), ("--home", config.home)
    sets = "target_requests=2", "upscale_seconds=1", "downscale_seconds=2", "stall_seconds=3"
    flags = "--port", port, "--replicas", "1:2", "--set=engine.budget=0"
    flags += tuple(f"--set=serve.{setting}" for setting in sets)
    env = {"PYTHONPATH": str(Path(__file__).with_name("stalling")), "STALL_FOLDER": str(tmp_path)}
    api, finished = client(port), []

    def ask(tokens, **options):
        options |= {"max_tokens": tokens, "extra_body": {"ignore_eos": True}}
        return api.completions.create(model=config.target, prompt="the owl", **options)

    def finish(stream):
        finished.append(list(stream)[-1].choices[0].finish_reason)

    def count(name):
        return total(metrics(port), name)

    def replicas():
        return {x["replica"]: x["version"] for x in call(port, "/drafters")[1]["replicas"]}

    with (
        started(*DRAFTLOOP, "serve", "--target", config.target, *home, *flags, env=env) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        server.wait_for(lambda: "Serving" in server.stderr)
        with pytest.raises(openai.APITimeoutError):
            ask(240, timeout=2)
        server.wait_for(lambda: count("draftloop:cancelled_requests_total") == 1, seconds=8)

        def overload():
            ask(240, stream=True).close()
            list(pool.map(lambda _: finish(ask(60, stream=True)), range(8)))
            return len(replicas()) == 2

        server.wait_for(overload)
        assert list(replicas().values()) == [2, 2]
        # One stream on each, which is little enough for a scale-down while both run.
        list(pool.map(finish, [ask(200, stream=True) for _ in range(2)]))
        server.wait_for(lambda: count("draftloop:replicas") == 1)
        assert count("vllm:request_success_total") == len(finished)

        [stuck] = replicas()
        for process in server.family():
            if ":replica" in " ".join(process.cmdline()):
                (tmp_path / str(process.pid)).touch()
        with pytest.raises(openai.InternalServerError, match="stuck"):
            ask(5)
        server.wait_for(lambda: call(port, "/health")[0] == 200)
        [(newcomer, version)] = replicas().items()
        assert (newcomer != stuck, version) == (True, 2)

        last = ask(120, stream=True)
        server.process.terminate()
        finish(last)
        server.finish()
    assert set(finished) == {"length"}
    logs = (config.home / "logs").glob("serve-*/serve/replica*.log")
    assert any(f"request={last.response.headers['x-request-id']} " in x.read_text() for x in logs)
