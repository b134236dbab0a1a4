"""An exchange as the tokens that the target read and wrote."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from draftloop.chat.messages import Chat
from draftloop.chat.prompt import encode_answer, encode_continuation, encode_normalised
from draftloop.chat.rendering import Rendering
from draftloop.data.prompt_files.records import BadRecord
from draftloop.data.request_logs.exchange import Answer, Exchange, Prompt, Reason, Skip
from draftloop.data.traces import split_key
from draftloop.errors import RequestError
from draftloop.models.vision.prompts import lacks_images

if TYPE_CHECKING:
    from draftloop.models.source import Source


@dataclass(frozen=True)
class Tokens:
    prompt: list[int]
    answer: list[int]
    conversation: float | None = None  # the `split_key` of its first prompt, if this is a later one
    turns: int = 0  # of its conversation so far


def tokens_of(exchange: Exchange, source: "Source", usual: Mapping[str, Any]) -> Tokens:
    """Raises `Skip` if no drafter could learn from them, or `BadRecord`.

    `usual` has the chat template's variables for a request that does not set them.
    """
    rendering = Rendering({**usual, **exchange.variables})
    asked, context = exchange.prompt, source.shape.context
    try:
        prompt = _prompt(asked, source, rendering)
        answer = _answer(exchange.answer, asked, source, rendering)
        opening = _opening(asked) if isinstance(asked, Chat) else None
        conversation = split_key(_prompt(opening, source, rendering)) if opening else None
    except RequestError as error:
        if "exceeds the context" in str(error):
            raise Skip(Reason.TOO_LONG) from None
        raise BadRecord(str(error).rstrip(".")) from None
    if not prompt:
        raise BadRecord("its prompt is empty")
    if not 0 <= min(text := prompt + answer) <= max(text) < source.shape.vocab:
        raise BadRecord(f"a token id is not among the {source.shape.vocab} of {source.name}")
    if lacks_images(prompt, source.image_token):
        raise Skip(Reason.INCOMPLETE_PROMPT)
    if len(text) > context:
        raise Skip(Reason.TOO_LONG)
    if len(answer) < 2:  # one token leaves nothing to draft
        raise Skip(Reason.NO_ANSWER)
    return Tokens(prompt, answer, conversation, len(asked.turns) if isinstance(asked, Chat) else 0)


def _prompt(asked: Prompt, source: "Source", rendering: Rendering) -> list[int]:
    if isinstance(asked, list):
        return asked
    if isinstance(asked, Chat):
        return encode_normalised(source, asked, source.shape.context, rendering)
    start = source.tokenizer.bos_token
    return source.encode(asked, not (start and asked.startswith(start)), source.shape.context)


def _answer(answer: Answer, asked: Prompt, source: "Source", rendering: Rendering) -> list[int]:
    said, stop, context = answer.said, answer.stop, source.shape.context
    if isinstance(said, list):
        return said
    if isinstance(stop, str):
        text = (said if isinstance(said, str) else said["content"]).removesuffix(stop) + stop
        said = text if isinstance(said, str) else said | {"content": text}
    ends = answer.finished and stop is None
    if isinstance(said, dict):
        tools = asked.tools if isinstance(asked, Chat) else []
        tokens = encode_answer(source, said, tools, ends, context, rendering)
    else:
        lead = asked if isinstance(asked, str) else "\n"
        tokens = encode_continuation(source, lead, said, context)
        if ends and source.end_token is not None and not source.end_tokens & {*tokens[-1:]}:
            tokens.append(source.end_token)
    return [*tokens, stop] if isinstance(stop, int) and tokens[-1:] != [stop] else tokens


def _opening(chat: Chat) -> Chat | None:
    """The conversation as it was at its first request, if it has gone on since."""
    roles = [turn["role"] for turn in chat.turns]
    asked = roles.index("user") if "user" in roles else len(roles)
    if "assistant" not in roles[asked:]:
        return None
    return Chat(chat.turns[: roles.index("assistant", asked)], chat.tools)
