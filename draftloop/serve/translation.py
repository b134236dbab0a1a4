"""What the Responses and Messages APIs share: a request that becomes a chat, a reply in blocks."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from draftloop.backends.native import Update
from draftloop.chat.messages import Turn, normalise
from draftloop.chat.parts import Part
from draftloop.errors import RequestError
from draftloop.serve.body import Body, unsupported
from draftloop.serve.generation import ChatCompletion
from draftloop.serve.reply import Answers, Json, Piece, Reply, event

# A chat's fields that keep their names and meanings in the other APIs.
_SHARED = frozenset(
    {
        *("model", "stream", "speculation", "store", "user", "safety_identifier", "cache_salt"),
        *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
        *("frequency_penalty", "presence_penalty", "repetition_penalty"),
        *("min_tokens", "ignore_eos", "skip_special_tokens", "stop", "stop_token_ids"),
        *("chat_template_kwargs", "thinking_token_budget", "structured_outputs"),
    }
)


class Translated(Body, extra="allow"):
    """A request of another API. It declares only the fields that a chat spells otherwise."""

    names: ClassVar[Mapping[str, str]]  # for `renaming`
    # Its API's fields that cannot be honoured, each with the values that ask for nothing.
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    advice: ClassVar[Mapping[str, str]] = {}

    def chat(self) -> ChatCompletion:
        passed = {}
        for name, value in (self.model_extra or {}).items():
            chats = ChatCompletion.model_fields.get(name) if name not in _SHARED else None
            idle = self.refused.get(name, chats and (chats.default,))
            if idle is None:
                passed[name] = value
            elif value not in idle:
                raise unsupported(name, self.advice.get(name, ""))
        own = {name: value for name, value in self.translated().items() if value is not None}
        with renaming(self.names):
            return ChatCompletion.of(passed | own)

    @abstractmethod
    def translated(self) -> Json:
        """Its own fields, as a chat's. None stands for one that was not given."""


def turns_of(messages: Any, field: str) -> list[Turn]:
    """One field's turns. Read apart from the others, a fault is named by its place in the field."""
    with renaming({"messages": field}):
        return normalise(messages).turns


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Make errors name a chat's fields by the dotted paths that another API has for them."""
    try:
        yield
    except RequestError as error:
        if error.field is None or error.field not in names:
            raise
        name, message = names[error.field], str(error)
        rest = message.removeprefix(error.field)
        renamed = name + rest if rest != message else f"{name}: {message}"
        raise RequestError(renamed, name.partition(".")[0]) from None


class BlockReply(Reply):
    """One answer as a list of blocks: thinking, text or a call. A stream opens each in turn.

    The first event waits for the first token, so that it says truly when the answer began.
    """

    def __init__(self, chat: ChatCompletion, answers: Answers) -> None:
        self._chat, self._answers, self._choice = chat, answers, answers.choices[0]
        self._blocks: list[Part] = []
        self._finish_reason: str | None = None

    def whole(self) -> Json:
        [piece] = self._answers.whole()
        self._blocks, self._finish_reason = piece.parts, piece.finish_reason
        return self._finished()

    def events(self, update: Update) -> str:
        piece = self._answers.advance(update)
        return "".join(map(self._event, self._events(piece))) if piece else ""

    def closing(self) -> str:
        return "".join(map(self._event, self._ended()))

    def _events(self, piece: Piece) -> Iterator[Json]:
        blocks = self._blocks
        if piece.prompt:
            yield from self._began()
        for part in piece.parts:
            if not (blocks and part.continues(blocks[-1])):
                yield from self._closed(len(blocks) - 1) if blocks else ()
                blocks.append(part._replace(text=""))
                yield from self._opened(len(blocks) - 1)
            blocks[-1] = part._replace(text=blocks[-1].text + part.text)
            yield from self._grew(len(blocks) - 1, part.text)
        self._finish_reason = piece.finish_reason
        if piece.finish_reason and blocks:
            yield from self._closed(len(blocks) - 1)

    def _event(self, value: Json) -> str:
        return event(value, named=True)

    @abstractmethod
    def _finished(self) -> Json:
        """The whole reply."""

    @abstractmethod
    def _began(self) -> Iterator[Json]:
        """The events that begin the stream."""

    @abstractmethod
    def _opened(self, index: int) -> Iterator[Json]:
        """The events that begin a block, which is still empty."""

    @abstractmethod
    def _grew(self, index: int, text: str) -> Iterator[Json]:
        """The events that add text to a block."""

    @abstractmethod
    def _closed(self, index: int) -> Iterator[Json]:
        """The events that end a block."""

    @abstractmethod
    def _ended(self) -> Iterator[Json]:
        """The events that end the stream."""
