import json
import subprocess
import sys

from tests.check.test_check import ABSENT
from tests.processes import ROOT

BARE = f"""
import json, runpy, sys
sys.modules.update(dict.fromkeys(set({ABSENT.split()}) - {{"pydantic"}}))
print(json.dumps(runpy.run_path("benchmarks/gpu_parts/training.py")["measure"](toy=True)))
"""


def test_the_gpu_benchmarks_training_runs_from_a_bare_checkout_and_learns():
    figures = json.loads(subprocess.check_output([sys.executable, "-c", BARE], cwd=ROOT))
    assert figures["loss after them"] < figures["loss before the timed steps"]
    assert figures["share of the bfloat16 matmul rate"] > 0
    assert any("aten::mm" in line for line in figures["profile"])
