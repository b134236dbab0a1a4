"""A prompt's tokens, together with the images that its placeholder tokens stand for."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from draftloop.errors import UserError


class PromptImage(NamedTuple):
    """All that is needed to compute an image's embeddings again."""

    file: bytes
    options: str  # the processor's, as JSON
    positions: int  # how many placeholder tokens stand for it

    @property
    def key(self) -> bytes:
        return hashlib.sha256(hashlib.sha256(self.file).digest() + self.options.encode()).digest()


class WithImages(list[int]):
    """Tokens that go wherever a prompt does. A sum keeps the images, and a slice does not."""

    images: tuple[PromptImage, ...] = ()

    def __add__(self, other: list[int]) -> list[int]:  # type: ignore[override]
        return with_images([*self, *other], self.images)


def with_images(tokens: list[int], images: Iterable[PromptImage]) -> list[int]:
    if not (images := tuple(images)):
        return tokens
    prompt = WithImages(tokens)
    prompt.images = images
    return prompt


def images_of(tokens: Sequence[int]) -> tuple[PromptImage, ...]:
    return tokens.images if isinstance(tokens, WithImages) else ()


def first_tokens(tokens: list[int], count: int) -> list[int]:
    """A start of the tokens that is long enough to hold all of their images."""
    return with_images(tokens[:count], images_of(tokens))


def lacks_images(prompt: list[int], placeholder: int | None) -> bool:
    """Whether some of a prompt's placeholders have no image, so its hidden states are unknown."""
    held = sum(image.positions for image in images_of(prompt))
    return placeholder is not None and prompt.count(placeholder) != held


def check_images(prompt: list[int], placeholder: int | None) -> None:
    """Refuse to compute hidden states that would differ from those which gave the answer."""
    if lacks_images(prompt, placeholder):
        raise UserError(
            "A prompt has an image's placeholder tokens and not its pixels, so its hidden states "
            "cannot be computed. Only our own engine reads images, so use no --extractor."
        )
