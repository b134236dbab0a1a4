import json
import shlex
from contextlib import redirect_stderr
from io import StringIO

import pytest

from draftloop import LLM, UserError
from draftloop.registry.heads import HeadVersions
from draftloop.registry.versions import find_routes
from tests.relaxed import saved_cut, write_questions

HARMFUL, STRICT = "bild:fallback=0,rollback=99", "bild:rollback=0"


@pytest.fixture(scope="module")
def files(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quality")
    return write_questions(folder / "a.jsonl", target, 12), saved_cut(target, folder / "drafter")


@pytest.fixture
def bench(cli, config, files):
    def run(*flags, status=0):
        own = "--prompts", files[0], "--drafter", files[1], "--max-tokens", 8, "--most-loss", 0.5
        short = "--check", "text", "--set", "quality.timed=1"
        return cli("bench", "--target", config.target, *own, *short, *flags, status=status)

    return run


def llm(config, drafter, rule, **settings):
    settings |= {"engine.acceptance": rule, "engine.device": "cpu"}
    return LLM(config.target, drafter, home=config.home, settings=settings)


def test_the_gate_refuses_a_setting_that_harms_the_answers(bench, config, files, tmp_path):
    rules = "--acceptance", HARMFUL, "--acceptance", STRICT
    result = json.loads(bench(*rules, "--plot", tmp_path / "plot.svg", "--json"))
    exact, harmful, strict = result["rows"]
    assert (exact["quality"], strict["quality"], strict["passed"]) == (1, 1, True)
    assert harmful["bound"] >= harmful["loss"] > 0.5 and not harmful["passed"]
    assert harmful["tokens_per_step"] > strict["tokens_per_step"] and result["fastest"] == "exact"
    assert "bild" in (tmp_path / "plot.svg").read_text()
    with pytest.raises(UserError, match="passed no quality gate"):
        llm(config, files[1], HARMFUL)
    assert not llm(config, files[1], STRICT).generate("owl", max_tokens=4)[0].speculation["exact"]


def test_the_refusals_command_opens_the_gate_for_this_target_and_drafter_alone(
    cli, bench, config, files, target, tmp_path
):
    generate = "generate", "--target", config.target, "--drafter", files[1], "--max-tokens", 12
    generate += "--set", f"engine.acceptance={HARMFUL}", "--json", "owl"
    words = shlex.split(cli(*generate, status=2).partition("Run: draftloop ")[2])
    lax = "--check", "tests.relaxed:anything", "--most-loss", 0.5, "--max-tokens", 8
    assert "yes" in cli(*(files[0] if x == "FILE" else x for x in words), *lax)
    assert json.loads(cli(*generate))["speculation"]["relaxed"]

    model = llm(config, files[1], HARMFUL)
    options = {}, {"exact": True}, {"temperature": 0.5}
    told = [model.generate("owl", max_tokens=4, **own)[0].speculation for own in options]
    assert [own["exact"] for own in told] == [False, True, True]
    for drafter, rule, settings in [
        (saved_cut(target, tmp_path / "other", layers=2), HARMFUL, {}),
        (files[1], f"{HARMFUL},drafts=9", {}),
        (files[1], HARMFUL, {"engine.quantization": "int8"}),
        (files[1], HARMFUL, {"route": "support"}),
    ]:
        with pytest.raises(UserError, match="passed no quality gate"):
            llm(config, drafter, rule, **settings)

    bench("--acceptance", HARMFUL)  # a later failure takes the pass back
    assert "passed no quality gate" in cli(*generate, status=2)


def test_generate_says_that_a_relaxed_answer_is_not_exact(cli, bench, config, files):
    bench("--acceptance", STRICT)
    flags = "--target", config.target, "--drafter", files[1], "--max-tokens", 4, "owl"
    for rule in STRICT, "exact":
        with redirect_stderr(StringIO()) as told:
            cli("generate", "--set", f"engine.acceptance={rule}", *flags)
        assert ("not exact" in told.getvalue()) == (rule == STRICT)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--most-loss", 0.02], "Give at least"),
        (["--check", "number"], "needs a reference answer"),
        (["--max-tokens", 2], "any rule would pass"),
        (["--acceptance", "judge"], "draftloop judge"),
        (["--set", "drafter=suffix"], "earlier requests"),
        (["--set", "backend.kind=vllm"], "cannot apply"),
        (["--plot", "plot.txt"], ".svg or .png"),
        (["--by-category"], "takes none of"),
    ],
)
def test_a_gate_that_could_show_nothing_is_refused(bench, flags, cause):
    assert cause in bench("--acceptance", STRICT, *flags, status=2)


def test_repeating_a_prompt_adds_no_evidence(bench, files, tmp_path):
    (again := tmp_path / "again.jsonl").write_text(files[0].read_text() * 30)
    flags = "--acceptance", STRICT, "--prompts", again, "--most-loss", 0.05
    assert "on 12 prompts" in bench(*flags, status=2)


def test_a_head_is_registered_and_gated_only_on_prompts_that_it_has_not_seen(
    cli, bench, config, route, files, target, tmp_path
):
    rule, seen = "judge", write_questions(tmp_path / "seen.jsonl", target, 12, seed=1)
    flags = "--target", config.target, "--drafter", files[1], "--prompts", seen, "--rule", rule
    flags += "--max-tokens", 8, "--json"
    assert "at least 4 of each" in cli("judge", *flags, "--check", "text", "--limit", 2, status=2)
    result = json.loads(cli("judge", *flags, "--check", "tests.relaxed:is_even"))
    assert result["version"] == HeadVersions(route, result["rule"]).newest() == 1
    assert find_routes(route.store) == []
    assert "flatter" in bench("--acceptance", rule, "--prompts", seen, status=2)
    assert "version=1" in bench("--acceptance", rule)


def test_a_server_refuses_to_start_with_a_rule_that_it_cannot_serve(cli, config, monkeypatch):
    monkeypatch.setattr("draftloop.cli.serve.check_port", lambda *_: None)
    monkeypatch.setattr("draftloop.serve.app.check_port", lambda *_: None)
    for setting, flags, cause in [
        ("engine.acceptance.support=bild", [], "--route support --drafter champion --acceptance"),
        ("engine.acceptance=bild", ["--backend", "vllm"], "cannot apply a relaxed rule"),
        ("engine.acceptance=bild", ["--drafter", "none"], "needs a drafter"),
        ("engine.acceptance=bold", [], "not a relaxed rule"),
        ("engine.acceptance.A=bild", [], "not the name of a route"),
    ]:
        assert cause in cli("serve", "--target", config.target, "--set", setting, *flags, status=2)
