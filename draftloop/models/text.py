"""Turn tokens into text as they arrive, and find where a stop string ends it."""

from collections.abc import Callable, Sequence

BROKEN = "\ufffd"  # what half of a character decodes to
_LONGEST_LEAD = 8


class TextStream:
    """The pieces add up to the whole text, however the tokens are grouped.

    Half a character is held back until it is complete, and so is anything that may turn out to be
    the start of a stop string.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int] = (),
        stops: Sequence[str] = (),
        min_tokens: int = 0,
    ) -> None:
        self.stopped = False
        self._decode, self._stops, self._too_early = decode, stops, min_tokens
        # The last piece's tokens. A token's text can depend on them: its leading space, for one.
        leads = (list(prompt[-size:]) for size in range(1, _LONGEST_LEAD))
        self._shown = next((x for x in leads if (text := decode(x)) and BROKEN not in text), [])
        self._held: list[int] = []
        self._unsent = ""
        self._searched = 0  # characters from the start of `_unsent` in which no stop string ends

    def push(self, tokens: Sequence[int], last: bool = False) -> str:
        if not self._stops:
            return self._settle(tokens, last)[0]
        pieces = [self._search([token], False) for token in tokens]
        return "".join(pieces) + (self._search([], True) if last else "")

    def _settle(self, tokens: Sequence[int], last: bool) -> tuple[str, str]:
        """The new text that is final, and the whole characters of that which is still held."""
        self._held += tokens
        text = self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]
        if not last and (not text or text.endswith(BROKEN)):
            return "", text.rstrip(BROKEN)
        self._shown, self._held = self._held, []
        return text, ""

    def _search(self, tokens: Sequence[int], last: bool) -> str:
        if self.stopped:
            return ""
        settled, pending = self._settle(tokens, last)
        text = self._unsent + settled
        known = text + pending
        self._too_early -= len(tokens)
        if tokens and self._too_early < 0:
            found = [known.find(s, max(0, self._searched - len(s) + 1)) for s in self._stops]
            if max(found) >= 0:
                self.stopped = True
                return known[: min(at for at in found if at >= 0)]
        doubtful = (at for at in range(len(text)) if self._may_start_a_stop(text[at:]))
        safe = len(text) if last else next(doubtful, len(text))
        self._unsent, self._searched = text[safe:], len(known) - safe
        return text[:safe]

    def _may_start_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
