"""The `engine` group of settings. Importing this is cheap."""

from dataclasses import field
from typing import Any, Literal

from draftloop.drafters.settings import Settings, limited
from draftloop.errors import UserError


class EngineConfig(Settings):
    device: str = "auto"
    tuned: bool = True
    exact: bool = True
    threads: int | None = limited(default=None, gt=0)
    budget: int | None = limited(default=None, ge=0, le=256)
    branches: int | None = limited(default=None, gt=0)
    rule: Literal["match", "rejection"] = "match"
    draft_ahead: bool = False
    acceptance: str | dict[str, str] = "exact"  # `Engine` is given a rule with each request
    max_requests: int | None = limited(default=None, gt=0)  # None: from the device
    prefill_rows: int | None = limited(default=None, gt=0)
    kv_gib: float | None = limited(default=None, gt=0)
    memory_share: float | None = limited(default=None, gt=0, le=1)
    prefix_gib: float | None = limited(default=None, ge=0)
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = "auto"
    max_model_len: int | None = limited(default=None, gt=1)
    quantization: str | None = None
    max_images: int = limited(default=16, ge=0)  # in one prompt
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.quantization not in (None, "int8"):
            raise UserError(
                f"--quantization takes only int8, not '{self.quantization}'. A quantized checkpoint"
                " needs no flag. For vLLM's methods, use --backend vllm with backend.args"
            )
