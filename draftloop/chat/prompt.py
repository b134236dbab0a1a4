"""From a conversation to its prompt's tokens. Serving, the library and training all come here."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from draftloop.chat.control_tokens import ControlTokens, unmasked
from draftloop.chat.images import marked, marks_in
from draftloop.chat.messages import Chat, Tool, Turn, normalise
from draftloop.chat.rendering import USUAL, Rendering
from draftloop.chat.rewrites import THINK, THOUGHT, spoken
from draftloop.chat.templates import Template, TemplateFault, apply
from draftloop.chat.thinking import place_after
from draftloop.errors import RequestError
from draftloop.models.vision.prompts import PromptImage, with_images

if TYPE_CHECKING:
    from draftloop.models.source import Source
    from draftloop.models.vision.processor import Processor

_MOST_VALUES = 4  # in tools and calls, per token of context: a template may leave some unshown
_LEAD = 64  # characters of a prompt, which hold its last token


class _Probed(NamedTuple):
    text: str  # of the template
    template: Template
    controls: ControlTokens


_PROBED: "WeakKeyDictionary[Source, _Probed]" = WeakKeyDictionary()


def encode_chat(
    source: "Source",
    messages: Any,
    tools: Any = (),
    context: int | None = None,
    rendering: Rendering = USUAL,
    processor: "Processor | None" = None,
) -> list[int]:
    """The tokens of a conversation in any layout that `normalise` reads, up to the answer.

    Its images need the target's `processor`, and go with the tokens as a `WithImages`.
    """
    return encode_normalised(source, normalise(messages, tools), context, rendering, processor)


def encode_normalised(
    source: "Source",
    chat: Chat,
    context: int | None = None,
    rendering: Rendering = USUAL,
    processor: "Processor | None" = None,
) -> list[int]:
    """A normalised conversation's tokens. One far beyond `context` is refused unrendered."""
    if not chat.turns:
        raise RequestError("messages: give a list of turns, with role and content.", "messages")
    chat, urls = marked(chat)
    if urls:
        _check_images(source, processor, len(urls))
    if context:
        _refuse_if_far_too_long(source, chat, context)
    rendering.check(chat)
    _, usual, controls = _probed(source)

    def with_masks(thorough: bool) -> tuple[Chat, Rendering]:
        variables = controls.masked_values(rendering.variables, thorough)
        return controls.masked(chat, thorough), replace(rendering, variables=variables)

    masked, options = with_masks(thorough=False)
    template = usual.given(options)
    try:
        rewrites = template.fit(masked)
        rendered = template.render(masked, rewrites)
    except TemplateFault as fault:
        message = f"The chat template cannot render this conversation: {unmasked(str(fault))}"
        raise RequestError(message, "messages") from None
    text = unmasked(rendered)
    if (thorough := with_masks(thorough=True)) != (masked, options):
        with suppress(TemplateFault):  # a template may look for the very text that is now masked
            if unmasked(again := usual.given(thorough[1]).render(thorough[0], rewrites)) == text:
                rendered = again
    images: list[PromptImage] = []
    if urls and processor:
        shown = {number: urls[number] for number in marks_in(apply(rewrites, masked))}
        rendered, images = _expanded(rendered, shown, processor, context)
    tokens = source.encode(unmasked(rendered), False, context)
    return with_images(controls.confine(rendered, tokens), images)


def _check_images(source: "Source", processor: "Processor | None", count: int) -> None:
    if processor is None or processor.refusal:
        why = f": {processor.refusal}" if processor else " here"
        raise RequestError(f"messages: {source.name} takes no images{why}.", "messages")
    if count > processor.most_images:
        limit = f"the limit is {processor.most_images} (engine.max_images)"
        raise RequestError(f"messages: there are {count} images, and {limit}.", "messages")


def _expanded(
    rendered: str, urls: dict[int, str], processor: "Processor", context: int | None
) -> tuple[str, list[PromptImage]]:
    """The text with each image's placeholders in place of its marker, and the images."""
    from draftloop.models.vision.pictures import BadImage

    text, *pieces = rendered.split(processor.marker)
    if len(pieces) != len(urls):
        shown = f"it shows {len(pieces)} of its {len(urls)} images"
        message = f"The chat template cannot render this conversation: {shown}."
        raise RequestError(message, "messages")
    images = []
    for (number, url), piece in zip(urls.items(), pieces, strict=True):
        try:
            image, spelled = processor.read(url)
        except BadImage as fault:
            raise RequestError(f"messages: image {number + 1}: {fault}.", "messages") from None
        images.append(image)
        text += spelled + piece
        if context and sum(image.positions for image in images) > context:
            message = f"With its images, the prompt exceeds the context of {context} tokens."
            raise RequestError(message, "messages")
    return text, images


