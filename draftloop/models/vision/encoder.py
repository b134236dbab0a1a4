"""The image encoder, which transformers runs: a vision tower and its projection."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModel
from transformers.utils import logging

from draftloop.errors import RequestError, UserError
from draftloop.models.source import Source
from draftloop.models.vision.processor import Processor
from draftloop.models.vision.prompts import PromptImage, images_of
from draftloop.models.vision.spans import ImageSpan
from draftloop.models.vision.towers import TOWERS

_CACHE_BYTES = 128 << 20

Cache = OrderedDict[Hashable, Tensor]  # the longest unused first


class Encoder:
    """Encodes one tile at a time, so that its bits do not depend on what else is encoded.

    A chat sends its images again with every turn, so the latest embeddings are cached. Threads
    can share one.
    """

    def __init__(
        self, source: Source, processor: Processor, device: torch.device, dtype: torch.dtype
    ) -> None:
        processor.check()
        self._processor, self._placeholder = processor, source.image_token
        self._tower, self._device, self._dtype = TOWERS[source.architecture], device, dtype
        try:
            self._model = _without_text(source, self._tower.language_model).to(device, dtype)
        except Exception as error:  # a damaged file surfaces as many types
            raise UserError(
                f"{source.name}: cannot load its image encoder: {error}. To run it on text alone, "
                "set engine.max_images to 0."
            ) from error
        self._cache = Cache()
        self._lock = threading.Lock()

    def forget(self) -> None:
        """Drop every cached image, and any whose `steps` have been asked for."""
        self._cache = Cache()

    def spans(self, prompt: Sequence[int]) -> list[ImageSpan]:
        return [span for step in self.steps(prompt) for span in step]

    def steps(
        self, prompt: Sequence[int], scope: Hashable = None, store: bool = True
    ) -> Iterator[list[ImageSpan]]:
        """The prompt's spans, a few at a time. No step encodes more than one tile.

        A hit tells that somebody has sent that image, so the cache is shared only within a `scope`.
        """
        return self._steps(prompt, self._cache, scope, store)

    def _steps(
        self, prompt: Sequence[int], cache: Cache, scope: Hashable, store: bool
    ) -> Iterator[list[ImageSpan]]:
        images = images_of(prompt)
        places = np.flatnonzero(np.array(prompt) == self._placeholder)
        if len(places) < sum(image.positions for image in images):  # an answer may add more
            raise RequestError("The prompt has fewer placeholders than its images need.", "prompt")
        for image in images:
            key = image.key
            if (embeddings := self._cached(cache, (scope, key))) is None:
                tiles = []
                for tile in self._processor.tiles(image):
                    tiles.append(self._encode(tile))
                    yield []
                embeddings = torch.cat(tiles)
                if store:
                    self._keep(cache, (scope, key), embeddings)
            own, places = places[: image.positions], places[image.positions :]
            yield self._placed(image, embeddings, own)

    def _placed(self, image: PromptImage, embeddings: Tensor, at: np.ndarray) -> list[ImageSpan]:
        """A span for each run of the positions `at`."""
        if len(embeddings) != len(at):
            counts = f"{len(embeddings)} embeddings for {len(at)} placeholders"
            raise UserError(f"The model's encoder and its processor disagree: {counts}.")
        runs = np.split(at, np.flatnonzero(np.diff(at) > 1) + 1)
        parts, key = embeddings.split([len(run) for run in runs]), image.key
        return [
            ImageSpan(int(run[0]), part, key, self._tower.bidirectional)
            for run, part in zip(runs, parts, strict=True)
        ]

    @torch.no_grad()
    def _encode(self, tile: dict[str, Tensor]) -> Tensor:
        inputs = {name: x.to(self._device) for name, x in tile.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
        [embeddings] = self._model.get_image_features(**inputs, return_dict=True).pooler_output
        return embeddings

    def _cached(self, cache: Cache, key: Hashable) -> Tensor | None:
        with self._lock:
            if key in cache:
                cache.move_to_end(key)
            return cache.get(key)

    def _keep(self, cache: Cache, key: Hashable, value: Tensor) -> None:
        with self._lock:
            cache[key] = value
            while sum(x.nbytes for x in cache.values()) > _CACHE_BYTES:
                cache.popitem(last=False)


def _without_text(source: Source, language_model: str) -> Any:
    """The model of transformers. Its language model is given no layers to load, and is dropped."""
    config = copy.deepcopy(source.config)
    config.text_config.num_hidden_layers = 0
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # or it would list the tensors of every layer as unexpected
    logging.disable_progress_bar()
    try:
        loaded: Any = AutoModel.from_pretrained(
            source.folder,
            config=config,
            dtype=source.dtype,
            variant=source.variant,
            trust_remote_code=False,
            output_loading_info=True,
        )
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
    model, report = loaded
    if missing := [key for key in report["missing_keys"] if not key.startswith(language_model)]:
        raise ValueError(f"the weights lack the tensor {min(missing)}")
    setattr(model, language_model, None)
    return model.requires_grad_(False)
