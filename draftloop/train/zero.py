"""DeepSpeed's ZeRO: workers divide the optimiser's state, then the gradients, then the weights.

It flattens the weights, which leaves Shampoo no matrices, so it trains with AdamW.
"""

import json
import os
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from draftloop.config import TrainingConfig, own_or_shipped
from draftloop.drafters.base import Drafter
from draftloop.drafters.parts.heads import OutputHead
from draftloop.errors import UserError, check_installed, import_extra
from draftloop.train.stepping import CLIP, MixedPrecision, Stepper, adamw, rank_and_size, under

_SETTING = "training.deepspeed"
_OURS = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": CLIP}
_RESERVED = {*_OURS, "train_batch_size", "gradient_accumulation_steps", "optimizer", "scheduler"}
_HALVES = {"fp16", "bf16", "bfloat16"}


def read_deepspeed_config(config: TrainingConfig) -> dict[str, Any] | None:
    """DeepSpeed's own config. Only the process that starts the run need see the file."""
    if config.deepspeed is None:
        return None
    where = f"{_SETTING}: {config.deepspeed}"
    if config.optimizer == "shampoo":
        raise UserError(f"training.optimizer: with {_SETTING}, it can only be adamw.")
    for name in "average", "validation":
        if getattr(config, name):
            raise UserError(f"training.{name}: it needs whole weights, which {_SETTING} divides.")
    try:
        deepspeed_config = json.loads(own_or_shipped(config.deepspeed).read_bytes())
        stage = deepspeed_config["zero_optimization"]["stage"]
    except OSError as error:
        raise UserError(f"{where}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError):
        stage = None
    if stage not in (1, 2, 3):
        raise UserError(f"{where}: give JSON with a zero_optimization.stage of 1, 2 or 3.")
    if taken := sorted(deepspeed_config.keys() & (_RESERVED | _HALVES)):
        raise UserError(f"{where}: leave out {', '.join(taken)}, which draftloop decides.")
    check_installed("deepspeed", "deepspeed", _SETTING)
    return dict(deepspeed_config)


def _gather_by_layer(drafter: Drafter, deepspeed: Any) -> None:
    """Stage 3 gathers a module's weights while that module runs. Two cases need help."""
    for module in drafter.modules():
        if isinstance(module, OutputHead):  # its loss reads the LM heads without calling them
            for lm_head in module.lm_heads():
                deepspeed.zero.register_external_parameter(module, lm_head.weight)
        elif isinstance(module, nn.Linear):
            module.register_forward_hook(_release_after_backward)


def _release_after_backward(linear: nn.Module, _: Any, output: Tensor) -> None:
    """A layer runs once per depth, and DeepSpeed would release it after only one of those."""
    if output.requires_grad:
        output.register_hook(lambda _: setattr(linear, "ds_grads_remaining", 1))


class Zero(Stepper):
    sharded = True

    def __init__(
        self, deepspeed_config: dict[str, Any], drafter: Drafter, config: TrainingConfig
    ) -> None:
        rank, workers = rank_and_size()
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(workers), LOCAL_RANK="0")  # its one GPU
        os.environ["DS_ACCELERATOR"] = drafter.target.device.type
        deepspeed = import_extra("deepspeed", "deepspeed", _SETTING)
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile C++
        self._adamw = adamw([x for x in drafter.parameters() if x.requires_grad])
        self._engine, self._zero, *_ = deepspeed.initialize(
            model=MixedPrecision(drafter), optimizer=self._adamw, config=deepspeed_config | _OURS
        )
        self._gathered = deepspeed.zero.GatheredParameters
        if self._engine.zero_optimization_stage() == 3:
            _gather_by_layer(drafter, deepspeed)
        self.model = self._engine

    def update(self, loss: Tensor, rate: float) -> None:
        self._engine.backward(loss)
        self._adamw.param_groups[0]["lr"] = rate
        self._engine.step()

    def whole(self) -> AbstractContextManager[object]:
        return self._gathered(list(self._engine.parameters()))

    # DeepSpeed's own checkpoints are pickles, so each worker keeps its part of AdamW's state.

    def state(self) -> dict[str, Tensor]:
        return {
            f"{index}/{name}": value
            for index, part in enumerate(self._parts())
            for name, value in self._adamw.state[part].items()
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for index, part in enumerate(self._parts()):
            own = under(f"{index}/", tensors).items()
            self._adamw.state[part] = {k: x if k == "step" else x.to(part.device) for k, x in own}

    def _parts(self) -> list[Tensor]:
        if self._engine.zero_optimization_stage() == 3:
            return list(self._zero.fp32_partitioned_groups_flat)
        return list(self._zero.single_partition_of_fp32_groups)
