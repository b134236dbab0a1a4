import threading
from types import SimpleNamespace

import pytest
import torch

from draftloop.drafters.base import Narrowed
from draftloop.train.prefetch import AHEAD, prefetched


class Source:
    """Samples that are made when they are asked for, as by hidden-state workers."""

    def __init__(self, samples):
        self.samples, self.asked = samples, []

    def ask_for(self, indices):
        self.asked.append(indices)
        return lambda: [self.samples[index] for index in indices]


def drafter_on(device):
    def prepare(samples):
        return threading.current_thread(), [x.taps for x in samples]

    return SimpleNamespace(target=SimpleNamespace(device=torch.device(device)), prepare=prepare)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_batches_are_asked_for_ahead_and_arrive_in_order_on_the_device(samples, device):
    source, order = Source(samples), [[at, at + 1] for at in range(0, 20, 2)]
    batches = prefetched(drafter_on(device), Narrowed(source, (3,), (2, 3, 4)), order)
    found = [next(batches)]
    assert source.asked == order[: 1 + AHEAD]
    for indices, (thread, taps) in zip(order, [*found, *batches], strict=True):
        assert [x.shape for x in taps] == [samples[at].taps[:, :1].shape for at in indices]
        assert {x.device.type for x in taps} == {device}
        assert (thread is threading.current_thread()) == (device == "cpu")


def test_a_data_workers_error_reaches_the_trainer(samples):
    with pytest.raises(IndexError):
        list(prefetched(drafter_on("meta"), samples, [[0], [len(samples)]]))
