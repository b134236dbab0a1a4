"""What one HTTP request may hold and ask for. `Sampling` has the limits on its options."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from draftloop.engine.options import Sampling
from draftloop.errors import RequestError

BODY_BYTES = 4 << 20
IMAGE_BODY_BYTES = 32 << 20  # for a model that takes images
IMAGE_REQUESTS = 64  # whose images are being decoded or encoded, or are waiting for that
PROXIED_BODY_BYTES = 64 << 20  # a server may take images, audio and video
MESSAGES = 10_000
PROMPTS = 256
SEQUENCES = 512  # prompts times n
BIASES = 20_000
TOOLS = 256
TOKENS = 8_000_000  # over all answers, each with its prompt
LOGPROBS = 1_000_000  # with their alternatives, and with those of echoed prompts
ECHOED_CHARACTERS = 32_000_000
ERROR_CHARACTERS = 1000  # of a message, which may quote the request
TOKENIZED = 131_072  # by /tokenize and /detokenize, or the context if that is longer


def queue_is_full(unfinished: Iterable[int], answers: int, capacity: int) -> bool:
    """Whether to refuse a request for `answers` answers, given what others have `unfinished`.

    A larger request counts only as much as the newcomer, so that it cannot shut small ones out.
    """
    return sum(min(count, answers) for count in unfinished) >= capacity


def bounded(
    sampling: Sampling, prompts: Sequence[int], context: int, explicit: bool
) -> list[Sampling]:
    """The options for each of the `prompts`, given by length, so that the reply fits in memory.

    A `max_tokens` that the client gave (`explicit`) and that does not fit is refused. A default one
    is lowered.
    """
    answers, read = len(prompts) * sampling.n, sum(prompts) * sampling.n
    most, field, what = (TOKENS - read) // answers, "n", f"{TOKENS} tokens"
    if sampling.logprobs is not None:
        echoed = 0 if sampling.prompt_logprobs is None else read
        scored = (LOGPROBS // (1 + sampling.logprobs) - echoed) // answers
        if scored < most:
            most, what = scored, f"{LOGPROBS} logprobs, alternatives included"
            field = "echo" if echoed else "logprobs"
    wanted = context if sampling.max_tokens is None else sampling.max_tokens
    if most < (min(wanted, context) if explicit else 1):
        advice = f"Lower n or {field}" if field == "logprobs" else "Lower n"
        advice += f", or max_tokens to {most}." if most > 0 else ", or send less text."
        raise RequestError(f"{field}: one request can have {what}. {advice}", field)
    if explicit:
        return [sampling] * len(prompts)
    return [
        replace(sampling, max_tokens=max(1, min(wanted, most, context - length)))
        for length in prompts
    ]
