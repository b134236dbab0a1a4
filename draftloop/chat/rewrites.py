"""Rewrite the messages that a chat template rejects into a form that it takes.

Each rewrite keeps every text, takes linear time, and leaves its argument unchanged.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from draftloop.chat.call_formats import CLOSE, OPEN
from draftloop.chat.messages import ROLES, Chat, Turn

Rewrite = Callable[[Chat], Chat]

THINK, THOUGHT = "<think>", "</think>"
RESPONSE, RESPONDED = "<tool_response>", "</tool_response>"


def spoken(turn: Turn) -> str:
    """An assistant's turn as a model writes it: reasoning, text, and calls in Hermes's tags."""
    return _thought(turn) + _with_calls(turn)


def reasoning_as_text(chat: Chat) -> Chat:
    """Put reasoning before its turn's text, between think tags."""
    return _into_text(chat, "reasoning_content", lambda turn: _thought(turn) + turn["content"])


def reasoning_as_bare_text(chat: Chat) -> Chat:
    """Put reasoning before its turn's text, for a template that cuts out what think tags hold."""
    key = "reasoning_content"
    return _into_text(chat, key, lambda turn: _joined([turn.get(key, ""), turn["content"]]))


def tools_as_text(chat: Chat) -> Chat:
    """Describe the tools in the system turn. Earlier calls take the form that it asks for."""
    if not chat.tools:
        return chat
    listed = "\n".join(_json(tool["function"]) for tool in chat.tools)
    form = f'{OPEN}{{"name": ..., "arguments": {{...}}}}{CLOSE}'
    guide = f"You can call these functions:\n{listed}\nTo call one, write {form}"
    first, *rest = system_turn_first(calls_as_text(chat)).turns
    return Chat([first | {"content": _joined([first["content"], guide])}, *rest])


def calls_as_text(chat: Chat) -> Chat:
    """Write calls into their turn's text, and make their results the user's."""
    return _into_text(results_as_text(chat), "tool_calls", _with_calls)


def results_as_text(chat: Chat) -> Chat:
    """Make each tool's result a user's turn."""
    turns = [
        _turn("user", [RESPONSE + turn["content"] + RESPONDED]) if turn["role"] == "tool" else turn
        for turn in results_in_order(chat).turns
    ]
    return replace(chat, turns=turns)


def results_in_order(chat: Chat) -> Chat:
    """Sort results as their calls are sorted: with no ids, only its place says what one answers."""
    turns = []
    for turn, results in _exchanges(chat):
        turns += [turn, *(result for _, result in sorted(results, key=lambda pair: pair[0]))]
    return replace(chat, turns=turns)


def common_roles(chat: Chat) -> Chat:
    """Make a turn of any other role a user's turn, which names that role."""
    turns = [x if x["role"] in ROLES else _turn("user", [_labelled(x)]) for x in chat.turns]
    return replace(chat, turns=turns)


def one_system_turn(chat: Chat) -> Chat:
    """Join all system turns into one, at the start."""
    system = [turn for turn in chat.turns if turn["role"] == "system"]
    others = [turn for turn in chat.turns if turn["role"] != "system"]
    return replace(chat, turns=[_merged(system), *others]) if system else chat


def system_as_user(chat: Chat) -> Chat:
    """Give each system turn to the user, as the start of a user's turn that follows it."""
    turns: list[Turn] = []
    waiting: list[Turn] = []
    for turn in chat.turns:
        if turn["role"] == "system":
            waiting.append(turn | {"role": "user"})
            continue
        if waiting and turn["role"] == "user":
            turns.append(_merged([*waiting, turn]))
        else:
            turns += [*waiting, turn]
        waiting = []
    return replace(chat, turns=turns + waiting)


def system_turn_first(chat: Chat) -> Chat:
    """Begin with a system turn, if only an empty one."""
    if chat.turns[0]["role"] == "system":
        return chat
    return replace(chat, turns=[_turn("system"), *chat.turns])


def user_turn_first(chat: Chat) -> Chat:
    """Let the user speak first after the system, if only with an empty turn."""
    turns = chat.turns
    at = next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    if at < len(turns) and turns[at]["role"] == "user":
        return chat
    return replace(chat, turns=[*turns[:at], _turn("user"), *turns[at:]])


def alternating_roles(chat: Chat) -> Chat:
    """Join neighbouring turns of one role. Results stay apart, since each has its own call."""
    turns: list[Turn] = []
    for role, group in groupby(chat.turns, lambda turn: turn["role"]):
        run = list(group)
        turns += run if role == "tool" else [_merged(run)]
    return replace(chat, turns=turns)


def regular_calls(chat: Chat) -> Chat:
    """Give each call an id of nine letters and digits, and its result that id and its name."""
    turns, count = [], 0
    for turn, results in _exchanges(results_in_order(chat)):
        given = turn.get("tool_calls", [])
        calls = [call | {"id": f"call{count + at:05}"} for at, call in enumerate(given)]
        count += len(calls)
        turns.append(turn | {"tool_calls": calls} if calls else turn)
        for at, result in results:
            call = calls[at] if at < len(calls) else None
            named = {"tool_call_id": call["id"], "name": call["function"]["name"]} if call else {}
            turns.append(result | named)
    return replace(chat, turns=turns)


