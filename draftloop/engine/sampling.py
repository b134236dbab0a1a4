"""From the target's logits to its next token. Each row's result is as if it were alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from draftloop.engine.options import MOST_LOGPROBS, Sampling
from draftloop.engine.request import Logprob, Request

_USUAL_NUCLEUS = 256  # ranking the whole vocabulary costs milliseconds, and is seldom needed


def adjust(logits: Tensor, request: Request) -> None:
    """Apply the bias, the penalties, `min_tokens` and the grammar to one row, in place."""
    sampling, device = request.sampling, logits.device

    def on_device(values: object, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=device)

    if sampling.logit_bias:
        biased, biases = sampling.bias_arrays
        logits[on_device(biased)] += on_device(biases, logits.dtype)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = on_device(np.unique(request.text))
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    if (sampling.frequency_penalty or sampling.presence_penalty) and request.answer:
        tokens, counts = np.unique(request.answer, return_counts=True)
        penalties = counts * sampling.frequency_penalty + sampling.presence_penalty
        logits[on_device(tokens)] -= on_device(penalties, logits.dtype)
    if len(request.text) - request.prompt_length < sampling.min_tokens:
        logits[on_device([t for t in request.end_tokens if t < len(logits)])] = -torch.inf
    if request.grammar:
        request.grammar.mask(logits)


def likeliest(logits: Tensor) -> list[int]:
    """Each row's argmax. On a CPU, NumPy's is vectorised and PyTorch's is not."""
    return (logits.numpy().argmax(1) if logits.is_cpu else logits.argmax(1)).tolist()


def weights(logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Unnormalised probabilities after temperature, top-k, top-p and min-p. Ties stay together."""
    vocab = logits.shape[1]
    options = [(s.temperature, min(s.top_k or vocab, vocab), s.top_p, s.min_p) for s in samplings]
    columns = torch.tensor(options, dtype=torch.float64, device=logits.device).T[:, :, None]
    temperature, top_k, top_p, min_p = columns
    chances = (logits.double() / temperature).softmax(1)
    if limits := [k for _, k, _, _ in options if k < vocab]:
        last = chances.topk(max(limits)).values.gather(1, top_k.long().clamp(max=max(limits)) - 1)
        chances *= (chances >= last) | (top_k == vocab)
    if any(sampling.top_p < 1 for sampling in samplings):
        chances *= chances >= _nucleus_edge(chances, top_p)
    if any(sampling.min_p for sampling in samplings):
        chances *= chances >= min_p * chances.amax(1, keepdim=True)
    return chances


def _nucleus_edge(chances: Tensor, top_p: Tensor) -> Tensor:
    """[rows, 1]: the chance of the last token that it takes to make up `top_p`."""
    wanted = (top_p * chances.cumsum(1)[:, -1:]).where(top_p < 1, 0)
    for count in (min(_USUAL_NUCLEUS, chances.shape[1]), chances.shape[1]):
        ranked = chances.topk(count).values
        last = torch.searchsorted(ranked.cumsum(1), wanted)
        if (last < count).all():
            break
    return ranked.gather(1, last.clamp(max=count - 1)).where(top_p < 1, 0)


def draw(weights: Tensor, noise: Sequence[float]) -> list[int]:
    """One token per row, by inverting its cumulative distribution at `noise`, in [0, 1)."""
    cumulative = weights.cumsum(1)
    levels = 1 - torch.tensor(noise, dtype=torch.float64, device=weights.device)[:, None]
    tokens = torch.searchsorted(cumulative, levels * cumulative[:, -1:])
    return tokens[:, 0].clamp(max=weights.shape[1] - 1).tolist()


def score(logits: Tensor, tokens: Sequence[int], alternatives: Sequence[int]) -> list[Logprob]:
    """The logprob of each row's token, with that many of the row's likeliest alternatives."""
    logprobs = logits.float().log_softmax(1)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    values, best = (x.tolist() for x in logprobs.topk(min(MOST_LOGPROBS, logits.shape[1])))
    return [
        Logprob(token, own[row], dict(zip(best[row][:count], values[row], strict=False)))
        for row, (token, count) in enumerate(zip(tokens, alternatives, strict=True))
    ]
