"""Logprobs in OpenAI's two shapes."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

from draftloop.engine.request import Logprob
from draftloop.models.source import Source
from draftloop.models.text import TextStream

_LOWEST = -9999.0  # JSON has no infinity


def for_chat(entries: Sequence[Logprob], source: Source) -> dict[str, Any]:
    @cache  # a long reply names the same tokens again and again
    def spelled(token: int) -> tuple[str, list[int]]:
        return _name(source, token), list(source.token_bytes(token))

    def described(token: int, logprob: float) -> dict[str, Any]:
        name, raw = spelled(token)
        return {"token": name, "logprob": max(_LOWEST, logprob), "bytes": raw}

    content = [
        described(token, logprob) | {"top_logprobs": [described(*pair) for pair in top.items()]}
        for token, logprob, top in entries
    ]
    return {"content": content, "refusal": None}


def for_text(
    entries: Sequence[Logprob], source: Source, offsets: list[int], opening: int | None = None
) -> dict[str, Any]:
    """A text completion's logprobs. `opening` is an echoed prompt's first token, which has none."""
    unscored = [] if opening is None else [None]
    tokens = ([] if opening is None else [opening]) + [entry.token for entry in entries]
    tops = []
    for entry in entries:
        top: dict[str, float] = {}
        for token, logprob in (entry.top | {entry.token: entry.logprob}).items():
            top.setdefault(_name(source, token), max(_LOWEST, logprob))
        tops.append(top)
    return {
        "tokens": [_name(source, token) for token in tokens],
        "token_logprobs": [*unscored, *(max(_LOWEST, entry.logprob) for entry in entries)],
        "top_logprobs": [*unscored, *tops],
        "text_offset": offsets,
    }


def text_offsets(prompt: str, source: Source, add_special_tokens: bool) -> list[int]:
    """Where each token begins in an echoed text, which is where the one before it ends."""
    options = {"add_special_tokens": add_special_tokens, "return_offsets_mapping": True}
    spans = source.tokenizer(prompt, verbose=False, **options)["offset_mapping"]
    return list(accumulate((end for _, end in spans[:-1]), max, initial=0))


def token_offsets(prompt: list[int], decode: Callable[[Sequence[int]], str]) -> list[int]:
    """Where each of the tokens begins in the text that `decode` makes of them."""
    stream, offsets = TextStream(decode), []
    for token in prompt:
        offsets.append(stream.length)
        stream.push([token])
    return offsets


def _name(source: Source, token: int) -> str:
    try:
        return source.token_bytes(token).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in source.token_bytes(token))
