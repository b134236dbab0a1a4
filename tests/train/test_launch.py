"""A step on a device that holds no data, where nothing can depend on a tensor's values.

The meta device runs all of it. Fake CUDA tensors add CUDA's own autocast and optimiser paths, but
they need a CUDA build of PyTorch, and their backward pass would need a GPU.
"""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from draftloop.config import TrainingConfig
from draftloop.train.trainer import Trainer
from tests import tiny
from tests.train.gradients import (
    CASES,
    FOCUS,
    SIZES,
    VOCABULARY,
    random_drafter,
    random_samples,
    trained_weights,
)

MORE = "eagle3:deep", "eagle3:lk", "eagle3:rooted", "medusa:tvd++", "dflash:dspark", "lm:parallel"
MORE += ("ppd:prompts",)
MORE += "kangaroo:exits", "medusa:amphista", "hydra:chimera"
MORE += "dflash:path", "dflash:maps", "dflash:refined"
NO_CUDA = pytest.mark.skipif(
    not torch.backends.cuda.is_built(), reason="a CPU build of PyTorch cannot fake CUDA"
)
every_device = pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=NO_CUDA)])


class Waited(AssertionError):
    pass


class Operations(TorchDispatchMode):
    """Lists the device's operations and their results, and refuses any that would make the host
    wait: a read, a copy from the host, a shape that depends on data, or a solver's error check."""

    def __init__(self):
        super().__init__()
        self.names, self.results = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "prim":
            return operation(*args, **kwargs or {})
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        name, device = operation.overloadpacket.__name__, (kwargs or {}).get("device", "cpu")
        if all(x.is_cpu for x in given) and str(device) == "cpu":
            with unset_fake_temporarily():  # the optimisers count their steps on the host
                return operation(*args, **kwargs or {})
        solver = "linalg" in name and "norm" not in name
        if solver or torch.Tag.data_dependent_output in operation.tags:
            raise Waited(name)
        result = operation(*args, **kwargs or {})
        made = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if any(x.is_cpu for x in made) or any(x.is_cpu and x.dim() for x in given):
            raise Waited(name)
        self.names.append(name)
        self.results += [(name, x.shape, x.dtype) for x in made]
        return result


class NoLiterals(TorchFunctionMode):
    """Refuses the copies from the host that the dispatcher does not see: of lists and arrays."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.__name__
        if name in ("tensor", "as_tensor", "new_tensor") and not result.is_cpu:
            raise Waited(name)
        if name in ("__getitem__", "__setitem__") and not args[0].is_cpu:
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            if any(isinstance(index, list | np.ndarray) for index in indices):
                raise Waited(name)
        return result


@pytest.fixture
def launch(target_folder, monkeypatch):
    """Launches a step for each batch of those sizes, and gives the operations of each."""

    def launch(name, device, *batches):
        target = tiny.load(target_folder, tuned=False)
        drafter = random_drafter(target, name)
        samples = [random_samples(target, drafter.taps, sizes) for sizes in batches]
        trainer = Trainer(target, samples[0], TrainingConfig(steps=9), drafter, FOCUS)
        tables = target.embedding, target.head_weight, target.final_gain
        trainer.drafter, target.device = drafter, torch.device(device)
        prepared = [drafter.prepare(batch) for batch in samples]

        def give_gradients(loss):
            for _, weight in trained_weights(drafter):
                weight.grad = torch.ones_like(weight)

        if device == "cuda":
            monkeypatch.setattr(
                torch.cuda.amp.common, "amp_definitely_not_available", lambda: False
            )
            monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
            monkeypatch.setattr(torch.Tensor, "backward", give_gradients)
        with FakeTensorMode(allow_non_fake_inputs=True) if device == "cuda" else nullcontext():
            target.embedding, target.head_weight, target.final_gain = (x.to(device) for x in tables)
            drafter.to(device)
            getattr(drafter, "frozen", None)  # the target's layers, which are uploaded only once
            steps = []
            for batch in tree_map_only(torch.Tensor, lambda x: x.to(device), prepared):
                with NoLiterals(), Operations() as operations:
                    trainer.train_on(batch)
                steps.append(operations)
        return steps

    return launch


@every_device
@pytest.mark.parametrize("name", [name for name in CASES if ":" not in name or name in MORE])
def test_a_step_never_waits_and_its_operations_do_not_grow_with_the_batch(launch, name, device):
    _, small, large = launch(name, device, SIZES, SIZES[-2:], SIZES * 6)  # the first makes state
    assert len(large.names) == len(small.names) > 100


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x[[0, 1]],
        lambda x: x.new_tensor(1.0),
        lambda x: torch.ones(2).to(x.device),
        lambda x: torch.linalg.eigh(x),
    ],
)
def test_a_wait_would_be_found(wait):
    x = torch.ones(2, 2, device="meta")
    with pytest.raises(Waited), NoLiterals(), Operations():
        wait(x)


def test_each_depth_attends_once_and_no_tensor_holds_a_whole_depths_logits(launch, monkeypatch):
    calls, attend = [], F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *x: calls.append(x) or attend(*x))
    [step] = launch("eagle3:deep", "meta", SIZES * 4)
    assert len(calls) == 2 * 3  # layers times depths
    rows = 4 * sum(answer - 1 for _, answer in SIZES)
    assert max(shape[0] for _, shape, _ in step.results if shape[1:] == (VOCABULARY,)) == rows / 4


@NO_CUDA
def test_cuda_multiplies_in_bfloat16_and_takes_the_softmax_in_float32(launch):
    [step] = launch("eagle3", "cuda", SIZES)
    assert {dtype for name, _, dtype in step.results if name == "mm"} == {torch.bfloat16}
    assert {dtype for name, _, dtype in step.results if name == "_log_softmax"} == {torch.float32}
