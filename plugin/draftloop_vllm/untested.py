"""Stands for the method `draftloop` on a release of vLLM that it has not been tested on."""

from typing import Any

import vllm
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from draftloop_vllm.refusals import version_refusal


class RefusingConfig(SpeculatorConfig):
    speculator_class = "draftloop_vllm.speculator.CopyingSpeculator"

    @classmethod
    def configure(cls, spec: Any) -> None:
        if refusal := version_refusal(vllm.__version__):
            raise refusal
