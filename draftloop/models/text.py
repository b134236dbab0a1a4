"""Turn tokens into text as they arrive."""

from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"  # what half of a character decodes to


class TextStream:
    """The pieces add up to the whole text. Half a character is held back until it is complete."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        self._shown: list[int] = []  # the last piece's tokens: a token's text can depend on them
        self._held: list[int] = []

    def push(self, tokens: Sequence[int], last: bool = False) -> str:
        self._held += tokens
        text = self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]
        if not last and (not text or text.endswith(_BROKEN)):
            return ""
        self._shown, self._held = self._held, []
        return text
