"""From token ids to a training sample, by our engine or by an extracting vLLM."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from draftloop.backends.extractor import Extractor, start_command
from draftloop.data.recorder import Text, reread
from draftloop.data.traces import Trace
from draftloop.drafters.base import Sample
from draftloop.engine.capacity import page_bytes
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.errors import UserError
from draftloop.models.cache.pages import pages_for
from draftloop.models.memory import free_bytes
from draftloop.models.target import Target
from draftloop.models.vision.prompts import images_of, with_images

_AT_ONCE = 32  # texts
_LEAST_POOL = 16384  # tokens of KV


class HiddenStates(Protocol):
    """A source of the target's hidden states at certain taps."""

    context: int  # the longest text that it takes

    def samples(self, texts: Iterable[Text]) -> Iterator[Sample]:
        """The sample of each text, in order. It may work on several at once."""

    def close(self) -> None: ...


class Prefill:
    """Hidden states from our own engine."""

    def __init__(self, target: Target, config: EngineConfig, taps: Sequence[int]) -> None:
        kv_gib = config.kv_gib or _pool_gib(target)
        config = replace(config, max_requests=_AT_ONCE, kv_gib=kv_gib, prefix_gib=0)
        self._engine = Engine(target, config)
        self._taps, self.context = taps, self._engine.context
        target.check_logits()

    def samples(self, texts: Iterable[Text]) -> Iterator[Sample]:
        return reread(self._engine, texts, self._taps)

    def close(self) -> None:
        del self._engine  # and its KV cache


def _pool_gib(target: Target) -> float | None:
    """KV for the longest text, or a batch of short ones, since a replica may share the device.

    Where memory is short it is None, and the engine takes what it can.
    """
    target.load()
    pages = pages_for(max(target.shape.context, _LEAST_POOL)) + 1
    size = pages * page_bytes(target)
    return size / 2**30 if 3 * size < free_bytes(target.device) else None


def hidden_states(
    target: Target, engine: EngineConfig, extractor: str | None, taps: Sequence[int]
) -> HiddenStates:
    """The `extractor` at that URL, or our engine if there is none."""
    if extractor:
        return Extractor(extractor, target, taps)
    check_prefill(target, taps)
    return Prefill(target, engine, taps)


def check_prefill(target: Target, taps: Sequence[int], here: bool = True) -> None:
    """Unless our engine can give the hidden states, say how to start an extractor that does."""
    if obstacle := target.obstacle(here):
        raise UserError(
            f"{target.source.name}: training needs its hidden states, and our engine cannot run "
            f"it: {obstacle}. Start a vLLM that extracts them, with any flags that the model "
            "needs, and pass --extractor http://127.0.0.1:8100:\n"
            f"  {start_command(target.source, taps)}"
        )


def within(trace: Trace, context: int, placeholder: int | None = None) -> Text:
    """The trace's text, cut to `context`: at the answer's end, and then at the prompt's start.

    An image that the cut reaches is dropped whole.
    """
    end = min(len(trace.text), max(context, trace.prompt_length + context // 2))
    start = max(0, end - context)
    places = [at for at, token in enumerate(trace.text) if token == placeholder]
    images = list(images_of(trace.text))
    while images and places[0] < start:
        count = images.pop(0).positions
        start, places = max(start, places[count - 1] + 1), places[count:]
    return with_images(trace.text[start:end], images), trace.prompt_length - start
