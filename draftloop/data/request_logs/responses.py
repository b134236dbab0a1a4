"""The answers in a logged response: OpenAI's chat, text and Responses APIs, and Anthropic's."""

from typing import Any

from draftloop.chat.messages import Turn, normalise
from draftloop.data.prompt_files.json_files import parse
from draftloop.data.prompt_files.records import BadRecord
from draftloop.data.request_logs import streams
from draftloop.data.request_logs.exchange import Answer, Reason, Skip
from draftloop.data.request_logs.streams import Json
from draftloop.errors import RequestError

PROMPT_IDS = ("prompt_token_ids", "prompt_ids", "input_ids")
ANSWER_IDS = ("token_ids", "output_token_ids", "completion_token_ids", "output_ids")
_FAILED = {
    *("failure", "failed", "error", "errored", "abort", "aborted", "cancelled", "canceled"),
    *("expired", "queued", "in_progress", "content_filter"),
}
_CUT_OFF = ("length", "max_tokens", "incomplete", "model_context_window_exceeded")


def body_of(response: Any) -> Json:
    """A response's body, out of any envelope, JSON text or stream. A failure is skipped."""
    if isinstance(response, str) and response.lstrip().startswith(("{", "[")):
        parsed = parse(response)
        response = parsed if _is_from_a_server(parsed) else response  # else the model wrote JSON
    pieces = response if isinstance(response, list) else [response]
    if any(map(streams.is_chunk, pieces)) or (pieces is response and _is_from_a_server(pieces)):
        response = streams.joined(pieces)
    if isinstance(response, str):
        return {"role": "assistant", "content": response}
    if isinstance(response, list):
        return {"output": response}
    skip_failure(response)
    if response.get("body") is not None:  # an HTTP response, as in a batch's output
        return body_of(response["body"])
    return body_of(response["message"]) if response.get("type") == "succeeded" else response


def _is_from_a_server(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_from_a_server, value))
    return isinstance(value, dict) and (
        bool(value.keys() & {"choices", "stop_reason", "status_code"})
        or value.get("object") in ("response", "error")
        or isinstance(value.get("error"), dict)
        or str(value.get("type")).startswith(("message_start", "response."))
    )


def skip_failure(fields: Json) -> None:
    """Skip a record, an envelope or a body that says its request failed."""
    keys = "status", "status_code", "statuscode", "type", "object"
    states = [str(fields[key]).casefold() for key in keys if key in fields]
    failed = any(x in _FAILED or (x.isdecimal() and int(x) >= 400) for x in states)
    if failed or fields.get("error") or fields.get("error_str"):
        raise Skip(Reason.FAILED)


def skip_inexact(fields: Json) -> None:
    """Skip a record or a body whose answer a relaxed rule wrote: it is not the target's own."""
    told = fields.get("speculation")
    if isinstance(told, str) and told.lstrip().startswith("{"):  # a table's cell
        told = parse(told)
    if isinstance(told, dict) and told.get("exact") is False:
        raise Skip(Reason.INEXACT)


def answers_in(body: Json) -> list[Answer]:
    """An answer for each choice that did not fail."""
    skip_inexact(body)
    if "choices" in body:
        choices = [{"index": at} | choice for at, choice in enumerate(body["choices"])]
    elif "output" in body or "content" in body or "message" in body or token_ids(body, ANSWER_IDS):
        choices = [body]
    elif body.keys() & {"data", "results"}:  # embeddings, images, scores
        raise Skip(Reason.NO_ANSWER)
    else:
        found = ", ".join(body)[:200] or "none"
        raise BadRecord(f"its response has no choices, content or output (found {found})")
    sound = [choice for choice in choices if _ending(choice) not in _FAILED]
    if not sound:
        raise Skip(Reason.FAILED if choices else Reason.NO_ANSWER)
    return [_answer(choice, body) for choice in sound]


def _ending(choice: Json) -> str:
    return str(choice.get("finish_reason") or choice.get("stop_reason") or choice.get("status"))


def _answer(choice: Json, body: Json) -> Answer:
    # In a choice of vLLM's, `stop_reason` is the stop that matched. Anthropic's names a cause.
    names = ("stop_reason", "matched_stop") if "choices" in body else ("stop_sequence",)
    return Answer(
        token_ids(choice, ANSWER_IDS) or _said(choice),
        finished=_ending(choice) not in _CUT_OFF,
        stop=next((choice[x] for x in names if isinstance(choice.get(x), str | int)), None),
        index=int(choice.get("index") or 0),
        prompt_tokens=token_ids(choice, PROMPT_IDS) or token_ids(body, PROMPT_IDS),
    )


def _said(choice: Json) -> Turn | str:
    if choice.get("message"):
        items = [choice["message"] | {"role": "assistant"}]
    elif isinstance(choice.get("text"), str):
        return str(choice["text"])
    else:
        items = choice["output"] if "output" in choice else [choice | {"role": "assistant"}]
    left_out: list[str] = []
    try:
        turns = normalise(items, (), left_out).turns
    except RequestError as error:
        raise BadRecord(str(error).replace("messages", "response", 1).rstrip(".")) from None
    if left_out or len(turns) > 1:  # the server ran a tool in between, and its result is not here
        raise Skip(Reason.INCOMPLETE_PROMPT)
    if not turns or turns[0]["role"] != "assistant":
        raise Skip(Reason.NO_ANSWER)
    return turns[0]


def token_ids(fields: Json, names: tuple[str, ...]) -> list[int] | None:
    """The token ids under the first of these names that has some."""
    for name in names:
        if value := fields.get(name):
            ids = parse(value) if isinstance(value, str) else value
            if not isinstance(ids, list) or set(map(type, ids)) - {int}:
                raise BadRecord(f"'{name}' must be a list of token ids")
            return ids
    return None
