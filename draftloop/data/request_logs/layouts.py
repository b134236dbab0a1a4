"""Where a log's record keeps its request, its response, and the facts about them.

`prompt_files.layouts` reads the request's conversation, and `responses` reads the answers.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from draftloop.chat.messages import Chat
from draftloop.data.prompt_files.json_files import parse
from draftloop.data.prompt_files.layouts import (
    fields_of,
    prompt_fields,
    template_variables,
    understand,
)
from draftloop.data.prompt_files.records import BadRecord
from draftloop.data.request_logs import responses
from draftloop.data.request_logs.exchange import Answer, Exchange, Prompt, Reason, Skip
from draftloop.data.request_logs.responses import ANSWER_IDS, PROMPT_IDS, token_ids
from draftloop.data.request_logs.streams import Json

_REQUESTS = (
    *("proxy_server_request", "request", "request_body", "body", "params"),
    "responses_create_params",
)
_RESPONSES = ("response", "response_body", "result", "chunks", "events", "chunk")
_PROMPTS = {*prompt_fields(None), *PROMPT_IDS}
_SENDERS = ("user", "safety_identifier", "end_user", "user_id")
_SENDERS_IN_METADATA = ("user_id", "user_api_key_end_user_id", "user_api_key_user_id")
_REPLACED = "draftloop.replaced"  # the field in which `merged` keeps what it would lose
_TIMES = ("created", "created_at", "starttime", "start_time", "timestamp", "time", "ts")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed", "max_tokens")
_REDACTIONS = ("redacted-by-litellm", "litellm_truncated", "truncated by litellm")
_MARKUP = re.compile(r"<[|\uff5c].{1,40}?[|\uff5c]>|\[/INST\]|<start_of_turn>")
_EMPTY: tuple[object, ...] = ("", "{}", "null", {}, [])


class Logged:
    """A record of a log. It may hold only a request, or only a response."""

    def __init__(self, record: Any, column: str | None = None) -> None:
        if isinstance(record, BadRecord):
            raise record
        fields = _given(record)
        payload = _object(fields.pop("standard_logging_object", None))
        fields = merged(fields, payload)
        self._column = None
        for name in column.strip().casefold().split(".") if column else ():
            if inner := _object(fields.get(name)):
                fields = merged(fields, inner)
            elif name in fields:
                self._column = name
        self.fields = fields
        wrapped = _wrapped_request(fields)
        self._flat = wrapped is None
        self.request = _object(fields.get("model_parameters")) | (wrapped or fields)
        self.response = next((fields[name] for name in _RESPONSES if name in fields), None)
        if self.response is None and fields.keys() & {"choices", *ANSWER_IDS}:
            self.response = fields

    @property
    def asks(self) -> bool:
        return bool(self._column or self.request.keys() & _PROMPTS)

    @property
    def partner_key(self) -> str | None:
        """The id under which another record holds the half that this one lacks."""
        key = self.fields.get("custom_id", self.fields.get("request_id"))
        return None if key is None or (self.asks and self.response is not None) else str(key)

    @cached_property
    def _holders(self) -> list[Json]:
        """Every object that may say who sent the request, or that it is not to be stored."""
        return [self.request, *_nested(self.fields), *_replaced(self.fields)]

    def exchanges(self) -> list[Exchange]:
        """One for each answer. Raises `Skip` or `BadRecord` if there are none."""
        responses.skip_failure(self.fields)
        responses.skip_inexact(self.fields)
        if any(str(holder.get("store")).casefold() == "false" for holder in self._holders):
            raise Skip(Reason.STORE_FALSE)
        try:
            found = self._exchanges()
        except BadRecord:
            raise
        except (AttributeError, LookupError, TypeError, ValueError):
            raise BadRecord("a field of its request or response has the wrong type") from None
        if any(mark in exchange.text for exchange in found for mark in _REDACTIONS):
            raise Skip(Reason.REDACTED)
        return found

    def _exchanges(self) -> list[Exchange]:
        if self.response is None:
            body, pairs = {}, [self._own_answer()]
        elif _REDACTIONS[0] in _object(self.response).values():
            raise Skip(Reason.REDACTED)
        else:
            body = responses.body_of(self.response)
            pairs = [self._with_prompt(x, body) for x in responses.answers_in(body)]
        if self.fields.get("finish_reason") == "length":
            pairs = [(prompt, replace(answer, finished=False)) for prompt, answer in pairs]
        metadata = [_object(holder.get("metadata")) for holder in self._holders]
        users = [holder.get(name) for holder in self._holders for name in _SENDERS]
        users += [holder.get(name) for holder in metadata for name in _SENDERS_IN_METADATA]
        models = [holder.get("model") for holder in (body, self.request, self.fields)]
        # Numbers alone: any other option, such as a stop string, can spell a user's text.
        options = {x: self.request[x] for x in _SAMPLING if _is_number(self.request.get(x))}
        facts: Json = {
            "response_id": next(iter(_names([body.get("id")])), None),
            "created": _time(body) or _time(self.fields),
            "models": _names([*models, self.fields.get("model_group")]),
            "senders": _names(users),
            "sampling": json.dumps(options),
        }
        if any(isinstance(prompt, Chat) for prompt, _ in pairs):
            facts["variables"] = template_variables(self.request)
        return [Exchange(prompt, answer, **facts) for prompt, answer in pairs]

    def _own_answer(self) -> tuple[Prompt, Answer]:
        """The prompt and answer of a record with no response: a completion, or a last turn."""
        if isinstance(completion := self.fields.get("completion"), str):
            raw = self._flat and "messages" not in self.request
            said = completion if raw else {"role": "assistant", "content": completion}
            return self._with_prompt(Answer(said), {})
        # In a request, a last turn of the assistant's is only the start of its answer.
        if not self._flat or (not self.asks and (self.partner_key or "call_type" in self.fields)):
            raise Skip(Reason.NO_ANSWER)
        chat, last = self._conversation()
        if last is None:
            raise Skip(Reason.NO_ANSWER)
        return self._or_rendered(chat, Answer(last))

    def _with_prompt(self, answer: Answer, body: Json) -> tuple[Prompt, Answer]:
        if ids := answer.prompt_tokens or token_ids(self.request, PROMPT_IDS):
            return ids, answer
        if not self.asks:
            if name := next((x for x in _REQUESTS if x in self.fields), None):
                raise BadRecord(
                    f"'{name}' is not a JSON object with messages, a prompt or an input"
                )
            raise BadRecord(
                "it has a response, but no request. For a batch's output, name its input file too"
            )
        if self.request.get("previous_response_id") or _is_stored(self.request.get("conversation")):
            raise Skip(Reason.INCOMPLETE_PROMPT)
        raw = isinstance(answer.said, list) and not self.request.keys() & {"messages", "input"}
        if raw or isinstance(answer.said, str):
            return self._raw_prompt(answer)
        chat, last = self._conversation()
        continues = body.get("type") == "message" or self.request.get("continue_final_message")
        if last and continues and isinstance(answer.said, dict):
            said = last | answer.said | {"content": last["content"] + answer.said["content"]}
            return chat, replace(answer, said=said)
        if last and continues:
            raise Skip(Reason.INCOMPLETE_PROMPT)
        return self._or_rendered(replace(chat, turns=[*chat.turns, last]) if last else chat, answer)

    def _raw_prompt(self, answer: Answer) -> tuple[str | list[int], Answer]:
        """The prompt of a text completion, which no template touches."""
        prompt = self.request.get(self._column or "prompt")
        if prompt is None:  # LiteLLM logs it as a user's turn
            given = self.request["messages"]
            prompt = given if isinstance(given, str) else given[-1]["content"]
        if isinstance(prompt, list) and isinstance(prompt[0], str | list):
            prompt = prompt[answer.index // int(self.request.get("n") or 1)]
        if not isinstance(prompt, str):
            return token_ids({"prompt": prompt}, ("prompt",)) or [], answer
        if self.request.get("echo") and isinstance(answer.said, str):
            answer = replace(answer, said=answer.said.removeprefix(prompt))
        return prompt, answer

    def _conversation(self) -> tuple[Chat, Json | None]:
        """The turns up to the assistant's last one, and that one, or the record's own answer."""
        # The Responses API has options named `text` and `prompt`.
        dropped = {x for x in ("text", "prompt") if isinstance(self.request.get(x), dict)}
        if self.response is not None:
            dropped |= {"response", "output", "answer", "completion"}
        request = {key: value for key, value in self.request.items() if key not in dropped}
        found = understand(request, self._column)
        if found.left_out:  # the answer was written with an image or the like in view
            raise Skip(Reason.INCOMPLETE_PROMPT)
        return Chat(found.messages, found.tools), found.answer

    def _or_rendered(self, chat: Chat, answer: Answer) -> tuple[Prompt, Answer]:
        """A `prompt` that holds a template's markup has been rendered, and is no user's turn."""
        prompt, said = self.request.get(self._column or "prompt"), answer.said
        if "messages" in self.request or not (isinstance(prompt, str) and _MARKUP.search(prompt)):
            return chat, answer
        if isinstance(said, dict) and said.keys() == {"role", "content"}:
            answer = replace(answer, said=said["content"])
        return prompt, answer


def merged(first: Json, second: Json) -> Json:
    """Two objects' fields as one record. The second's win, but no user's id or `store` is lost."""
    shared = first.keys() & second.keys() & {*_SENDERS, "metadata", "store"}
    replaced = [{name: first[name] for name in shared}] if shared else []
    replaced += [*_replaced(first), *_replaced(second)]
    return first | second | ({_REPLACED: replaced} if replaced else {})


