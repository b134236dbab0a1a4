"""How a conversation's images pass through the chat template.

Each becomes a secret run of digits in its turn's text, so rewrites move it with that text. Only
the template is shown parts again.
"""

import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from draftloop.chat.messages import Chat, Turn

_SECRET = "9" + "".join(secrets.choice("012345678") for _ in range(14))
_MARK = re.compile(rf"{_SECRET}(\d{{7}})")


def marked(chat: Chat) -> tuple[Chat, list[str]]:
    """The conversation with text for all content, and the URLs that its marks number."""
    urls: list[str] = []

    def text(part: dict[str, Any]) -> str:
        if part["type"] == "text":
            return str(part["text"])
        urls.append(part["image_url"]["url"])
        return f"{_SECRET}{len(urls) - 1:07}"

    def of_turn(turn: Turn) -> Turn:
        content = turn["content"]
        return turn if isinstance(content, str) else turn | {"content": "".join(map(text, content))}

    return replace(chat, turns=[*map(of_turn, chat.turns)]), urls


def marks_in(chat: Chat) -> list[int]:
    return [int(number) for turn in chat.turns for number in _MARK.findall(turn["content"])]


def has_marks(text: str) -> bool:
    return _SECRET in text


def template_parts(text: str) -> Iterator[dict[str, str]]:
    """A marked text as the parts that the templates of transformers read."""
    for at, piece in enumerate(_MARK.split(text)[::2]):
        if at:
            yield {"type": "image"}
        if piece:
            yield {"type": "text", "text": piece}