def described_tools(chat: Chat) -> Chat:
    """Give each tool a description, if only an empty one."""
    functions = ({"name": "", "description": ""} | tool["function"] for tool in chat.tools)
    return replace(chat, tools=[{"type": "function", "function": x} for x in functions])


def text_before_calls(chat: Chat) -> Chat:
    """Give the text beside a call a turn of its own."""
    turns = []
    for turn in chat.turns:
        if "tool_calls" in turn and turn["content"].strip():
            turns += [_without(turn, "tool_calls"), _calling(turn["tool_calls"])]
        else:
            turns.append(turn)
    return replace(chat, turns=turns)


def one_call_a_turn(chat: Chat) -> Chat:
    """Give each call a turn of its own, with its result behind it."""
    turns = []
    for turn, results in _exchanges(chat):
        answers = defaultdict(list)
        for at, result in results:
            answers[at].append(result)
        calls = turn.get("tool_calls", [])
        turns += [turn | {"tool_calls": calls[:1]} if calls else turn, *answers.pop(0, [])]
        for at, call in enumerate(calls[1:], 1):
            turns += [_calling([call]), *answers.pop(at, [])]
        turns += answers[len(calls)]
    return replace(chat, turns=turns)


def answered_results(chat: Chat) -> Chat:
    """Put an empty assistant's turn between a result and a user's turn."""
    turns: list[Turn] = []
    for turn in chat.turns:
        if turns and (turns[-1]["role"], turn["role"]) == ("tool", "user"):
            turns.append(_turn("assistant"))
        turns.append(turn)
    return replace(chat, turns=turns)


def transcript(chat: Chat) -> Chat:
    """The last resort: the whole conversation as the text of one user's turn."""
    turns = tools_as_text(calls_as_text(reasoning_as_bare_text(chat))).turns
    return Chat([_turn("user", map(_labelled, turns))])


def _exchanges(chat: Chat) -> Iterator[tuple[Turn, list[tuple[int, Turn]]]]:
    """Each turn, with the results that follow it and the index of the call that each answers."""
    starts = [at for at, turn in enumerate(chat.turns) if at == 0 or turn["role"] != "tool"]
    for start, end in zip(starts, [*starts[1:], len(chat.turns)], strict=True):
        turn, *results = chat.turns[start:end]
        yield turn, _paired(turn.get("tool_calls", []), results) if results else []


def _paired(calls: list[dict[str, Any]], results: list[Turn]) -> list[tuple[int, Turn]]:
    """Match by id, then by name, then in order. A result of no call gets the index after them."""
    found: dict[int, int] = {}
    ids = [call.get("id") for call in calls], [x.get("tool_call_id") for x in results]
    names = [call["function"]["name"] for call in calls], [x.get("name") for x in results]
    for of_calls, of_results in (ids, names, ([True] * len(calls), [True] * len(results))):
        taken, free = set(found.values()), defaultdict[Any, deque[int]](deque)
        for at, key in enumerate(of_calls):
            if key and at not in taken:
                free[key].append(at)
        for at, key in enumerate(of_results):
            if at not in found and free[key]:
                found[at] = free[key].popleft()
    return [(found.get(at, len(calls)), result) for at, result in enumerate(results)]


def _merged(turns: list[Turn]) -> Turn:
    if len(turns) == 1:
        return turns[0]
    if len(names := {turn.get("name") for turn in turns} - {None}) > 1:
        texts = [f"{x['name']}: {x['content']}" if "name" in x else x["content"] for x in turns]
        merged = _turn(turns[0]["role"], texts)
    else:
        merged = _turn(turns[0]["role"], (x["content"] for x in turns))
        merged |= {"name": names.pop()} if names else {}
    if reasoning := _joined(turn.get("reasoning_content", "") for turn in turns):
        merged["reasoning_content"] = reasoning
    calls = [call for turn in turns for call in turn.get("tool_calls", ())]
    return merged | ({"tool_calls": calls} if calls else {})


def _thought(turn: Turn) -> str:
    reasoning = turn.get("reasoning_content")
    return f"{THINK}\n{reasoning}\n{THOUGHT}\n\n" if reasoning else ""


def _with_calls(turn: Turn) -> str:
    calls = (f"{OPEN}{_json(call['function'])}{CLOSE}" for call in turn.get("tool_calls", ()))
    return str(turn["content"]) + "".join(calls)


def _into_text(chat: Chat, key: str, text: Callable[[Turn], str]) -> Chat:
    """Drop `key` from each turn, and give the turn a `text` that says it instead."""
    return replace(
        chat, turns=[_without(turn, key) | {"content": text(turn)} for turn in chat.turns]
    )


def _turn(role: str, texts: Iterable[str] = ()) -> Turn:
    return {"role": role, "content": _joined(texts)}


def _calling(calls: list[dict[str, Any]]) -> Turn:
    return _turn("assistant") | {"tool_calls": calls}


def _labelled(turn: Turn) -> str:
    return f"{turn['role']}: {turn['content']}"


def _without(turn: Turn, key: str) -> Turn:
    return {name: value for name, value in turn.items() if name != key}


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
