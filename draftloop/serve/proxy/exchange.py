"""What the proxy adds to a request, reads from its reply, and takes out again. It does no I/O."""

import json
import time
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from pydantic_core import from_json, to_json

from draftloop.backends.answer import Answer
from draftloop.backends.replies import Acceptance, Dialect, Generated, Json
from draftloop.drafters.base import Origin
from draftloop.engine.options import Sampling

END = b"\n\n"  # of a server-sent event
_DATA = b"data: "
_FINGERPRINT = "system_fingerprint"  # vLLM puts it in the last chunk, even one that we take out
_SAMPLING = frozenset(option.name for option in fields(Sampling))
# With any of these, the token ids alone do not say what the target would write next.
_NOT_THE_TARGET = "lora_path", "prompt_embeds", "input_embeds", "use_beam_search"
_TEXT_PARTS = "text", "input_text", "output_text", "refusal", "thinking"

Identify = Callable[[], tuple[str, int | None]]  # the kind and version of the drafter


def parse(raw: bytes) -> Json | None:
    """A body, read by the parser that the servers use. None if it is no JSON object."""
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return body if isinstance(body, dict) else None


def is_plain_text(body: Json) -> bool:
    """Whether the target alone answers this request, and from nothing but its tokens."""
    if any(body.get(name) for name in _NOT_THE_TARGET):
        return False
    messages = body.get("messages")
    contents = (x.get("content") for x in _list(messages) if isinstance(x, dict))
    parts = (part for content in contents for part in _list(content))
    return all(not isinstance(part, dict) or part.get("type") in _TEXT_PARTS for part in parts)


class Exchange:
    """One completion or chat completion, on one server."""

    def __init__(
        self,
        body: Json,
        chat: bool,
        origin: Origin,
        dialect: Dialect,
        captured: bool,
        identify: Identify,
    ) -> None:
        self.added = dialect.extra_fields(body, chat, token_ids=captured)
        self.first_token: float | None = None  # of a stream, by `time.perf_counter`
        self.complete = False  # the reply has been read to its end
        self._origin, self._dialect, self._identify = origin, dialect, identify
        self._sampling = {name: body[name] for name in _SAMPLING & body.keys()}
        self._n = n if isinstance(n := body.get("n"), int) and n > 0 else 1
        self._hides = bool(self.added.keys() - {"stream_options"})
        self._unasked = set(self.added)
        self._ending: Json | None = None  # a choice's last chunk, which waits for the next event
        self._generated, self._readable = Generated(), True

    def whole(self, reply: bytes) -> bytes:
        """The reply for the client."""
        self.complete = True
        return self._edited(reply, whole=True) or reply

    def event(self, event: bytes) -> bytes | None:
        """The server-sent events that the client is due after this one, if any."""
        ending, self._ending = self._ending, None
        kept = self._event(event, ending)
        if ending is None:
            return kept
        return END.join(filter(None, [_DATA + to_json(ending), kept]))

    def withheld(self) -> bytes:
        """What the client is still due from a stream that has stopped."""
        return _DATA + to_json(self._ending) + END if self._ending else b""

    def _event(self, event: bytes, ending: Json | None) -> bytes | None:
        if not event.startswith(_DATA):
            return event
        if (chunk := event.removeprefix(_DATA)) == b"[DONE]":
            self.complete = True
            return event
        self.first_token = self.first_token or time.perf_counter()
        edited = self._edited(chunk, whole=False, ending=ending)
        return edited and _DATA + edited

    def _edited(self, raw: bytes, whole: bool, ending: Json | None = None) -> bytes | None:
        try:
            reply = from_json(raw)
            self._dialect.read(reply, self._generated)
            choices = reply.get("choices") or ()
            if choices and reply.get("usage"):  # as with vLLM's --enable-force-include-usage
                self._unasked.discard("stream_options")
            if not self._dialect.hide(reply, self._unasked):
                if ending and _FINGERPRINT in reply:
                    ending[_FINGERPRINT] = reply[_FINGERPRINT]
                return None
            if whole or (reply.get("usage") and not choices):
                reply["speculation"] = self._speculation()
            elif "stream_options" in self._unasked and any(x.get("finish_reason") for x in choices):
                self._ending = reply
                return None
            elif not self._hides:
                return raw
        except (ValueError, LookupError, TypeError, AttributeError):
            self._readable = False  # the client may still make sense of it
            return raw
        return to_json(reply)

    def _speculation(self) -> Json:
        """As the native back end reports it. The counts are null if the server gives none."""
        drafter, version = self._identify()
        counts: dict[str, int | None] = dict.fromkeys(("steps", "drafted", "accepted"))
        if found := self._generated.acceptance:
            steps = len(_per_step(found, self._used("completion_tokens")))
            counts = {"steps": steps, "drafted": found.drafted, "accepted": found.accepted}
        return {"drafter": drafter, "version": version, **counts, "exact": True}

    def answers(self) -> list[Answer]:
        """One for each choice. Where the server gave no token ids, they share its usage evenly."""
        generated, (drafter, version) = self._generated, self._identify()
        has_ids = self._readable and generated.text() is not None
        choices = sorted((generated.choices or {0: generated.choice(0)}).items())
        prompts, written = max(1, len(choices) // self._n), self._used("completion_tokens")
        details = (generated.usage or {}).get("prompt_tokens_details") or {}
        found, answers = generated.acceptance if len(choices) == 1 else None, []
        for at, (index, choice) in enumerate(choices):
            prompt = (choice.prompt or generated.prompt) if has_ids else None
            length = len(choice.tokens) if has_ids else (written + at) // len(choices)
            answer = Answer(
                origin=self._origin,
                finish_reason=(choice.finish_reason or "error") if self.complete else None,
                prompt_length=len(prompt) if prompt else self._used("prompt_tokens") // prompts,
                length=length,
                text=prompt + choice.tokens if prompt else None,
                sampling=self._sampling,
                drafter=drafter,
                version=version,
                accepted=_per_step(found, length) if found else None,
                drafted=found.drafted if found else 0,
                drafted_steps=found.steps if found else 0,
                averaged=found is not None and found.per_step is None,
                choice=index % self._n,
                reused=0 if at else details.get("cached_tokens") or 0,
            )
            answers.append(answer)
        return answers

    def _used(self, name: str) -> int:
        return (self._generated.usage or {}).get(name) or 0


def _per_step(found: Acceptance, length: int) -> list[int]:
    """The drafts kept in each pass after the prefill. A server counts only passes that had any."""
    spread = [(found.accepted + step) // found.steps for step in range(found.steps)]
    undrafted = length - 1 - found.steps - found.accepted
    return (found.per_step or spread) + [0] * max(0, undrafted)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
