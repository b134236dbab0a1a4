import pytest

from draftloop.engine.replay import Acceptance, acceptance_by_position, tokens_per_step
from draftloop.loop.gate import gate

SLOW, FAST = [Acceptance(6, [0, 1, 2])], [Acceptance(6, [2, 2])]


def test_acceptance_is_counted_per_step():
    assert tokens_per_step(SLOW + FAST) == 12 / 5
    assert acceptance_by_position(SLOW + FAST) == [4 / 5, 3 / 5]


@pytest.mark.parametrize(
    ("candidate", "champion", "passed"),
    [(SLOW, None, True), (FAST, SLOW, True), (SLOW, FAST, False), (FAST, FAST, False)],
)
def test_only_a_first_or_a_better_version_passes(candidate, champion, passed):
    assert gate(candidate, champion).passed == passed