def _replaced(fields: Json) -> list[Json]:
    found = fields.get(_REPLACED)
    return [*map(_object, found)] if isinstance(found, list) else []


def _nested(fields: Json) -> Iterator[Json]:
    """An object, and each request or envelope inside it."""
    yield fields
    for name in (*_REQUESTS, "model_parameters"):
        if inner := _object(fields.get(name)):
            yield from _nested(inner)


def _wrapped_request(fields: Json) -> Json | None:
    for name in _REQUESTS:
        inner = _object(fields.get(name))
        if inner.keys() & _PROMPTS:
            return inner
        if inner and (deeper := _wrapped_request(inner)):  # an HTTP request, with its body
            return deeper
    return None


def _given(record: Any) -> Json:
    """A record's fields, less those that are empty, as a database's export has many."""
    if not isinstance(record, dict):
        raise BadRecord('expected an object such as {"request": {...}, "response": {...}}')
    return {key: value for key, value in fields_of(record).items() if value not in _EMPTY}


def _object(value: Any) -> Json:
    """The fields of an object, or of a cell that holds one as JSON text. Anything else has none."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse(value)
    return _given(value) if isinstance(value, dict) else {}


def _is_stored(conversation: Any) -> bool:
    """Whether it is the id of a conversation that the server keeps, and not a list of turns."""
    return isinstance(conversation, dict) or str(conversation)[:5] == "conv_"


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _names(values: Iterable[Any]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(x) for x in values if type(x) in (str, int) and x != ""))


def _time(fields: Json) -> float | None:
    """A time in seconds since 1970, from seconds, a smaller unit or ISO 8601. No zone means UTC."""
    for name in _TIMES:
        if (value := fields.get(name)) is None:
            continue
        try:
            seconds = float(value)
        except (TypeError, ValueError):
            seconds = _iso_time(name, value)
        while 1e11 < seconds < 1e20:
            seconds /= 1000
        if 1e9 < seconds < 1e11:
            return seconds
        if 2e4 < seconds < 1e5 and name != "time":  # a spreadsheet's days. Others are placeholders
            raise _not_a_time(name)
    return None


def _iso_time(name: str, value: Any) -> float:
    try:
        moment = datetime.fromisoformat(str(value).strip().replace(" UTC", "Z"))
    except ValueError:
        raise _not_a_time(name) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _not_a_time(name: str) -> BadRecord:
    return BadRecord(f"'{name}' is not a time such as 2026-03-01T12:00:00Z, or seconds since 1970")
