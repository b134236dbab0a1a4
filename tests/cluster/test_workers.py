"""Two workers, under DDP and each stage of ZeRO, beside one worker on the same batches."""

import sys

import pytest
import torch
from safetensors.torch import load_file

from draftloop.data.recorder import answer
from draftloop.data.samples import write_samples
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.train.stepping import Stepper
from tests import tiny
from tests.cluster import pair
from tests.processes import started

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def trained(target, target_folder, tmp_path_factory):
    folder, engine = tmp_path_factory.mktemp("pair"), Engine(target, EngineConfig())
    taps, samples = range(target.shape.layers + 1), []
    for at, text in enumerate(tiny.sentences(pair.SAMPLES)):  # each worker's rows differ in number
        [(_, sample)] = answer(engine, [tiny.encode(target, text)], tiny.greedy(2 + 4 * at), taps)
        samples.append(sample)
    write_samples(folder / "lessons", samples)
    command = sys.executable, "-m", "tests.cluster.pair", target_folder, folder
    with started(*command, 0, quiet=True) as first, started(*command, 1, quiet=True) as second:
        first.finish()
        second.finish()
    return folder


@pytest.mark.parametrize("way", pair.WAYS, ids=str)
def test_two_workers_that_were_stopped_and_resumed_give_the_weights_of_one(target, trained, way):
    alone = pair.trainer(target, trained, way, Stepper)
    weights = alone.drafter.state_dict(keep_vars=True)
    first = {name: x.clone() for name, x in weights.items() if x.requires_grad}
    list(alone.run())
    theirs, ours = load_file(trained / f"way{pair.WAYS.index(way)}"), alone.drafter.state_dict()
    moved = torch.cat([(ours[name] - x).flatten() for name, x in first.items()]).norm()
    apart = torch.cat([(ours[name] - theirs[f"drafter/{name}"]).flatten() for name in first]).norm()
    print(f"apart by {apart / moved:.1e} of the distance moved")
    assert apart < 1e-3 * moved


def test_zero_3_never_holds_most_of_the_drafter_whole(trained):
    share = float((trained / "gathered0").read_text())
    print(f"at most {share:.0%} was gathered")
    assert 0 < share < 0.5