def encode_answer(
    source: "Source",
    answer: Turn,
    tools: Sequence[Tool] = (),
    finished: bool = True,
    context: int | None = None,
    rendering: Rendering = USUAL,
) -> list[int]:
    """The tokens of an assistant's turn as its model writes it, with an end token if `finished`."""
    _, template, controls = _probed(source)
    template = template.given(Rendering(controls.masked_values(rendering.variables)))
    [turn] = controls.masked(Chat([answer])).turns
    opening, text = _written(template, turn, tools)
    last = "" if "tool_calls" in turn else turn["content"] or turn.get("reasoning_content", "")
    if not finished and last.strip() and (at := text.rfind(last.strip())) >= 0:
        text = text[:at] + last.lstrip()
    tokens = encode_continuation(source, opening, plain := unmasked(text), context)
    if plain != text:
        tokens = controls.confine(text, tokens)
    # A model can have several end tokens, and its template shows which one ends this answer.
    for at, token in enumerate(tokens):
        if token in source.end_tokens:
            return tokens[: at + finished]
    later = source.encode(template.after_answer(), False)
    end = next((token for token in later if token in source.end_tokens), source.end_token)
    return [*tokens, end] if finished and end is not None else tokens


def encode_continuation(
    source: "Source", prompt: str, text: str, context: int | None = None
) -> list[int]:
    """The tokens of a text that follows `prompt`. Alone, it might be given a leading space."""
    before = source.encode(lead := prompt[-_LEAD:], False)
    tokens = source.encode(lead + text, False, context)
    if tokens[: len(before)] == before:
        return tokens[len(before) :]
    return source.encode(text, False)


def _written(template: Template, turn: Turn, tools: Sequence[Tool]) -> tuple[str, str]:
    """A prompt, and the turn behind it: in the template's own form, or else in Hermes's."""
    opening, text = template.answer(turn, tools)
    # Where no server parsed the thinking out, the content is already as the model wrote it.
    if text is not None and THINK not in turn["content"] and THOUGHT not in turn["content"]:
        return opening, text.removesuffix(template.after_answer())
    if reasoning := turn.get("reasoning_content"):
        bare = {"reasoning_content": reasoning.strip("\n"), "content": turn["content"].lstrip("\n")}
        turn = turn | bare
    text = spoken(turn)
    opened = place_after(opening).phase == "thinking"
    return opening, text.removeprefix(f"{THINK}\n") if opened else text


def _refuse_if_far_too_long(source: "Source", chat: Chat, context: int) -> None:
    """Refuse before probing. Assistants' text is not counted, as a template may cut it."""
    calls = [call for turn in chat.turns for call in turn.get("tool_calls", ())]
    values = json.dumps([chat.tools, calls], ensure_ascii=False, separators=(",", ":"))
    if len(chat.turns) + len(calls) > context or values.count(",") > _MOST_VALUES * context:
        raise RequestError(f"The prompt exceeds the context of {context} tokens.", "messages")
    text = " ".join(x["content"].strip() for x in chat.turns if x["role"] != "assistant")
    if len(text) > 8 * context:
        source.encode(text, False, context)


def _probed(source: "Source") -> _Probed:
    tokenizer = source.tokenizer
    if not tokenizer.chat_template:
        raise RequestError(f"{source.name} has no chat template.", "messages")
    text, probed = str(tokenizer.chat_template), _PROBED.get(source)
    if probed is None or probed.text != text:
        template = Template(tokenizer)
        opening, written = template.examples()
        opening += _image_tokens(source)
        controls = ControlTokens(tokenizer, opening, written + text)
        probed = _PROBED[source] = _Probed(text, template, controls)
    return probed


def _image_tokens(source: "Source") -> str:
    """The spellings of an image's placeholder, and of Gemma's marker. No turn may hold them."""
    added, marker = (
        source.tokenizer.added_tokens_decoder,
        getattr(source.tokenizer, "boi_token", ""),
    )
    placeholder = added.get(getattr(source, "image_token", None))
    return f" {placeholder.content} {marker}" if placeholder else ""
