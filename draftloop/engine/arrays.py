"""The step's integer arithmetic is written once, for PyTorch and NumPy alike.

A GPU runs it on tensors. A CPU runs it on NumPy views of the same memory, where an operation on a
few integers costs a fraction of PyTorch's: on a small model that is 5% of a step.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any  # a `Tensor` or an `ndarray`


def library(x: Array) -> Any:
    return np if isinstance(x, np.ndarray) else torch


def view_like(x: Array, tensor: Tensor) -> Array:
    return tensor.numpy() if isinstance(x, np.ndarray) else tensor


def tensor_of(x: Array) -> Tensor:
    return torch.from_numpy(x) if isinstance(x, np.ndarray) else x
