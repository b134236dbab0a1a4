"""Put a logged stream together again, as the response that would have come without streaming."""

from collections import defaultdict
from typing import Any

from draftloop.data.prompt_files.json_files import parse
from draftloop.data.prompt_files.records import BadRecord
from draftloop.data.request_logs.exchange import Reason, Skip

Json = dict[str, Any]

_EVENTS = ("message_", "content_block_", "response.", "ping")
_GROWING = {
    *("content", "text", "refusal", "reasoning", "reasoning_content", "arguments", "token_ids"),
    *("thinking", "partial_json"),
}


def is_chunk(value: Any) -> bool:
    """Whether a value is one piece of a stream."""
    if isinstance(value, str):
        return value.lstrip().startswith(("data: {", "data:{", "data: [DONE]", "event: "))
    if not isinstance(value, dict):
        return False
    choices = value["choices"] if isinstance(value.get("choices"), list) else ()
    return (
        str(value.get("type")).startswith(_EVENTS)
        or (value.get("object") == "chat.completion.chunk" and not any(map(_is_whole, choices)))
        or not all(map(_is_whole, choices))
    )


def _is_whole(choice: Any) -> bool:
    if not isinstance(choice, dict) or choice.get("message"):
        return True
    return "delta" not in choice and choice.get("finish_reason", "unstated") is not None


def joined(pieces: list[Any]) -> Json:
    """The whole response of chunks or server-sent events. A stream that broke off is skipped."""
    chunks = [chunk for piece in pieces for chunk in _chunks(piece)]
    kinds = {str(chunk.get("type")).partition(".")[0] for chunk in chunks}
    if "error" in kinds or any(chunk.get("error") for chunk in chunks):
        whole = None
    elif "response" in kinds:  # each event that holds the response holds all of it so far
        whole = next((x["response"] for x in reversed(chunks) if "response" in x), None)
    else:
        whole = _anthropic(chunks) if "message_start" in kinds else _openai(chunks)
    if whole is None:
        raise Skip(Reason.FAILED)
    return whole


def _chunks(piece: Any) -> list[Json]:
    if not isinstance(piece, str):
        return [piece]
    lines = piece.strip().split("\n")
    data = [x[5:].strip() for x in lines if x.startswith("data:")] if is_chunk(piece) else [piece]
    chunks = [parse(text) for text in data if text.strip() not in ("", "[DONE]")]
    if any(isinstance(chunk, BadRecord) for chunk in chunks):
        raise BadRecord("an event of its stream is not JSON")
    return chunks


def _openai(chunks: list[Json]) -> Json | None:
    whole: Json = {}
    choices = defaultdict[int, Json](dict)
    calls = defaultdict[int, dict[int, Json]](dict)
    for chunk in chunks:
        whole = _given(chunk) | whole
        for piece in chunk.get("choices") or ():
            choice = choices[index := piece.get("index") or 0]
            _extend(choice, piece)
            for call in (piece.get("delta") or {}).get("tool_calls") or ():
                _extend(calls[index].setdefault(call.get("index") or 0, {}), call)
    for index, choice in choices.items():
        if "delta" in choice:
            choice["message"] = choice.pop("delta") | {"tool_calls": [*calls[index].values()]}
    finished = choices and all(choice.get("finish_reason") for choice in choices.values())
    return whole | {"choices": [*choices.values()]} if finished else None


def _anthropic(events: list[Json]) -> Json | None:
    whole: Json = {}
    blocks = defaultdict[int, Json](dict)
    for event in events:
        match event.get("type"):
            case "message_start":
                whole |= event["message"]
            case "content_block_start":
                _extend(blocks[event["index"]], event["content_block"])
            case "content_block_delta":
                _extend(blocks[event["index"]], event["delta"] | {"type": None})
            case "message_delta":
                whole |= event["delta"] | {"speculation": event.get("speculation")}
    content = [
        {"text": ""} | block | {"input": block.get("partial_json") or block.get("input")}
        for block in blocks.values()
    ]
    return whole | {"type": "message", "content": content} if whole.get("stop_reason") else None


def _extend(whole: Json, piece: Json) -> None:
    """Add a piece: texts and token ids grow, and any other value is replaced."""
    for key, value in _given(piece).items():
        if isinstance(value, dict):
            _extend(whole.setdefault(key, {}), value)
        else:
            whole[key] = whole[key] + value if key in _GROWING and key in whole else value


def _given(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value not in (None, "")}
