import json

import pytest

from draftloop.bench.interleave import Answer, BatchResult, Case, run_interleaved
from draftloop.bench.rows import summarise
from draftloop.bench.run import read_cases
from draftloop.config import load_config
from draftloop.data.prompts import Prompt
from draftloop.engine.options import Sampling
from tests.processes import ROOT

SPEC_BENCH = ROOT.parent / "shared/data/spec_bench.jsonl"


def turn(seconds, accepted, text="same", **labels):
    """11 tokens, the first of them after one second."""
    answer = Answer(text, 11, 1.0, 1.0 + seconds, len(accepted), accepted)
    parts = {"drafting": seconds / 4, "verifying": 3 * seconds / 4}
    return BatchResult([answer], 1.0 + seconds, 10, seconds, parts, **labels)


def test_figures_are_pooled_over_time_and_split_by_repeat_and_category():
    labels = [{"repeat": repeat, "category": name} for repeat in (0, 1) for name in "ab"]
    plain = [turn(2.0, [0] * 10, **own) for own in labels]
    fast = [turn(s, [0, 1, 2, 3], **own) for s, own in zip((1, 2, 0.5, 0.5), labels, strict=True)]
    first, second = summarise({"plain": plain, "fast": fast})
    assert (first.speedup, first.tokens_per_step, first.acceptance_by_position) == (1, 1, [])
    assert (second.tokens_per_second, second.speedup, second.tokens_per_step) == (10, 2, 2.5)
    assert second.end_to_end_tokens_per_second == 44 / 8
    assert [own.speedup for own in second.repeats] == pytest.approx([4 / 3, 4])
    speedups = {name: own.speedup for name, own in second.categories.items()}
    assert speedups == pytest.approx({"a": 8 / 3, "b": 1.6})
    assert second.acceptance_by_position == [0.75, 0.5, 0.25]
    assert second.step_shares == {"drafting": 0.25, "verifying": 0.75}
    assert second.first_token_ms == {"p50": 1000, "p90": 1000, "p99": 1000}
    assert second.per_token_ms == pytest.approx({"p50": 75, "p90": 170, "p99": 197})


def test_answers_that_come_whole_are_compared_with_their_prefill():
    whole = BatchResult([Answer("same", 11, 6.0, 6.0)], 6.0)
    assert summarise({"whole": [whole], "streamed": [turn(2, [0])]})[1].speedup == pytest.approx(2)
    assert summarise({"streamed": [turn(2, [0])], "whole": [whole]})[1].speedup == pytest.approx(
        0.5
    )


def test_one_changed_text_is_reported():
    turns = {"plain": [turn(1, [0])] * 2, "other": [turn(1, [0]), turn(1, [0], "changed")]}
    assert [row.identical for row in summarise(turns)] == [True, False]


def test_systems_alternate_and_no_batch_mixes_categories():
    calls = []

    def system(name):
        return lambda cases, repeat: (
            calls.append((name, [x.category for x in cases])) or BatchResult()
        )

    cases = [Case(Prompt(origin=""), [], Sampling(), category) for category in "aaba"]
    turns = run_interleaved({name: system(name) for name in "xy"}, cases, 2, repeats=2)
    assert "".join(name for name, _ in calls) == "xyyx" * 3
    assert [batch for name, batch in calls if name == "x"] == [["a", "a"], ["a"], ["b"]] * 2
    assert [own.repeat for own in turns["y"]] == [0, 0, 0, 1, 1, 1]


def by_category(path, limit):
    settings = {"bench.prompts": str(path), "bench.limit": limit, "bench.by_category": True}
    config = load_config([], settings)
    return read_cases(config.bench, config.reading, None, lambda prompt: [])


def test_each_category_gives_evenly_spaced_prompts(tmp_path):
    records = [{"prompt": f"{n}", "category": "few" if n == 9 else "math"} for n in range(10)]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    found = [(x.category, x.prompt.messages[0]["content"]) for x in by_category(path, 3)]
    assert found == [("math", "0"), ("math", "3"), ("math", "6"), ("few", "9")]


@pytest.mark.skipif(not SPEC_BENCH.exists(), reason="Spec-Bench's questions are not here")
def test_spec_bench_has_its_six_categories():
    cases = by_category(SPEC_BENCH, 8)
    assert (len(cases), len({case.category for case in cases})) == (48, 6)
    assert len({case.prompt.category for case in cases if case.category == "mt_bench"}) == 8
