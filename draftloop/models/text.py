"""Turn tokens into text as they arrive, and find where a stop string ends it."""

from collections.abc import Callable, Sequence

BROKEN = "\ufffd"  # what half of a character decodes to
_LONGEST_LEAD = 8


class TextStream:
    """Decodes in pieces that add up to the whole text, however the tokens are grouped.

    Half a character is held back until it is complete, and so is anything that may turn out to be
    the start of a stop string. `tokenizers`' `DecodeStream` does not show the text that it holds
    back, in which a stop may end, and takes quadratic time on a run of invalid bytes.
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
        self._output: list[str] = []  # what each character of `_unsent` puts out
        self._settled_length = self._held_length = 0
        self._searched = 0  # characters from the start of `_unsent` in which no stop string ends

    @property
    def length(self) -> int:
        """How many characters the tokens so far spell. Half a character counts as one."""
        return self._settled_length + self._held_length

    def push(self, tokens: Sequence[int], last: bool = False) -> str:
        pieces = [self._search(*self._settle([token], False)) for token in tokens]
        if last:
            pieces.append(self._search(*self._settle([], True), last=True))
        return "".join(pieces)

    def push_special(self, searched: str, shown: str) -> str:
        """A token that `decode` leaves out: what stop strings see of it, and what the text gets."""
        before, _ = self._settle([], True)
        return self._search(before, special=(searched, shown))

    def _settle(self, tokens: Sequence[int], last: bool) -> tuple[str, str]:
        """The new text that is final, and that of the tokens which are still held."""
        held = self._held = [*self._held, *tokens]
        text = self._after(self._shown, held)
        if last or (text and not text.endswith(BROKEN)):
            self._shown, self._held = held if text else self._shown, []
            return text, ""
        if len(held) > 2 * _LONGEST_LEAD:  # no character has that many parts, so let the first go
            for cut in range(_LONGEST_LEAD, len(held)):
                early = self._after(self._shown, held[:cut])
                lead = held[:cut] if early else self._shown
                if early + (late := self._after(lead, held[cut:])) == text:
                    self._shown, self._held = lead, held[cut:]
                    return early, late
        return "", text

    def _after(self, lead: list[int], tokens: list[int]) -> str:
        return self._decode(lead + tokens)[len(self._decode(lead)) :]

    def _search(
        self, settled: str, held: str = "", special: tuple[str, str] = ("", ""), last: bool = False
    ) -> str:
        """The text that can be sent, after one more token."""
        if self.stopped:
            return ""
        searched, shown = special
        self._settled_length += len(settled) + len(shown)
        self._held_length = len(held)
        text = self._unsent + settled + searched
        known = text + held.rstrip(BROKEN)
        # What each character of `text` puts out, after what is sure to go out before them all.
        output = ["", *self._output, *settled]
        if searched:
            output += shown or [""] * len(searched)
        else:
            output[-1] += shown
        self._too_early -= not last
        if self._stops and not last and self._too_early < 0:
            found = [known.find(s, max(0, self._searched - len(s) + 1)) for s in self._stops]
            if max(found) >= 0:
                self.stopped = True
                return "".join([*output, *held][: 1 + min(at for at in found if at >= 0)])
        doubtful = (at for at in range(len(text)) if self._may_start_a_stop(text[at:]))
        safe = len(text) if last else next(doubtful, len(text))
        self._unsent, self._output = text[safe:], output[1 + safe :]
        self._searched = len(known) - safe
        return "".join(output[: 1 + safe])

    def _may_start_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
