"""`benchmarks/gpu.py`, which has to work the first time that somebody has a GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.check.test_check import ABSENT
from tests.processes import ROOT

# Every process that it starts reads this first.
BARE = """
import socket, sys
sys.modules.update(dict.fromkeys({absent}))
socket.socket.connect = socket.getaddrinfo = lambda *_: sys.exit("it tried the network")
"""


def run(folder, *arguments, prelude=""):
    absent = sorted(set(ABSENT.split()) - {"pydantic", "triton"})
    (folder / "sitecustomize.py").write_text(BARE.format(absent=absent) + prelude)
    command = [sys.executable, str(ROOT / "benchmarks/gpu.py"), "--json", *arguments]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, json.loads(done.stdout), done.stderr


def test_every_part_runs_at_toy_sizes_from_a_bare_checkout(tmp_path):
    pytest.importorskip("triton", reason="Triton is in the `triton` extra, on Linux")
    status, report, printed = run(tmp_path, "--toy")
    assert status == 0, printed
    assert list(report) == ["kernels", "bits", "decoding", "training", "host"]
    kernels, training = report["kernels"], report["training"]
    assert kernels["bits proved"] is True
    assert all(kernels[f"speed against cuBLAS in {x}"] > 0 for x in ("decoding", "prefill"))
    assert training["loss after them"] < training["loss before the timed steps"]
    assert training["share of the bfloat16 matmul rate"] > 0
    assert any("aten::mm" in line for line in training["profile"])
    assert report["bits"]["graphs switched off"] == "none"
    decoding = report["decoding"]
    assert "scripted" in decoding["acceptance"] and decoding["graphs switched off"] == "none"
    assert " calls " in decoding["profile of a speculative step"][0]
    assert decoding["tokens per step, one stream"] == decoding["tokens per step, 4 streams"] == 5
    assert report["host"]["128 streams, rows per step"] >= 5 * 128


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_crash_hides_no_other_part(tmp_path):
    crash = "if '--into' in sys.orig_argv and 'kernels' in sys.orig_argv: __import__('os').abort()"
    status, report, printed = run(tmp_path, "kernels", "bits", prelude=crash)
    assert (status, report["kernels"]) == (1, {"error": "its process ended with status -6"})
    assert "error" in report["bits"] and "no CUDA device. --toy" in printed
