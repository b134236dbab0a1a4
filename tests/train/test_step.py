"""One training step of every trained kind."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from draftloop.drafters.kinds import KINDS
from draftloop.drafters.parts import batch
from draftloop.drafters.parts.cpu_bfloat16 import GRAIN
from tests.train.gradients import (
    CASES,
    FOCUS,
    fingerprint,
    random_drafter,
    random_samples,
    trained_weights,
)

# Recorded from the plain implementation: autograd through every logit, one sample at a time.
RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "gradients-1.json").read_text())


def test_every_trained_kind_has_a_case():
    """But for mtp, which needs a target of its own, and is in `test_mtp.py`."""
    assert {name for name, kind in KINDS.items() if kind.trainable} - CASES.keys() == {"mtp"}


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("name", RECORDED)
def test_a_packed_batch_has_the_gradients_of_its_samples_taken_one_by_one(
    target, name, rounded, monkeypatch
):
    monkeypatch.setattr(batch, "cpu_bfloat16", lambda device, hidden: rounded)
    drafter = random_drafter(target, name)
    drafter.plain_weight = 0.0  # the recording has one output's loss
    loss, metrics = drafter(drafter.prepare(random_samples(target, drafter.taps)), FOCUS)
    loss.backward()
    found = {name: x.item() for name, x in ({"loss": loss} | metrics).items()}
    assert found == pytest.approx(RECORDED[name]["metrics"], rel=1e-4)
    assert fingerprint(drafter) == pytest.approx(RECORDED[name]["gradient"], rel=1e-3, abs=1e-4)


def test_the_default_drafter_also_gets_the_gradient_of_its_export(target):
    whole = random_drafter(target, "eagle3").with_vocabulary(torch.arange(target.shape.vocab))

    def gradients(weight, **options):
        drafter = type(whole)(target, replace(whole.config, **options))
        drafter.load_tensors({name: whole.tensors()[name] for name in drafter.tensors()})
        drafter.plain_weight *= weight
        drafter(drafter.prepare(random_samples(target, drafter.taps)))[0].backward()
        return {name: x.grad for name, x in trained_weights(drafter)}

    both, copying, plain = gradients(1), gradients(0), gradients(0, copy=False)
    wanted = {name: x + 0.5 * plain.get(name, 0) for name, x in copying.items()}
    torch.testing.assert_close(both, wanted, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["eagle3", "lm", "medusa"])
def test_batches_for_bfloat16_on_a_cpu_have_round_sizes(target, name, monkeypatch):
    monkeypatch.setattr(batch, "cpu_bfloat16", lambda device, hidden: True)
    drafter = random_drafter(target, name)
    samples = random_samples(target, drafter.taps)
    for count in range(1, len(samples) + 1):
        packed = drafter.prepare(samples[:count])
        assert len(packed.tokens) % GRAIN == len(packed.roots) % GRAIN == 0
        assert packed.counted[0].sum() == sum(len(x.hidden) - 1 for x in samples[:count])


@pytest.mark.parametrize("name", [name for name in CASES if ":" not in name])
def test_products_in_bfloat16_hardly_turn_the_gradient(target, name):
    gradients = []
    for mixed in False, True:
        drafter = random_drafter(target, name)
        with torch.autocast("cpu", torch.bfloat16, mixed):
            loss, _ = drafter(drafter.prepare(random_samples(target, drafter.taps)))
        loss.backward()
        gradients.append(torch.cat([x.grad.flatten() for _, x in trained_weights(drafter)]))
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()
