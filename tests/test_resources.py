import pytest

from draftloop.cluster.resources import Need, Resources, shortfall


@pytest.mark.parametrize(
    ("machine", "ways", "each"),
    [((8, 0), 3, (2, 0)), ((2, 0), 3, (0.66, 0)), ((8, 2), 3, (2, 0.5)), ((8, 4), 2, (4, 1))],
)
def test_every_actors_share_can_be_placed(machine, ways, each):
    assert Resources(*machine).divided(ways) == Resources(*each)


@pytest.mark.parametrize(
    ("needs", "short"),
    [
        ([("train", 2, 2, 1), ("taps", 1, 4, 0)], None),
        ([("train", 3, 1, 1)], "stages.train (workers: 3, cpus: 1, gpus: 1)"),
        ([("serve", 6, 0.5, 0.33)], None),
        ([("generate", 1, 5, 0)], "stages.generate (workers: 1, cpus: 5, gpus: 0)"),
        ([("train", 2, 2, 1), ("taps", 1, 1, 0.5)], "stages.taps (workers: 1, cpus: 1, gpus: 0.5)"),
    ],
)
def test_a_stage_that_cannot_be_placed_is_named(needs, short):
    nodes = [{"CPU": 4, "GPU": 2}, {"CPU": 4}]
    assert shortfall([Need(s, n, Resources(*each)) for s, n, *each in needs], nodes) == short
