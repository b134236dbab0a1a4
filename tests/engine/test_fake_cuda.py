"""What `fake_cuda.py` finds, when it launches steps on fake CUDA tensors and commits none."""

import json
import subprocess
import sys

import pytest

from draftloop.drafters.kinds import KINDS
from tests.processes import ROOT

pytestmark = pytest.mark.xdist_group("fake_cuda")


@pytest.fixture(scope="module")
def found():
    pytest.importorskip("triton", reason="Triton is in the `triton` extra, on Linux")
    command = [sys.executable, "-m", "tests.engine.fake_cuda"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def test_every_graphed_kind_launches_with_no_host_read_and_no_shape_from_data(found, target):
    trained = {name: kind for name, kind in KINDS.items() if kind.trainable and name != "mtp"}
    graphed = {name for name, kind in trained.items() if kind(target).on_device}
    launched = found.keys() - {"refused"}
    assert graphed == {name.partition(":")[0] for name in launched}
    assert graphed == {"eagle3", "dflash", "hydra", "medusa", "gumiho"}
    for name in launched:
        drafting, verifying = found[name]["drafting"], found[name]["verifying"]
        assert found[name]["nodes"] == [[0, 0], [7, 7]] * 2
        assert drafting == [drafting[0]] * 2 and verifying == [verifying[0]] * 3
        assert drafting[0] and verifying[0]


def test_the_same_trace_refuses_host_reads_shapes_from_data_and_host_tensors(found):
    assert found["refused"] == [True, True, True, True, False]


def test_an_h100_gets_a_batch_to_match(found):
    assert found["eagle3"]["limits"] == [256, 8192]
