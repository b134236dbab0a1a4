import json
import subprocess
import sys

import pytest
import torch

from draftloop.check.proofs import Failed, Proofs
from draftloop.check.report import check_and_print
from draftloop.engine import rejection, walk
from draftloop.engine.config import EngineConfig
from draftloop.kernels import sampling
from draftloop.kernels.reference import Kernels
from tests import tiny
from tests.processes import ROOT

# What draftloop installs beyond torch, numpy, safetensors and transformers.
ABSENT = "datasets fastapi llvmlite mlflow numba psutil pyarrow pydantic ray scipy triton"
BARE = f"""
import runpy, socket, sys
sys.modules.update(dict.fromkeys({ABSENT.split()}))
socket.socket.connect = socket.getaddrinfo = lambda *_: sys.exit("it tried the network")
runpy.run_module("draftloop.check", run_name="__main__")
"""


def outcomes(report):
    return [check["outcome"] for check in report["checks"]]


def test_it_runs_from_a_bare_checkout_with_no_network():
    command = [sys.executable, "-c", BARE, "--json", "--device", "cpu"]
    report = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert outcomes(report) == ["skipped"] * 2 + ["passed"] * 5
    assert "Numba" in report["checks"][0]["detail"]
    assert list(report["timings"]["pass_ms"]) == [str(2**power) for power in range(9)]


def test_it_fails_where_accepted_kv_is_left_behind(target, eagle3, monkeypatch, capsys):
    monkeypatch.setattr(type(target.kernels), "move", lambda *_: None)
    assert check_and_print(EngineConfig(), target, eagle3, as_json=True) == 1
    report = json.loads(capsys.readouterr().out)
    assert outcomes(report)[:5] == ["passed", "skipped", "passed", "failed", "failed"]


def test_in_bfloat16_it_allows_rounding_and_nothing_more(target_folder, monkeypatch):
    target = tiny.load(target_folder)
    target.kernels = Kernels(target.device, torch.bfloat16)
    proofs = Proofs(target, EngineConfig(), None)
    for proof in (proofs.transformers, proofs.drafts, proofs.scheduling):
        proof()
    monkeypatch.setattr(type(target.kernels), "move", lambda *_: None)
    with pytest.raises(Failed):
        proofs.drafts()


@pytest.mark.parametrize("fault", ["penalties", "seeds"])
def test_an_option_that_drafting_disturbs_is_no_rounding_tie(target_folder, monkeypatch, fault):
    sample = sampling.sample

    def disturbed(logits, samplers, rows):
        """A node is drawn with the noise of its root, or as if the text were empty."""
        depths = (rows.drafts >= 0).sum(1)
        if fault == "seeds":
            return sample(logits, samplers, rows._replace(positions=rows.positions - depths))
        unseen = samplers._replace(counts=0 * samplers.counts, marks=0 * samplers.marks)
        return sample(logits, unseen if depths.any() else samplers, rows)

    monkeypatch.setattr(sampling, "sample", disturbed)
    with pytest.raises(Failed, match="an answer differs"):
        Proofs(tiny.load(target_folder, tuned=False), EngineConfig(), None).drafts()


def test_its_distribution_check_judges_drawn_drafts(target, monkeypatch):
    judged = []
    monkeypatch.setattr(walk, "judge", lambda *a: judged.append(1) or rejection.judge(*a))
    Proofs(target, EngineConfig(), None).distribution("rejection")
    assert len(judged) >= 300
