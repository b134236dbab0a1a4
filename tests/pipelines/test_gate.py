import pytest

from draftloop.engine.replay import Acceptance, acceptance_by_position, tokens_per_step
from draftloop.pipelines.distill import _register
from draftloop.pipelines.evaluation import Scores
from draftloop.pipelines.gate import ANY_GAIN, gate
from draftloop.pipelines.verdict import Verdict
from draftloop.registry.runs import open_run
from tests.stores import register

SLOW, FAST = [Acceptance(6, [0, 1, 2])], [Acceptance(6, [2, 2])]


def test_acceptance_is_counted_per_step():
    assert tokens_per_step(SLOW + FAST) == 12 / 5
    assert acceptance_by_position(SLOW + FAST) == [4 / 5, 3 / 5]


@pytest.mark.parametrize(
    ("candidate", "champion", "passed"),
    [(SLOW, None, True), (FAST, SLOW, True), (SLOW, FAST, False), (FAST, FAST, False)],
)
def test_only_a_first_or_a_better_version_passes(candidate, champion, passed):
    assert gate(Scores(candidate), champion and Scores(champion), ANY_GAIN).passed == passed


def test_a_champion_promoted_during_scoring_is_not_displaced(route, checkpoint, tmp_path):
    verdict = Verdict(FAST, 5, None, gate(Scores(FAST), None, ANY_GAIN))
    route.promote(register(route, checkpoint))
    with open_run(route, "test", {}, tmp_path / "marker") as run:
        result = _register(checkpoint, verdict, route, run.id, {"kind": "eagle3"}, True)
    assert (result.version, result.champion, route.champion()) == (2, False, 1)


def test_more_accepted_drafts_do_not_make_up_for_a_much_dearer_drafter():
    better, worse = [Acceptance(30, [2] * 10)], [Acceptance(30, [1] * 15)]
    assert gate(Scores(better, (), 0.2), Scores(worse, (), 0.1), ANY_GAIN).passed
    assert not gate(Scores(better, (), 0.9), Scores(worse, (), 0.1), ANY_GAIN).passed
