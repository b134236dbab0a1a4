"""What `serve` refuses before it starts a proxy, what it asks of Ray, and the real command."""

import os
import shlex
import signal
from contextlib import closing

import openai
import psutil
import pytest
from draftloop_vllm.refusals import version_refusal

from draftloop.backends.upstream import connect
from draftloop.config import load_config
from draftloop.errors import UserError
from draftloop.serve import replica_needs
from draftloop.serve.app import serving
from draftloop.serve.ports import free_port
from draftloop.serve.proxy.checks import checked_proxy
from draftloop.serve.proxy.own_vllm import OwnVllm
from tests.exports import altered
from tests.fake_upstream import fake_python
from tests.processes import DRAFTLOOP, call, client, started
from tests.serve.proxy.asking import stored
from tests.serve.running import metrics, total
from tests.stores import register


def refusal(config):
    with pytest.raises(UserError) as caught, serving(config):
        pass
    return str(caught.value)


def test_an_upstream_that_will_not_do_is_named_with_the_remedy(upstream, configured):
    fake = upstream(drafter=None)
    config = configured(fake, serve__learn=True, serve__port=free_port())
    for change, remedy in (
        (lambda: None, "draftloop export starter"),
        (lambda: vars(fake).update(plugin=False), "pip install ./plugin"),
        (lambda: vars(fake).update(model="another", root="another"), "Pass that model as --target"),
        (fake.stop, "Check that it is running"),
    ):
        change()
        assert fake.url in (message := refusal(config)) and remedy in message


