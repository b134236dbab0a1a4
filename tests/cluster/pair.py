"""One of two workers. Each way of training stops part-way, and goes on from its checkpoint."""

import os
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from draftloop.config import TrainingConfig
from draftloop.data.samples import Samples
from draftloop.drafters.base import Narrowed
from draftloop.train.stepping import Stepper
from draftloop.train.trainer import Trainer, first_taps
from draftloop.train.zero import Zero, read_deepspeed_config
from tests import tiny

SAMPLES = 9  # so that an epoch's last batch has one, too few to divide
ZERO = "training/zero1.json", "training/zero2.json", "training/zero3.json"
KINDS = "eagle3", "hydra", "medusa", "dflash", "kangaroo", "lm", "medusa+suffix"
WAYS = [("eagle3", "shampoo", None), *(("eagle3", "adamw", plan) for plan in ZERO[:2])]
WAYS += [(kind, "adamw", plan) for kind in KINDS for plan in (None, ZERO[2])]


def trainer(target, folder, way, stepper=None):
    kind, optimizer, plan = way
    config = TrainingConfig(kind=kind, optimizer=optimizer, deepspeed=plan, steps=6)
    samples = Samples([(folder / "lessons", row) for row in range(SAMPLES)])
    own = Narrowed(samples, first_taps(config, target), tuple(range(target.shape.layers + 1)))
    stepper = stepper or (partial(Zero, read_deepspeed_config(config)) if plan else Stepper)
    return Trainer(target, own, config, stepper=stepper)


class Gathered(TorchDispatchMode):
    """Notes the largest share of the weights that ZeRO-3 holds whole at any matrix product."""

    def __init__(self, drafter):
        super().__init__()
        self.weights, self.most = list(drafter.parameters()), 0.0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.mm.default:
            held = sum(x.ds_numel for x in self.weights if x.ds_status.name != "NOT_AVAILABLE")
            self.most = max(self.most, held / sum(x.ds_numel for x in self.weights))
        return operation(*args, **kwargs or {})


def most_gathered(target, folder):
    def stepper(drafter, config):  # the tiny drafter would fit in the bucket that is fetched ahead
        plan = read_deepspeed_config(config)
        plan["zero_optimization"]["stage3_prefetch_bucket_size"] = 0
        return Zero(plan, drafter, config)

    run = trainer(target, folder, ("eagle3", "adamw", ZERO[2]), stepper=stepper)
    next(steps := run.run())
    with Gathered(run.drafter) as gathered:
        list(steps)
    return gathered.most


if __name__ == "__main__":
    target, folder, rank = tiny.load(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/group", world_size=2, rank=rank)
    for number, way in enumerate(WAYS):
        print(way, file=sys.stderr)
        stopped, resumed = (trainer(target, folder, way) for _ in range(2))
        list(islice(stopped.run(), 2))
        stopped.save(folder / "stopped")
        dist.barrier()
        resumed.restore(folder / "stopped")
        list(resumed.run())
        resumed.save(folder / f"way{number}")
    (folder / f"gathered{rank}").write_text(str(most_gathered(target, folder)))
    dist.destroy_process_group()
