"""Read prompts, one at a time, from whatever holds them. Importing this is cheap."""

import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from draftloop.chat.prompt import encode_chat
from draftloop.chat.rendering import Rendering
from draftloop.config import ReadingConfig
from draftloop.data.prompt_files.layouts import Conversation, understand
from draftloop.data.prompt_files.records import BadRecord, BadRecords
from draftloop.data.prompt_files.sources import records
from draftloop.errors import UserError

if TYPE_CHECKING:
    from draftloop.models.source import Source
    from draftloop.models.vision.processor import Processor

log = logging.getLogger(__name__)

T = TypeVar("T")
_DEFAULTS = ReadingConfig()


@dataclass(kw_only=True)
class Prompt(Conversation):
    origin: str  # the file and line

    def encode(
        self, source: "Source", max_tokens: int, context: int, processor: "Processor | None" = None
    ) -> list[int]:
        """The prompt's tokens, after checking that its follow-ups and their answers fit too."""
        later = [
            {"role": role, "content": text}
            for question in self.follow_ups
            for role, text in (("assistant", ""), ("user", question))
        ]
        options = self.tools, context, Rendering(self.variables), processor
        try:
            tokens = whole = encode_chat(source, self.messages, *options)
            if later:
                whole = encode_chat(source, self.messages + later, *options)
        except UserError as error:
            raise BadRecord(str(error).rstrip(".")) from error
        if len(whole) + (written := max_tokens * (1 + len(self.follow_ups))) > context:
            raise BadRecord(
                f"its {len(whole)} tokens and {written} in answer exceed the context of {context}. "
                "Shorten it, or lower --max-tokens"
            )
        return tokens


def read_prompts(
    name: str | None,
    limit: int | None = None,
    reading: ReadingConfig = _DEFAULTS,
    flag: str = "--prompts",
    endpoint: str | None = None,
    images: bool = False,
) -> Iterator[Prompt]:
    return read_as(lambda prompt: prompt, name, limit, reading, flag, endpoint, images)


def read_as(
    convert: Callable[[Prompt], T],
    name: str | None,
    limit: int | None,
    reading: ReadingConfig,
    flag: str = "--prompts",
    endpoint: str | None = None,
    images: bool = False,
) -> Iterator[T]:
    """Read and `convert` each prompt. A BadRecord from `convert` is named or skipped too.

    Without `images`, they are left out with a warning.
    """
    if name is None:
        raise UserError(f"No prompts were named. Give {flag} a file or a hub dataset.")
    good, left_out, bad = 0, 0, BadRecords(reading.skip_bad)
    usual = usual_variables(reading)
    for origin, record in records(name, reading, endpoint):
        try:
            prompt = Prompt(origin=origin, **vars(understand(record, reading.column, images)))
            prompt.variables = usual | prompt.variables
            _check_unicode(prompt)
            result = convert(prompt)
        except BadRecord as fault:
            bad.note(origin, fault)
            continue
        yield result
        good, left_out = good + 1, left_out + prompt.left_out
        if good == limit:
            break
    if bad.count:
        log.warning("%s: %d of %d records were skipped.", name, bad.count, good + bad.count)
    if left_out:
        log.warning(
            "%s: %d parts such as %s are left out.", name, left_out, "audio" if images else "images"
        )
    if not good:
        raise UserError(f"{name}: it holds no prompts.")


def usual_variables(reading: ReadingConfig) -> dict[str, Any]:
    """The chat template's variables for records that do not set them."""
    try:
        return dict(Rendering.of(reading.chat_template_kwargs).variables)
    except UserError as error:
        raise UserError(f"reading.{error}") from None


def _check_unicode(prompt: Prompt) -> None:
    try:
        json.dumps(vars(prompt) | {"origin": ""}, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise BadRecord("not valid Unicode. If the file is not UTF-8, pass --encoding") from None
