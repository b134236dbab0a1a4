import json
import re
import socket
import subprocess
import sys

import openai
import pytest

from draftloop.engine.options import Sampling
from draftloop.registry.runs import open_run
from draftloop.report.ui import curves_page, newest_curves_page
from draftloop.serve.ports import free_port
from tests import tiny
from tests.browser import browser_page
from tests.processes import DRAFTLOOP, call, started
from tests.stores import damaged, register


def test_generate_prints_the_plain_answer(cli, config, target, checkpoint):
    [plain] = tiny.run(target, [tiny.encode(target, "an owl")], Sampling(max_tokens=30))
    flags = "--target", config.target, "--drafter", checkpoint, "--max-tokens", 30
    text = target.source.decode(plain.answer)
    assert cli("generate", "an owl", *flags) == text + "\n"
    report = json.loads(cli("generate", "an owl", *flags, "--json"))
    assert (report["text"], report["speculation"]["drafter"]) == (text, "eagle3")


def test_show_drafts_marks_what_was_accepted_and_changes_nothing_else(cli, config, checkpoint):
    flags = "--target", config.target, "--drafter", checkpoint, "--max-tokens", 30, "--budget", 5
    marked = cli("generate", "an owl", *flags, "--show-drafts")
    assert re.sub("[⟦⟧]", "", marked) == cli("generate", "an owl", *flags)
    facts = json.loads(cli("generate", "an owl", *flags, "--json"))["speculation"]
    assert 0 < marked.count("⟦") <= min(facts["steps"], facts["accepted"])
    assert "⟦" not in cli("generate", "an owl", *flags, "--drafter", "none", "--show-drafts")


def test_prompts_shows_what_was_understood(cli, tmp_path):
    (path := tmp_path / "a.csv").write_text("Ask;Answer\n007;yes\n")
    assert "--column" in cli("prompts", path, status=2)
    assert "1 prompts, 1 with an answer" in cli("prompts", path, "--column", "ask")
    [record] = json.loads(cli("prompts", path, "--column", "ask", "--json"))
    assert record["messages"] == [{"role": "user", "content": "007"}]


