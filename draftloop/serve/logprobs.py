"""Logprobs in OpenAI's two shapes."""

from collections.abc import Sequence
from typing import Any

from draftloop.engine.request import Logprob
from draftloop.models.source import Source

_LOWEST = -9999.0  # JSON has no infinity


def for_chat(entries: Sequence[Logprob], source: Source) -> dict[str, Any]:
    def described(token: int, logprob: float) -> dict[str, Any]:
        raw = source.token_bytes(token)
        return {"token": _name(raw), "logprob": max(_LOWEST, logprob), "bytes": list(raw)}

    content = [
        described(token, logprob) | {"top_logprobs": [described(*pair) for pair in top.items()]}
        for token, logprob, top in entries
    ]
    return {"content": content, "refusal": None}


def for_text(
    entries: Sequence[Logprob], source: Source, offset: int, opening: int | None = None
) -> dict[str, Any]:
    """`opening` is an echoed prompt's first token, which has no logprob."""
    unscored = [] if opening is None else [None]
    tokens = ([] if opening is None else [opening]) + [entry.token for entry in entries]
    raws, offsets = [source.token_bytes(token) for token in tokens], []
    for token, raw in zip(tokens, raws, strict=True):
        offsets.append(offset)
        if source.decode([token]) or raw.isspace():  # a special token adds no text
            offset += sum(byte & 0xC0 != 0x80 for byte in raw)  # the characters that it begins
    tops = []
    for entry in entries:
        top: dict[str, float] = {}
        for token, logprob in (entry.top | {entry.token: entry.logprob}).items():
            top.setdefault(_name(source.token_bytes(token)), max(_LOWEST, logprob))
        tops.append(top)
    return {
        "tokens": [_name(raw) for raw in raws],
        "token_logprobs": [*unscored, *(max(_LOWEST, entry.logprob) for entry in entries)],
        "top_logprobs": [*unscored, *tops],
        "text_offset": offsets,
    }


def _name(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
