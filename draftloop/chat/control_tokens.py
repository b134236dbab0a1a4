"""Keeping a conversation's text from becoming control tokens, such as `<|im_start|>`.

Before rendering, a character of each spelling is masked as a secret run of digits, which comes
through `tojson`, `trim` and `upper` unchanged. A control token that is still in the rendered text
is then the template's own, and only those become tokens.

transformers' `sanitize_control_tokens` does not cover a schema's keys or a spelling that the
template joins together, and it refuses vocabularies that hold the spelling as a plain piece.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property, partial
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from draftloop.chat.call_formats import CLOSE, OPEN
from draftloop.chat.messages import Chat, Turn
from draftloop.chat.rewrites import RESPONDED, RESPONSE, THINK, THOUGHT
from draftloop.errors import RequestError

Mask = Callable[[str], str]

_SECRET = "9" + "".join(secrets.choice("012345678") for _ in range(14))
_MASKED = re.compile(rf"{_SECRET}(\d{{7}})")
_TAGS = {THINK, THOUGHT, OPEN, CLOSE, RESPONSE, RESPONDED}
_BARS = "|\N{FULLWIDTH VERTICAL LINE}"
_MARKUP = re.compile(rf"<[{_BARS}].*[{_BARS}]>|\[/?[A-Z_]+\]")  # as `<|tool|>` and `[INST]`
_BRACKETS = f"<>[]/{_BARS}"


class ControlTokens:
    """A tokenizer's special tokens, and the added tokens that serve as markup without that flag.

    `written` is all that the template may write, and `opening` what it writes around system and
    user turns, and for images. Threads can share one.
    """

    def __init__(self, tokenizer: Any, opening: str, written: str) -> None:
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._added: dict[int, AddedToken] = dict(tokenizer.added_tokens_decoder)
        self._unknown = tokenizer.unk_token_id
        declared = getattr(tokenizer, "chat_control_tokens", None) or ()
        listed = {*tokenizer.all_special_tokens, *declared}
        self._spellings = {
            number: spelling
            for number, token in self._added.items()
            if (spelling := token.content.strip())
            and (token.special or token.content in listed or _is_markup(spelling, written))
        }
        spellings = set(self._spellings.values())
        self._cores = {spelling.strip(_BRACKETS) for spelling in spellings} - {""}
        ends = "".join({x for s in spellings for x in (s[0], s[-1]) if not x.isalnum()})
        self._ends = re.compile(f"[{re.escape(ends)}]" if ends else "(?!)")
        self._any = _starts_of(spellings)
        borders = {x for x in spellings - _TAGS if x in opening or x == tokenizer.eos_token}
        self._borders = _starts_of(borders)
        self._finder, self._found = self._copy(models.WordLevel({"": 0}, ""), {})

    def masked(self, chat: Chat, thorough: bool = False) -> Chat:
        """The conversation with every spelling masked.

        An assistant's text may hold its own markup, such as `<think>`, but nothing that ends its
        turn. `thorough` also masks whatever the template could join or trim into a spelling.
        """
        mask = partial(self._mask, thorough=thorough)

        def of_turn(turn: Turn) -> Turn:
            own = ("content", "reasoning_content") if turn["role"] == "assistant" else ()
            texts: Turn = {x: self._borders.sub(_masked, turn[x]) for x in own if x in turn}
            rest = {key: turn[key] for key in turn.keys() - {"role", "tool_calls", *own}}
            if calls := turn.get("tool_calls"):
                texts["tool_calls"] = [_function(call, mask) for call in calls]
            return turn | texts | {key: mask(text) for key, text in rest.items()}

        return Chat([*map(of_turn, chat.turns)], [_function(tool, mask) for tool in chat.tools])

    def masked_values(self, values: Mapping[str, Any], thorough: bool = False) -> dict[str, Any]:
        """A template's variables, with every spelling in their values masked."""
        mask = partial(self._mask, thorough=thorough)
        return {name: _within(value, mask) for name, value in values.items()}

    def _mask(self, text: str, thorough: bool) -> str:
        text = self._any.sub(_masked, text)
        if thorough and text.strip().strip(_BRACKETS) in self._cores:
            text = re.sub(r"\S", _masked, text, count=1)
        return self._ends.sub(_masked, text) if thorough else text

    def confine(self, masked: str, tokens: list[int]) -> list[int]:
        """The tokens of a rendered text, with no control token but those that were not masked.

        `tokens` are the tokenizer's own for the unmasked text, and are returned if they are right.
        """
        found = self._finder.encode(masked, add_special_tokens=False)
        pieces, at, count = [], 0, 0
        for number, (start, end) in zip(
            map(self._found.get, found.ids), found.offsets, strict=True
        ):
            spelling = self._spellings.get(-1 if number is None else number)
            # A normaliser can turn other characters into a spelling, but the template writes it.
            if spelling and (start := masked.find(spelling, start, end)) >= 0:
                pieces += [unmasked(masked[at:start]), _code(number)]
                at, count = start + len(spelling), count + 1
        if sum(token in self._spellings for token in tokens) <= count:
            return tokens
        if self._backend is None:
            raise RequestError(
                "messages: a text spells a special token, which this model's tokenizer cannot "
                "read as text. Leave it out.",
                "messages",
            )
        return self._encode("".join(pieces) + unmasked(masked[at:]))

    def _encode(self, text: str) -> list[int]:
        """Tokenize a text in which each control token is spelled by its code."""
        tokenizer, real = self._by_codes
        encoded, tokens = tokenizer.encode(text, add_special_tokens=False), []
        for token, piece in zip(encoded.ids, encoded.tokens, strict=True):
            if token in real:
                tokens.append(real[token])
            elif token in self._spellings and (token != self._unknown or self._any.match(piece)):
                # SentencePiece's own vocabulary has pieces such as `</s>`.
                tokens += [x.id for letter in piece for x in tokenizer.model.tokenize(letter)]
            else:
                tokens.append(token)
        return tokens

    @cached_property
    def _by_codes(self) -> tuple[Tokenizer, dict[int, int]]:
        assert self._backend is not None
        tokenizer, real = self._copy(self._backend.model, self._spellings)
        tokenizer.pre_tokenizer = self._backend.pre_tokenizer
        return tokenizer, real

    def _copy(self, model: Any, coded: dict[int, str]) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer with the added tokens, of which `coded` are renamed, and their real ids."""
        tokenizer, added = Tokenizer(model), {}
        if self._backend is not None:
            tokenizer.normalizer = self._backend.normalizer
        for number, token in self._added.items():
            name = token.content
            added[number] = AddedToken(
                name.replace(coded[number], _code(number)) if number in coded else name,
                single_word=token.single_word and number not in coded,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
        tokenizer.add_tokens(list(added.values()))
        ids: list[Any] = [tokenizer.token_to_id(token.content) for token in added.values()]
        return tokenizer, dict(zip(ids, added, strict=True))


def unmasked(text: str) -> str:
    return _MASKED.sub(lambda found: chr(int(found[1])), text)


def _masked(found: re.Match[str]) -> str:
    return _code(ord(found[0]))


def _code(number: int | None) -> str:
    return f"{_SECRET}{number:07}"


def _is_markup(spelling: str, written: str) -> bool:
    """Other added tokens are vocabulary: words, runs of spaces, or Gemma's HTML tags."""
    if spelling in _TAGS or _MARKUP.fullmatch(spelling):
        return True
    bracketed = len(spelling) > 2 and spelling[0] in "<[" and spelling[-1] in ">]"
    mixed = re.search(r"\w", spelling) and re.search(r"[^\w\s]", spelling)
    return bool(bracketed or mixed) and spelling in written


def _function(holder: dict[str, Any], mask: Mask) -> dict[str, Any]:
    """A tool or a call with its texts masked, but not the keys that templates look for."""
    function = {key: _within(value, mask) for key, value in holder["function"].items()}
    return holder | {"function": function} | ({"id": mask(holder["id"])} if "id" in holder else {})


def _within(value: Any, mask: Mask) -> Any:
    if isinstance(value, dict):
        return {mask(key): _within(item, mask) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_within(item, mask) for item in value]
    return mask(value) if isinstance(value, str) else value


def _starts_of(spellings: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, also of those that overlap."""
    return re.compile(f"(?={_trie(sorted(spellings))})." if spellings else "(?!)", re.DOTALL)


def _trie(spellings: Iterable[str]) -> str:
    """A pattern for sorted spellings, whose cost does not grow with their thousands."""
    branches = []
    for first, group in groupby(spellings, lambda spelling: spelling[:1]):
        if not first:
            return ""
        branches.append(re.escape(first) + _trie(spelling[1:] for spelling in group))
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
