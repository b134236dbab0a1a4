"""Make training samples from the hidden states that the engine computes anyway."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import torch

from draftloop.data.branches import branches_of
from draftloop.drafters.base import Sample
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.request import Request
from draftloop.models.target import Target
from draftloop.models.vision.prompts import check_images, first_tokens
from draftloop.models.vision.spans import text_positions

Text = tuple[list[int], int]  # a prompt and its answer, and the prompt's length


def answer(
    engine: Engine, prompts: Iterable[list[int]], sampling: Sampling, taps: Sequence[int]
) -> Iterator[tuple[int, Sample]]:
    """Have the target answer. Yields each prompt's index and sample, as they finish."""
    indices, record = dict[Request, int](), recorded_boundaries(engine.target, taps)

    def requests() -> Iterator[Request]:
        for index, prompt in enumerate(prompts):
            request = engine.request(prompt, sampling, None, record=record)
            indices[request] = index
            yield request

    for request in engine.run(requests()):
        yield indices.pop(request), sample_of(engine.target, request)


def reread(engine: Engine, texts: Iterable[Text], taps: Sequence[int]) -> Iterator[Sample]:
    """The training sample of each finished text, in order. The texts are prefilled in batches."""
    record, asked = recorded_boundaries(engine.target, taps), deque[tuple[Request, Text]]()

    def requests() -> Iterator[Request]:
        for text in texts:
            check_images(first_tokens(*text), engine.target.source.image_token)
            known = first_tokens(text[0], len(text[0]) - 1)
            request = engine.request(known, Sampling(max_tokens=1), None, record=record)
            asked.append((request, text))
            yield request

    try:
        for _ in engine.run(requests()):
            while asked and asked[0][0].finish_reason:
                request, text = asked.popleft()
                yield _sample(engine.target, request, *text)
    finally:
        for request, _text in asked:
            engine.cancel(request)


def recorded_boundaries(target: Target, taps: Sequence[int]) -> tuple[int, ...]:
    """The layers whose hidden states a request must record, to become a sample."""
    return (*taps, target.shape.layers)


def sample_of(target: Target, request: Request) -> Sample:
    return _sample(target, request, request.text, request.prompt_length)


def _sample(target: Target, request: Request, text: list[int], prompt_length: int) -> Sample:
    states = request.recorded
    assert states is not None
    if request.images:  # a sample is what a drafter sees
        kept = text_positions(request.images, len(text)).tolist()
        prompt_length -= len(text) - len(kept)
        text, states = [text[at] for at in kept], states[kept[:-1]]
    hidden = target.head_input(states[prompt_length - 1 :, -1])
    taps = states[:, :-1].to("cpu", torch.bfloat16).contiguous()
    branches = branches_of(target, text[prompt_length:], request.nodes)
    return Sample(text, prompt_length, taps, hidden.to("cpu", torch.bfloat16), branches)
