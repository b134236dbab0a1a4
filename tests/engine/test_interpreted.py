"""The step on the CUDA kernels, in Triton's interpreter: they get the rows that a GPU would."""

import pytest

from draftloop.check.drafters import Knowing
from draftloop.engine import graphs
from tests import tiny
from tests.engine.graphed import for_slots, graphed
from tests.engine.test_engine import outcome

pytest.importorskip("triton", reason="Triton is in the `triton` extra, on Linux")
from draftloop.kernels.cuda.interpreter import interpreted_kernels


@pytest.fixture(autouse=True)
def one_bucket(monkeypatch):
    monkeypatch.setattr(graphs, "ROW_COUNTS", (16,))


def test_drafts_and_a_batch_change_no_bit(tmp_path):
    target = tiny.load(tiny.write_target(tmp_path, num_hidden_layers=1, num_key_value_heads=1))
    target.kernels = interpreted_kernels()
    sampling = tiny.greedy(5, temperature=0.8, seed=1, presence_penalty=1, logprobs=2)
    prompts = [[*range(14)], [5, 6, 7]]
    plain = [tiny.run(target, [prompt], sampling)[0] for prompt in prompts]
    engine, drafter = graphed(target, budget=4), Knowing(target, [r.text for r in plain])
    requests = [engine.request(prompt, sampling, drafter) for prompt in prompts]
    list(engine.run(requests))
    assert list(map(outcome, requests)) == list(map(outcome, plain))
    assert [request.accepted[0] for request in requests] == [2, 2]


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_a_drafter_grows_the_trees_that_it_grows_on_the_reference(target, family, samples, name):
    def trees(kernels):
        engine, drafter = graphed(target, budget=3), for_slots(family.load(name), kernels)
        for prompt in (samples[0].text[:20], samples[1].text[:2], samples[2].text[:9]):
            engine.add(engine.request(prompt, tiny.greedy(20), drafter))
        for _ in range(3):
            engine.step()
        assert engine.launcher.on_device.weights.slots[0].graphs
        return [table[:3].tolist() for table in engine.launcher.on_device.trees]

    assert trees(interpreted_kernels()) == trees(None)
