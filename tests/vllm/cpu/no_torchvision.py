"""vLLM's Qwen3.5 imports torchvision, which text never uses, and which needs CUDA's torch."""

import sys
from unittest.mock import MagicMock

from transformers.utils import is_torchvision_available

if not is_torchvision_available():  # transformers remembers that answer
    for name in "", ".transforms", ".transforms.v2", ".transforms.v2.functional":
        sys.modules[f"torchvision{name}"] = MagicMock()