def test_status_promote_and_rollback(cli, config, route, checkpoint, tmp_path):
    assert json.loads(cli("status", "--json")) == []
    assert "No drafter" in cli("promote", 1, status=2)
    for folder in (checkpoint, checkpoint, damaged(checkpoint, tmp_path, "truncated")):
        register(route, folder, tokens_per_step=2.5, decision="passed")
    cli("promote", 1)
    assert "no earlier champion" in cli("rollback", status=2)
    cli("promote", 2, "--target", config.target)
    assert "truncated" in cli("promote", 3, status=2)
    assert "no version 4" in cli("promote", 4, status=2)
    assert "Version 1 is the champion" in cli("rollback")
    assert json.loads(cli("status", "--json"))[0] == {
        "target": config.target,
        "route": "default",
        "version": 1,
        "kind": "eagle3",
        "aliases": ["champion"],
        "tokens_per_step": 2.5,
        "decision": "passed",
    }
    assert "champion" in cli("status")
    assert json.loads(cli("status", "--route", "other", "--json")) == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("distill --prompts {good}", "--target"),
        ("distill --target {model}", "--prompts"),
        ("distill --target ./no/such/model --prompts {good}", "./no/such/model: not a folder"),
        ("distill --target {folder} --prompts {good}", "cannot load this model"),
        ("distill --target {model} --prompts absent.jsonl", "absent.jsonl: no such file"),
        ("distill --target {model} --prompts {empty}", "holds no prompts"),
        ("distill --target {model} --prompts {bad} --max-tokens 8", "line 201"),
        ("distill --target {model} --prompts {good} --max-tokens 8 --limit 1", "too few"),
        ("distill --target {model} --prompts {good} --max-tokens 8 --keep-answers", "no answer"),
        ("bench --target {model} --prompts {good} --encoding klingon", "reading.encoding"),
        ("bench --target {model} --prompts {good} --concurrency 0", "bench.concurrency"),
        ("bench --target {model} --prompts {good} --by-category", "field named category"),
        ("bench --prompts {good} --url localhost:8000", "--url"),
        ("bench --prompts {good} --url http://:secret@localhost", "--api-key"),
        ("bench --prompts {good} --url http://localhost --budget 3", "give neither"),
        ("bench --url http://localhost:1 --url http://localhost:2 --api-key k", "several servers"),
        ("distill --target {model} --prompts {good} --limit 0", "distill.limit"),
        ("distill --target {model} --prompts {good} --drafter lookup", "not a kind that trains"),
        ("distill --target {model} --prompts {good} --set training.epoch=1", "training.epoch"),
        ("distill --target {model} --prompts {good} --set epochs", "key=value"),
        ("serve --target {model} --port {busy}", "in use"),
        ("serve --target {model} --port {free} --drafter 7", "no version 7"),
        ("serve --target {model} --port {free} --replicas 0", "serve.replicas"),
        ("serve --target {model} --port {free} --set engine.kv_gib=1e-9", "engine.kv_gib"),
        ("ui --port {busy}", "in use"),
        ("generate hi --target {model} --top-p 2", "top_p"),
        ("generate hi --target {model} --max-tokens 999", "context of 256"),
        ("generate hi --target {model} --set engine.device=abacus", "not a device"),
        ("generate hi --target {model} --set engine.device=cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("bench --target {model} --prompts {good} --config absent.yaml", "absent.yaml"),
        ("run {empty}", "no steps"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_before_ray_starts(cli, config, tmp_path, line, cause):
    good, bad = (tiny.write_prompts(tmp_path / name, 200) for name in ("good", "bad"))
    bad.write_text(bad.read_text() + "oops\n")
    (tmp_path / "empty").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        names = {"good": good, "bad": bad, "empty": tmp_path / "empty", "folder": tmp_path}
        names |= {"model": config.target, "busy": taken.getsockname()[1], "free": free_port()}
        assert cause in cli(*(word.format(**names) for word in line.split()), status=2)


def test_help_needs_none_of_the_heavy_libraries():
    program = "import sys, draftloop.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "typer" in loaded
    assert not {"torch", "ray", "mlflow", "transformers", "datasets", "pyarrow"} & set(loaded)


def test_the_ui_shows_the_registry_on_loopback_and_ends_cleanly(config, route, checkpoint):
    register(route, checkpoint)
    port = free_port()
    with started(*DRAFTLOOP, "ui", "--home", config.home, "--port", port) as ui:
        _, found = ui.wait_for(
            lambda: (reply := call(port, "/api/2.0/mlflow/registered-models/search"))[0] and reply
        )
        assert [model["name"] for model in found["registered_models"]] == [route.name]
        with openai.DefaultHttpxClient(trust_env=False) as http:
            assert curves_page(route) in http.get(f"http://127.0.0.1:{port}/").text
            assert http.get(f"http://127.0.0.1:{port}/", headers={"Host": "other"}).is_error
        assert ui.addresses() == {"127.0.0.1"}
        ui.press_ctrl_c()
        ui.finish()


def test_the_ui_has_curves_to_open_on_during_a_first_distillation(route, tmp_path):
    assert newest_curves_page(route.store) is None
    with open_run(route, "distill-eagle3", {}, tmp_path / "marker"):
        assert newest_curves_page(route.store) == curves_page(route) and not route.versions()


@pytest.mark.clients
def test_a_browser_opens_the_ui_on_a_training_curve_with_a_link_to_the_model(
    config, route, useless, tmp_path
):
    with open_run(route, "distill-eagle3", {}, tmp_path / "marker") as run:
        for step in range(1, 30):
            run.log({"loss": 5 / step}, step)
        route.register(useless, run.id, {"kind": "eagle3", "tokens_per_step": 2.5})
    port = free_port()
    with (
        started(*DRAFTLOOP, "ui", "--home", config.home, "--port", port) as ui,
        browser_page(1400, 900) as page,
    ):
        ui.wait_for(lambda: call(port, "/health")[0])
        page.set_default_timeout(120_000)
        page.goto(f"http://127.0.0.1:{port}")
        (curve := page.locator(".scatterlayer .js-line").first).wait_for()
        assert 0 < curve.bounding_box()["y"] < 800
        link = page.get_by_role("link", name="See the registered versions")
        page.goto(link.evaluate("link => link.href"))  # a click would open another tab
        page.get_by_text("2.50 tokens per step").wait_for()
