"""The engine as a library, with no Ray and no server."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import index
from pathlib import Path
from typing import Any

from draftloop.chat.prompt import encode_chat
from draftloop.chat.rendering import Rendering
from draftloop.config import load_arguments
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.request import Logprob, Request
from draftloop.errors import RequestError
from draftloop.registry.gated import passed_rule
from draftloop.registry.resolve import open_target, resolve_drafter

Prompt = str | Sequence[int]
Conversation = Sequence[Any]  # of mappings, or of an SDK's message objects


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    finish_reason: str
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob]  # from the prompt's second token on
    speculation: dict[str, Any]


class LLM:
    """A target and a drafter, loaded once. Calls from several threads run one at a time.

    `drafter` is `champion` (the default), a version number, a folder, `lookup` or `none`.
    `revision` pins a hub model to a branch, a tag or a commit.
    `config` names YAML files, and `settings` maps dotted keys to values, as `--set` does.
    """

    def __init__(
        self,
        target: str | Path | None = None,
        drafter: str | int | Path | None = None,
        *,
        revision: str | None = None,
        route: str | None = None,
        home: str | Path | None = None,
        config: str | Path | Sequence[str | Path] = (),
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        named = {"target": target, "drafter": drafter, "revision": revision, "route": route}
        flags = {key: str(value) for key, value in named.items() if value is not None}
        resolved = load_arguments(flags | {"home": home}, config, settings)
        model, versions = open_target(resolved)
        self._drafter = resolve_drafter(resolved.drafter, model, versions)
        self._gated = passed_rule(resolved, model, versions, self._drafter)
        self._engine, self._source = Engine(model, resolved.engine), model.source
        self._lock = threading.Lock()

    def generate(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> list[Completion]:
        """Continue a text or a list of token ids, or each of a list of them, as one batch.

        Returns `n` completions per prompt, in order. Greedy and up to 256 tokens by default.
        `exact=True` sets aside any relaxed rule of `engine.acceptance`.
        """
        single = isinstance(prompts, str) or any(hasattr(x, "__index__") for x in prompts[:1])
        batch: Any = [prompts] if single else prompts
        return self._answer([self._encode(prompt) for prompt in batch], options)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **options: Any,
    ) -> list[Completion]:
        """Answer a conversation, or each of a list of them, through the model's chat template.

        The named arguments are as the HTTP API takes them. Thinking and calls stay in the text.
        """
        rendering = Rendering.of(chat_template_kwargs, continues=continue_final_message)
        source, context, processor = (
            self._source,
            self._engine.context,
            self._engine.target.processor,
        )
        many = isinstance(messages, Sequence) and all(isinstance(x, list | tuple) for x in messages)
        batch, prompts = messages if many else [messages], []
        for number, turns in enumerate(batch):
            with _numbered(number, len(batch)):
                prompts.append(encode_chat(source, turns, tools, context, rendering, processor))
        return self._answer(prompts, options, chat=not continue_final_message)

    def _encode(self, prompt: Prompt) -> list[int]:
        try:
            return self._source.encode(prompt) if isinstance(prompt, str) else [*map(index, prompt)]
        except TypeError:
            raise RequestError("A prompt is a text or a list of token ids.", "prompt") from None

    def _answer(
        self, prompts: list[list[int]], options: dict[str, Any], chat: bool = False
    ) -> list[Completion]:
        if isinstance(options.get("stop"), str):
            options["stop"] = [options["stop"]]
        batch, gated = [], None if options.pop("exact", False) else self._gated
        for number, prompt in enumerate(prompts):
            longest = max(1, min(256, self._engine.context - len(prompt)))
            sampling = Sampling.checked({"max_tokens": longest} | options)
            own = {"chat": chat, "rule": gated.pick(self._drafter, sampling) if gated else None}
            with _numbered(number, len(prompts)):
                batch.append(self._engine.choices(prompt, sampling, self._drafter, **own))
        requests = [request for choices in batch for request in choices]
        with self._lock:
            try:
                list(self._engine.run(requests))
            finally:  # an interrupted call leaves no work for the next
                for request in requests:
                    self._engine.cancel(request)
        return [_completion(request, choices[0]) for choices in batch for request in choices]


@contextmanager
def _numbered(number: int, count: int) -> Iterator[None]:
    """Name the prompt of a batch that an error is about."""
    try:
        yield
    except RequestError as error:
        where = f"Prompt {number}: " if count > 1 else ""
        raise RequestError(f"{where}{error}", error.field) from None


def _completion(request: Request, first_choice: Request) -> Completion:
    return Completion(
        text=request.answer_text(),
        tokens=request.answer,
        prompt_tokens=request.text[: request.prompt_length],
        finish_reason=str(request.finish_reason),
        logprobs=request.logprobs,
        prompt_logprobs=first_choice.prompt_logprobs,
        speculation=request.speculation(),
    )
