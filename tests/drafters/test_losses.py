import pytest
import torch

from draftloop.drafters.parts.losses import LOSSES, Teacher

TARGET = Teacher.of(torch.tensor([[0.6, 0.3, 0.1]]).log())


@pytest.mark.parametrize(
    ("name", "value"),
    [("ce", 1.6094), ("kl", 0.4982), ("reverse_kl", 0.5850), ("tvd++", 0.4), ("lk", 0.4162)],
)
def test_each_loss_has_its_papers_value(name, value):
    draft = torch.tensor([[0.2, 0.3, 0.5]]).log()
    assert LOSSES[name](draft, TARGET).value.item() == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_descending_a_loss_leads_to_the_target(name):
    logits = torch.zeros(1, 3)
    for step in range(300):
        slope = LOSSES[name](logits.log_softmax(1), TARGET).slope
        logits = logits - slope * (1 - step / 300)
    wanted = torch.tensor([[1.0, 0, 0]]) if name == "ce" else TARGET.chances
    torch.testing.assert_close(logits.softmax(1), wanted, atol=0.01, rtol=0)
