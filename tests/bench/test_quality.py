import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom

from draftloop.bench.bound import least_prompts, loss_bound
from draftloop.bench.quality import EXACT, Scored, decide, score, timings
from draftloop.config import QualityConfig
from draftloop.data.prompts import Prompt
from draftloop.engine.capacity import page_bytes
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.errors import UserError
from draftloop.pipelines.answer_checks import Check
from tests import tiny
from tests.relaxed import Reciting, questions_of, rule_of, write_questions

PROMPT = Prompt(origin="a.jsonl, line 3")


@pytest.mark.parametrize("tries", [1, 20])
@pytest.mark.parametrize(("worse", "better"), [(0.02, 0), (0.15, 0.1), (0.5, 0)])
def test_the_chance_that_any_bound_is_too_low_is_within_the_confidence(worse, better, tries):
    """The chance is summed over every outcome of 60 prompts, and not simulated."""
    count, missed = 60, 0.0
    for gains in range(count + 1 if better else 1):
        for harms in range(count - gains + 1):
            losses = [1] * harms + [-1] * gains + [0] * (count - gains - harms)
            if loss_bound(losses, 0.9, tries) >= worse - better:
                break
            rest = binom.pmf(harms, count - gains, worse / (1 - better))
            missed += binom.pmf(gains, count, better) * rest
    assert tries * missed <= 0.1


def test_the_bound_narrows_with_prompts_and_the_fewest_that_can_pass_are_known():
    noisy = [1] * 5 + [-1] * 5 + [0] * 90
    assert 0 < loss_bound(noisy * 30, 0.95) < 0.02 < loss_bound(noisy, 0.95) < 0.15
    least = least_prompts(0.02, 0.95, 3)
    assert loss_bound([0] * least, 0.95, 3) <= 0.02 < loss_bound([0] * (least - 1), 0.95, 3)
    assert loss_bound([1] * 5, 0.95) == 1 and least_prompts(1e-12, 0.95, 1) > 1e12


def test_the_gate_picks_the_fastest_rule_that_is_within_the_bound():
    def scored(wrong, tokens=100, relaxed=5):
        return Scored(
            [0] * wrong + [1] * (400 - wrong), *([x] * 400 for x in (tokens, 30, relaxed))
        )

    rules = {
        EXACT: (scored(100, relaxed=0), 10.0),
        "safe": (scored(101), 12.0),
        "faster": (scored(102), 14.0),
        "rambling": (scored(100, tokens=200), 25.0),
        "idle": (scored(100, relaxed=0), 15.0),
        "unproven": (scored(116), 20.0),  # its loss is within 0.05, and its bound is not
        "harmful": (scored(200), 30.0),
    }
    answers, speeds = ({name: pair[at] for name, pair in rules.items()} for at in (0, 1))
    result = decide(answers, speeds, QualityConfig(most_loss=0.05))
    assert [row.name for row in result.rows if not row.passed] == ["unproven", "harmful"]
    assert result.fastest == "faster"
    alone = decide({x: answers[x] for x in (EXACT, "safe")}, speeds, QualityConfig(most_loss=0.05))
    assert alone.rows[1].bound < result.rows[1].bound
    assert np.isclose(result.rows[3].speedup, 1.25)


@pytest.mark.parametrize(
    ("name", "answer", "reference", "score"),
    [
        ("number", "3 boxes cost $1,200.50.", "3 * 400.17 = <<1200.5>>\n#### 1200.5", 1),
        ("number", "It is 18.00", "18", 1),
        ("number", "So it is -3", "3", 0),
        ("number", "pages 2-3", "3", 1),
        ("number", "I cannot say.", "3", 0),
        ("text", " Paris\n", "paris", 1),
        ("text", "Paris, I think", "Paris", 0),
    ],
)
def test_an_answer_is_compared_with_its_reference(name, answer, reference, score):
    assert Check(name)(PROMPT, answer, reference) == score


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("numbr", "give number, text"),
        ("{file}:absent", "cannot be loaded"),
        ("{file}:large", r"line 3: it gave 7\.0"),
        ("{file}:unsure", "it gave nan"),
        ("{file}:broken", "line 3: ZeroDivisionError"),
    ],
)
def test_a_bad_check_is_refused_with_the_cause(tmp_path, name, cause):
    bodies = {"large": "7", "unsure": "float('nan')", "broken": "1 / 0"}
    file = tmp_path / "check.py"
    file.write_text("".join(f"def {x}(*_): return {body}\n" for x, body in bodies.items()))
    with pytest.raises(UserError, match=cause):
        Check(name.format(file=file))(PROMPT, "", None)


def test_scarce_kv_does_not_hide_what_a_rule_changes(target):
    asked = questions_of(target, [f"owl {at}" for at in range(6)], 30)
    drafter, rule = Reciting(target, target.source.encode("ab7")), "bild:rollback=99,drafts=24"
    own = drafter, rule_of(target, rule), asked, Check("tests.relaxed:is_even")
    scarce, roomy = (
        score(Engine(target, EngineConfig(kv_gib=gib)), *own)
        for gib in (8 * page_bytes(target) / 2**30, None)
    )
    assert scarce == roomy and all(roomy.relaxed)


def test_exact_speculation_is_timed_once_its_budget_has_learned_the_costs(target, monkeypatch):
    engine, added = Engine(target, EngineConfig()), []
    monkeypatch.setattr(engine, "add", lambda x: added.append(x) or engine.scheduler.add(x))
    rules = {"bild": rule_of(target, "bild"), EXACT: None}
    timings(engine, Reciting(target, [5]), rules, questions_of(target, ["red owl " * 20], 4))
    untimed, relaxed, timed = added[-3:]
    assert (untimed.text, untimed.rule, relaxed.rule) == (timed.text, None, rules["bild"])
    assert timed.reused == 0


def test_the_benchmark_runs_to_its_plot_and_resumes(config, target, tmp_path, monkeypatch, capsys):
    train, test = (write_questions(tmp_path / f"{x}.jsonl", target, 12, x) for x in (0, 1))
    small = tiny.write_target(tmp_path / "small", seed=1)
    flags = "--target", config.target, "--draft-model", small, "--train", train, "--test", test
    flags += "--work", config.home.parent, "--check", "tests.relaxed:is_even", "--max-tokens", 8
    flags += "--labelled", 8, "--tuned", 2, "--tested", 4, "--timed", 1
    flags += "--rules", "judge", "bild:rollback=9"
    monkeypatch.setattr("sys.argv", ["relaxed.py", *map(str, flags)])
    main = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/relaxed.py"))["main"]
    main()
    printed = capsys.readouterr().out.splitlines()[-4:]
    names = [json.loads(line)["name"].partition(":")[0] for line in printed]
    assert names == [EXACT, "judge", "bild", "the draft model alone"]
    assert "judge" in (config.home.parent / "relaxed.svg").read_text()
    main()
    assert capsys.readouterr().out.splitlines() == printed


def test_the_reward_model_learns_from_the_steps_up_to_the_first_unknown_number():
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/reward_model.py"))
    answer = "1. Add them.\n\nStep 2: 1,200 + 7 = 1207\n2.5 is left.\nSo 1207."
    steps = list(script["steps_of"]("1200 and 7? ", answer, "#### 1207"))
    assert [step.good for step in steps] == [True, True, False]
    assert steps[-1].text == "1200 and 7? " + answer.removesuffix("So 1207.")
    assert not any(
        step.good for x in ("$99.", "**99.**") for step in script["steps_of"]("", x, "7")
    )