def test_a_champion_that_cannot_be_loaded_is_refused_unless_drafters_are_left_alone(
    route, checkpoint, export, upstream, configured, tmp_path, caplog
):
    stock, down = upstream(), upstream()
    stock.plugin = False
    down.stop()
    checked_proxy(configured(stock, down))
    assert f"{stock.url} lacks" in caplog.text and f"{down.url} does not answer" in caplog.text
    route.promote(register(route, checkpoint))
    misshapen = upstream(
        altered(export, tmp_path / "x", eagle_aux_hidden_state_layer_ids=[1, 2, 3])
    )
    for fake, cause in (stock, "plugin"), (misshapen, "taps"):
        message = refusal(configured(fake, serve__port=free_port()))
        assert fake.url in message and cause in message and "--drafter none" in message
        checked_proxy(configured(fake, drafter="none"))


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"backend__kind": "vllm"}, "Not both"),
        ({"drafter": "lookup"}, "needs the native back end"),
        ({"backend__args": ["-tp=2"]}, "for --backend vllm"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(upstream, configured, settings, words):
    assert words in refusal(configured(upstream(), serve__port=free_port(), **settings))


VLLM = {"backend.kind": "vllm"}


@pytest.mark.parametrize(
    "gpus, settings, replica, learner",
    [
        (8, VLLM | {"backend.args": ["-tp", "2", "--pipeline_parallel_size=2", "-dp=2"]}, 8, 0),
        (
            8,
            VLLM | {"backend.args": ["--tensor-parallel-size", "2"], "serve.replicas": "1:3"},
            2,
            1,
        ),
        (8, VLLM | {"backend.args": ["-tp=2", "--prefill-context-parallel-size=2"]}, 4, 1),
        (1, VLLM, 1, 0),
        (1, VLLM | {"stages.serve.gpus": 0.5, "stages.retrain.gpus": 0.5}, 0.5, 0.5),
        (0, VLLM | {"backend.args": ["-tp", "2"]}, 0, 0),
        (1, {"backend.upstreams": ["http://127.0.0.1:1"]}, 0, 1),
        (1, {}, 0.5, 0.5),
    ],
)
def test_a_replica_asks_for_the_gpus_of_its_back_end(monkeypatch, gpus, settings, replica, learner):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    needs = replica_needs.needs_of_serving(load_config([], settings | {"serve.learn": True}))
    assert [need.each.gpus for need in needs] == [replica, learner]


@pytest.mark.parametrize(
    "args, starters",
    [(["--spec-model", "mine"], 0), (["-sc.method=mtp"], 0), (["--specialize-active-lora"], 1)],
)
def test_a_drafter_in_the_arguments_takes_the_starters_place(configured, tmp_path, args, starters):
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "$@"\n')
    python.chmod(0o755)
    with pytest.raises(UserError, match="It wrote") as caught:
        OwnVllm(configured(backend__kind="vllm", backend__python=str(python), backend__args=args))
    assert str(caught.value).count("--speculative-config") == starters


@pytest.mark.parametrize(
    "refusal",
    [
        None,
        f"Value error, {version_refusal('0.37.0')}",
        "Value error, Unsupported speculative method: 'draftloop'",  # with an older plugin
    ],
)
def test_its_own_vllm_copies_unless_that_is_refused(configured, tmp_path, refusal):
    fake, python = fake_python(tmp_path), tmp_path / "picky"
    refuse = f"echo {shlex.quote(refusal)}; exit 1" if refusal else ""
    python.write_text(
        f'#!/bin/sh\ncase "$*" in *\\"draftloop\\"*) {refuse};; esac\nexec {fake} "$@"\n'
    )
    python.chmod(0o755)
    config = configured(backend__kind="vllm", backend__python=str(python))
    with closing(OwnVllm(config)) as vllm, connect(vllm.process.url, vllm.process.key) as own:
        assert own.drafter().copies == (refusal is None)


def test_a_vllm_that_fails_for_another_reason_is_not_started_again(configured, tmp_path):
    notice = "Using custom speculative method 'draftloop'. This is an experimental feature"
    (python := tmp_path / "python").write_text(f'#!/bin/sh\necho "{notice}" | tee -a "$0.log"\n')
    python.chmod(0o755)
    with pytest.raises(UserError, match="It wrote"):
        OwnVllm(configured(backend__kind="vllm", backend__python=str(python)))
    assert (tmp_path / "python.log").read_text().count(notice) == 1


def test_a_retired_replica_reports_its_vllms_last_counts(configured, tmp_path):
    python = str(fake_python(tmp_path))
    config = configured(backend__kind="vllm", backend__python=python, drafter="none")
    with closing(OwnVllm(config)) as vllm, connect(vllm.process.url, vllm.process.key) as own:
        vllm.scrape()
        own.completion({"prompt": "a"})
    counts = {name: samples[0][2] for name, _, _, samples in vllm.scrape()}
    assert counts["vllm:request_success"] == 1


@pytest.mark.ray
def test_a_replica_runs_its_own_vllm_and_is_replaced_with_it(config, route, checkpoint, tmp_path):
    route.promote(register(route, checkpoint))
    port, python = free_port(), fake_python(tmp_path, "--delay", "0.02")
    flags = "--target", config.target, "--home", config.home, "--port", port, "--capture"
    flags += "--backend", "vllm", f"--set=backend.python={python}", "--set=serve.poll_seconds=0.2"
    flags += ("--set=capture.flush_seconds=600",)  # so each replica writes its traces as it ends

    def ask(**options):
        return client(port).completions.create(model=config.target, prompt="the owl", **options)

    def vllm():
        [found] = [x for x in server.family() if "tests.fake_upstream" in x.cmdline()]
        return found.pid

    with started(*DRAFTLOOP, "serve", *flags) as server:
        server.wait_for(lambda: "Serving" in server.stderr)
        assert ask().speculation["version"] == 1
        ask(max_tokens=9999, stream=True).close()
        server.wait_for(lambda: total(metrics(port), "draftloop:cancelled_requests_total") == 1, 10)

        stream, killed = ask(max_tokens=9999, stream=True), vllm()
        os.kill(killed, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="mid-answer"):
            list(stream)
        server.wait_for(lambda: not psutil.pid_exists(killed) and call(port, "/health")[0] == 200)
        assert ask().speculation["version"] == 1
        assert total(metrics(port), "vllm:request_success_total") == 2

        last = ask(max_tokens=100, stream=True)
        server.process.terminate()
        assert list(last)[-1].choices[0].finish_reason == "length"
        server.finish()
    assert len(stored(config)) == 3
