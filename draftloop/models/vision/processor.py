"""The processor of transformers: how an image is cut into tiles, and spelled in a prompt."""

import json
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

from PIL import Image
from torch import Tensor

from draftloop.errors import UserError
from draftloop.models.source import Source
from draftloop.models.vision.pictures import BadImage, decode, file_in
from draftloop.models.vision.prompts import PromptImage
from draftloop.models.vision.towers import TOWERS

_FILES = "preprocessor_config.json", "processor_config.json"


class Processor:
    """Reads a target's images. It needs no weights, and threads can share one."""

    def __init__(self, source: Source, most_images: int, options: Mapping[str, Any]) -> None:
        self.most_images, self._source, self._options = most_images, source, options
        self.refusal = self._refusal()  # why the target takes no images
        self._spell = lru_cache(256)(self._spelling)

    def _refusal(self) -> str | None:
        source = self._source
        if source.image_token is None:
            return "it is a text model"
        if not (source.native and source.architecture in TOWERS) or source.quantization:
            kind = "quantized" if source.quantization else f"'{source.architecture}'"
            return f"our engine runs no image encoder of a {kind} model (try --backend vllm)"
        if not any((source.folder / name).exists() for name in _FILES):
            return f"it has no {_FILES[0]}"
        return None if self.most_images else "engine.max_images is 0"

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoProcessor

        name, folder = self._source.name, self._source.folder
        try:
            processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # a damaged file surfaces as many types
            raise UserError(
                f"{name}: cannot load its image processor: {error}. To run it on text alone, set "
                "engine.max_images to 0."
            ) from error
        known = processor.image_processor.valid_kwargs.__annotations__.keys()
        if unknown := self._options.keys() - known:
            raise UserError(f"engine.mm_processor_kwargs: {name} has no option '{min(unknown)}'.")
        return processor

    @property
    def marker(self) -> str:
        """What the chat template writes for an image."""
        return str(self._processor.image_token)

    def read(self, url: str) -> tuple[PromptImage, str]:
        """An image, and the text that replaces its marker. Raises `BadImage`."""
        file = file_in(url)
        text, positions = self._spell(decode(file).size)
        return PromptImage(file, json.dumps(self._options, sort_keys=True), positions), text

    def check(self) -> None:
        """Refuse options with which no image can be read."""
        try:
            self._spell((640, 480))
        except BadImage as error:
            raise UserError(f"engine.mm_processor_kwargs: no image is taken: {error}.") from error

    def tiles(self, image: PromptImage) -> list[dict[str, Tensor]]:
        """The encoder's arguments for each tile of an image."""
        inputs = self._process(decode(image.file), json.loads(image.options))
        pixels = {name: x for name, x in inputs.items() if name.startswith("pixel_")}
        axis = inputs["pixel_values"].dim() - 4  # before the channels, rows and columns
        count = inputs["pixel_values"].shape[axis]
        return [{name: x.narrow(axis, at, 1) for name, x in pixels.items()} for at in range(count)]

    def _spelling(self, size: tuple[int, int]) -> tuple[str, int]:
        """It depends on the size alone. So a request that waits for the encoder holds no pixels."""
        tokens = self._process(Image.new("RGB", size), self._options)["input_ids"][0].tolist()
        return self._source.decode(tokens, False), tokens.count(self._source.image_token)

    def _process(self, picture: Image.Image, options: Mapping[str, Any]) -> Any:
        processor, asked = self._processor, {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            return processor(text=[self.marker], images=[[picture]], **asked, **options)
        except Exception as error:  # each processor fails in its own way
            size = f"{picture.width} by {picture.height}"
            raise BadImage(f"the model's processor fails on {size} pixels ({error})") from error
