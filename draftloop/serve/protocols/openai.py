"""OpenAI's chat and text completions. `serve.generation` has their request fields."""

import time
import uuid
from abc import abstractmethod
from functools import partial
from typing import ClassVar

from draftloop.backends.native import Update
from draftloop.chat.parts import Call, text_of
from draftloop.serve import logprobs
from draftloop.serve.generation import ChatCompletion, Completion, Generation
from draftloop.serve.limits import ERROR_CHARACTERS
from draftloop.serve.reply import Answers, Json, Piece, Reply, Writer, event


def read_chat(raw: bytes) -> tuple[Generation, Writer]:
    return (body := ChatCompletion.parse(raw)), partial(_ChatReply, body)


def read_text(raw: bytes) -> tuple[Generation, Writer]:
    return (body := Completion.parse(raw)), partial(_TextReply, body)


def error_body(message: str, status: int, field: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    codes = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
    code = "model_not_found" if field == "model" and status == 404 else codes.get(status)
    error = {"message": message[:ERROR_CHARACTERS], "type": kind, "param": field, "code": code}
    return {"error": error}


def error_event(message: str, status: int) -> str:
    return event(error_body(message, status))


class _ChoicesReply(Reply):
    """What chat and text completions share: a list of choices, with their usage."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Generation, answers: Answers) -> None:
        self._answers, self._options = answers, body.stream_options
        self._with_ids = body.return_token_ids
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": answers.model,
        }

    def whole(self) -> Json:
        return self._holding(dict(enumerate(self._answers.whole()))) | self._totals()

    def events(self, update: Update) -> str:
        if (piece := self._answers.advance(update)) is None:
            return ""
        chunk = self._holding({update.choice: piece})
        if piece.finish_reason:
            told = self._answers.speculation()
            # A client or a log may stop here, and must not take an inexact answer for exact.
            if not (self._options.include_usage and told["exact"]):
                chunk["speculation"] = told
        running = self._options.include_usage and self._options.continuous_usage_stats
        return event(chunk | {"usage": self._usage()} if running else chunk)

    def closing(self) -> str:
        usage = event(self._holding({}) | self._totals()) if self._options.include_usage else ""
        return f"{usage}data: [DONE]\n\n"

    def failure(self, message: str, status: int) -> str:
        return error_event(message, status)

    @abstractmethod
    def _content(self, index: int, piece: Piece) -> Json:
        """The fields of a choice that carry `piece`."""

    def _holding(self, pieces: dict[int, Piece]) -> Json:
        choices = [
            {"index": index, **self._content(index, piece), "finish_reason": piece.finish_reason}
            | ({"token_ids": piece.tokens} if self._with_ids else {})
            for index, piece in pieces.items()
        ]
        return self._head | {"choices": choices}

    def _usage(self) -> Json:
        used = self._answers.usage()
        return {
            "prompt_tokens": used.prompt,
            "completion_tokens": used.answer,
            "total_tokens": used.prompt + used.answer,
            "prompt_tokens_details": {"cached_tokens": used.cached},
            "completion_tokens_details": {"reasoning_tokens": used.thinking},
        }

    def _totals(self) -> Json:
        return {"usage": self._usage(), "speculation": self._answers.speculation()}


class _ChatReply(_ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatCompletion, answers: Answers) -> None:
        super().__init__(body, answers)
        self._body, self._announced = body, set[Call]()

    def _holding(self, pieces: dict[int, Piece]) -> Json:
        prompt = next((piece.prompt for piece in pieces.values()), [])
        ids = {"prompt_token_ids": prompt} if self._with_ids and prompt else {}
        return super()._holding(pieces) | ids

    def _content(self, index: int, piece: Piece) -> Json:
        body, source = self._body, self._answers.source
        scores = {"logprobs": logprobs.for_chat(piece.logprobs, source) if body.logprobs else None}
        thought = text_of(piece.parts, "thinking") if body.include_reasoning else ""
        calls = [self._call(part.call, part.text) for part in piece.parts if part.call]
        message: Json = {"role": "assistant"} if piece.prompt else {}
        other = calls or (thought and body.stream)
        message["content"] = text_of(piece.parts, "text") or (None if other else "")
        message |= {"tool_calls": calls} if calls else {}
        if body.stream:
            return {"delta": message | {"reasoning": thought} if thought else message} | scores
        return {"message": message | {"reasoning": thought or None, "refusal": None}} | scores

    def _call(self, call: Call, arguments: str) -> Json:
        """A call, or the next of its arguments. Clients join every text of a call's chunks."""
        place = {"index": call.number} if self._body.stream else {}
        if call in self._announced:
            return place | {"function": {"arguments": arguments}}
        self._announced.add(call)
        function = {"name": call.name, "arguments": arguments}
        return place | {"id": call.id, "type": "function", "function": function}


class _TextReply(_ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Completion, answers: Answers) -> None:
        super().__init__(body, answers)
        self._body = body

    def _content(self, index: int, piece: Piece) -> Json:
        body, source, text = self._body, self._answers.source, text_of(piece.parts, "text")
        echoes, scores = body.echo and bool(piece.prompt), None
        given, prompt = body.prompts[index // body.n], ""
        decode = partial(source.decode, skip_special_tokens=body.skip_special_tokens)
        if echoes or body.logprobs is not False:
            prompt = given if isinstance(given, str) else decode(given)
        offsets = [len(prompt) + offset for offset in piece.offsets]
        if body.logprobs is not False and echoes:
            if isinstance(given, str):
                offsets[:0] = logprobs.text_offsets(given, source, body.add_special_tokens)
            else:
                offsets[:0] = logprobs.token_offsets(given, decode)
            entries = piece.prompt_logprobs + piece.logprobs
            scores = logprobs.for_text(entries, source, offsets, piece.prompt[0])
        elif body.logprobs is not False:
            scores = logprobs.for_text(piece.logprobs, source, offsets)
        ids = {"prompt_token_ids": piece.prompt} if self._with_ids and piece.prompt else {}
        return {"text": prompt + text if echoes else text, "logprobs": scores} | ids
