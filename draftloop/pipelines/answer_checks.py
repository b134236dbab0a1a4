"""How good an answer is, from 0 to 1: against a reference, or by the operator's own function."""

import pkgutil
import re
import runpy
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from draftloop.data.prompts import Prompt
from draftloop.errors import UserError

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,99})(?:\.\d{1,99})?")


def numbers(text: str) -> list[Fraction]:
    return [Fraction(found.replace(",", "")[:200]) for found in _NUMBER.findall(text)]


def last_number(text: str) -> Fraction | None:
    return next(reversed(numbers(text)), None)


def plain_text(text: str) -> str | None:
    return " ".join(text.casefold().split()) or None


_FINAL_ANSWERS: dict[str, Callable[[str], object]] = {"number": last_number, "text": plain_text}


class Check:
    """`number`, `text`, or a function of (messages, answer, reference) as `FILE.py:NAME`."""

    def __init__(self, name: str) -> None:
        self.name, self._final = name, _FINAL_ANSWERS.get(name)
        self._function = None if self._final else _function(name)

    @property
    def compares(self) -> bool:
        """Whether all that it does is to compare an answer with a reference."""
        return self._final is not None

    def can_use(self, reference: str | None) -> bool:
        return self._final is None or self._final(reference or "") is not None

    def __call__(self, prompt: Prompt, answer: str, reference: str | None) -> float:
        if self._final:
            return float(self._final(answer) == self._final(reference or ""))
        assert self._function
        where = f"--check {self.name}, on {prompt.origin}"
        try:
            score = float(self._function(prompt.messages, answer, reference))
        except Exception as error:
            raise UserError(f"{where}: {type(error).__name__}: {error}") from error
        if not 0 <= score <= 1:
            raise UserError(f"{where}: it gave {score}, and a score must be from 0 to 1.")
        return score


def _function(name: str) -> Callable[..., Any]:
    place, colon, attribute = name.rpartition(":")
    if not colon:
        raise UserError(f"--check {name}: give number, text, FILE.py:FUNCTION or MODULE:FUNCTION.")
    try:
        in_file = place.endswith(".py")
        found = runpy.run_path(place)[attribute] if in_file else pkgutil.resolve_name(name)
    except Exception as error:  # the operator's code can fail in any way
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"--check {name}: it cannot be loaded: {cause}") from error
    if not callable(found):
        raise UserError(f"--check {name}: it is not a function.")
    return found
