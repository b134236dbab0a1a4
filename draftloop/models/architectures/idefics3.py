"""The language model of SmolVLM, whose type is Idefics 3: a Llama behind a vision tower."""

from typing import Any

from draftloop.models.architectures.llama import Llama


class Idefics3(Llama):
    standard = False

    def __init__(self, config: Any) -> None:
        super().__init__(config.get_text_config())

    def is_native(self) -> bool:
        return self.config.model_type == "llama" and super().is_native()
