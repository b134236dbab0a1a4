import pytest

from draftloop.errors import UserError
from draftloop.resources import Resources, within


@pytest.mark.parametrize(
    ("machine", "ways", "each"),
    [((8, 0), 3, (2, 0)), ((2, 0), 3, (0.66, 0)), ((8, 2), 3, (2, 0.5)), ((8, 4), 2, (4, 1))],
)
def test_every_actors_share_can_be_placed(machine, ways, each):
    assert Resources(*machine).divided(ways) == Resources(*each)


def test_work_settles_for_the_free_cpus_or_says_that_there_are_none():
    assert within(Resources(4, 0), {"CPU": 1.5}) == Resources(1, 0)
    with pytest.raises(UserError, match="no free CPU"):
        within(Resources(4, 0), {})
    with pytest.raises(UserError, match="no free GPU"):
        within(Resources(4, 1), {"CPU": 4, "GPU": 0.5})
