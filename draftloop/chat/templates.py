"""The one renderer: a model's chat template, given a conversation in a form that it takes whole.

A template's habits depend on the conversation: Mistral's drops the system turn only when a tool
has the last word. So each conversation is first rendered as a probe, with tags in its texts. If a
tag is missing or the template raises, it gets the mildest rewrites under which every tag shows.
"""

import re
import secrets
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from draftloop.chat import rewrites
from draftloop.chat.images import has_marks, template_parts
from draftloop.chat.messages import Chat, Tool, Turn, as_openai, normalise
from draftloop.chat.rendering import USUAL, Rendering
from draftloop.chat.rewrites import THINK, THOUGHT, Rewrite

# Digits come through any filter unchanged. The one 9 keeps a tag from overlapping another.
_TAG = "9" + "".join(secrets.choice("012345678") for _ in range(14))
_TAGS = re.compile(rf"{_TAG}\d{{7}}")
_NOT_CONTINUED = "it does not show the last turn's text as it is, so that cannot be continued"

# In the order in which they are applied, each with how far it departs from the template's own way.
_REWRITES: dict[Rewrite, int] = {
    rewrites.transcript: 9,
    rewrites.reasoning_as_text: 3,
    rewrites.reasoning_as_bare_text: 3,
    rewrites.tools_as_text: 8,
    rewrites.calls_as_text: 7,
    rewrites.one_call_a_turn: 1,
    rewrites.results_as_text: 6,
    rewrites.common_roles: 4,
    rewrites.one_system_turn: 2,
    rewrites.system_as_user: 5,
    rewrites.system_turn_first: 1,
    rewrites.user_turn_first: 1,
    rewrites.alternating_roles: 1,
    rewrites.described_tools: 0,
    rewrites.regular_calls: 0,
    rewrites.text_before_calls: 1,
    rewrites.answered_results: 1,
}


def _exchange(calls: int = 1, **said: str) -> Chat:
    """An example in which an assistant calls a tool, and gets its results."""
    ids, schema = [f"probe{at:04}" for at in range(calls)], {"key": {"type": "string"}}
    called = [{"id": x, "name": "f", "arguments": {"key": "value"}} for x in ids]
    results = [{"role": "tool", "tool_call_id": x, "name": "f", "content": "a"} for x in ids]
    parameters = {"type": "object", "properties": schema, "required": []}
    return normalise(
        [_USER, {"role": "assistant", "tool_calls": called, **said}, *results],
        [{"name": "f", "description": "a", "parameters": parameters}],
    )


_SYSTEM, _USER, _ASSISTANT = ({"role": x, "content": "a"} for x in ("system", "user", "assistant"))
_EXAMPLES = {
    "user": Chat([_USER]),
    "system": Chat([_SYSTEM, _USER]),
    "assistant": Chat([_USER, _ASSISTANT, _USER]),
    "tool": _exchange(),
}


class TemplateFault(Exception):
    """The template raised, or leaves out text whatever the conversation's form."""


@dataclass(frozen=True)
class _Forms:
    """How a template wants values spelled."""

    parts: Collection[str] = ()  # the roles whose content must be a list of parts
    text_arguments: bool = False


class _Probe:
    """A conversation with a tag in each text, but for reasoning before the turn `since`."""

    def __init__(self, chat: Chat, since: int = 0) -> None:
        self._tags: set[str] = set()
        turns = [self._turn(turn, at >= since) for at, turn in enumerate(chat.turns)]
        tools = [tool | {"function": self._function(tool["function"])} for tool in chat.tools]
        self.chat = Chat(turns, tools)

    def is_whole_in(self, text: str) -> bool:
        return self._tags <= set(_TAGS.findall(text))

    def _tag(self) -> str:
        self._tags.add(tag := f"{_TAG}{len(self._tags):07}")
        return tag

    def _turn(self, turn: Turn, with_reasoning: bool) -> Turn:
        tagged = dict(turn)
        if turn["content"].strip() and turn["role"] == "assistant":
            tagged["content"] = self._tag()  # a template may cut the reasoning out of the real one
        elif turn["content"].strip():
            tagged["content"] = self._tag() + turn["content"] + self._tag()
        if with_reasoning and turn.get("reasoning_content", "").strip():
            tagged["reasoning_content"] = self._tag()
        if calls := turn.get("tool_calls"):
            tagged["tool_calls"] = [x | {"function": self._called(x["function"])} for x in calls]
        return tagged

    def _called(self, function: dict[str, Any]) -> dict[str, Any]:
        given = function["arguments"]
        arguments = self._keys(given) if isinstance(given, dict) else self._text(given)
        return {"name": self._text(function["name"]), "arguments": arguments}

    def _function(self, function: dict[str, Any]) -> dict[str, Any]:
        tagged = {key: self._text(value) for key, value in function.items()}
        schema = function["parameters"]
        if isinstance(schema, dict) and isinstance(properties := schema.get("properties"), dict):
            tagged["parameters"] = schema | {"properties": self._keys(properties)}
        return tagged

    def _keys(self, values: dict[str, Any]) -> dict[str, Any]:
        return {key + self._tag(): self._text(value) for key, value in values.items()}

    def _text(self, value: Any) -> Any:
        return value + self._tag() if isinstance(value, str) and value else value


class Template:
    """A tokenizer's chat template, and what probes have shown of it. Threads can share one."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._forms, self._rendering = tokenizer, _Forms(), USUAL
        self._find_forms()
        # These would break some templates, so they are only for those that they are seen to help.
        examples: dict[Rewrite, Chat] = {
            rewrites.system_turn_first: _EXAMPLES["user"],
            rewrites.text_before_calls: _exchange(content="a"),
            rewrites.one_call_a_turn: _exchange(2),
        }
        unfit = {x for x, chat in examples.items() if self._shows(chat) or not self._shows(chat, x)}
        thought = _ASSISTANT | {"content": f"{THINK}probe{THOUGHT}answer"}
        text = self._text_of(Chat([_USER, thought, *_EXAMPLES["assistant"].turns]))
        cuts_reasoning = "answer" in text and "probe" not in text
        unfit.add(rewrites.reasoning_as_text if cuts_reasoning else rewrites.reasoning_as_bare_text)
        self._rewrites = [rewrite for rewrite in _REWRITES if rewrite not in unfit]
        last = Chat([_USER, _ASSISTANT | {"reasoning_content": "a"}])
        self._knows_reasoning = cuts_reasoning or any(
            map(self._shows, (last, _exchange(reasoning_content="a")))
        )
        self._shows_ids = self._text_of(_exchange()).count("probe0000") > 1

    def given(self, rendering: Rendering) -> "Template":
        """The same template, which renders with one request's options."""
        other = copy(self)
        other._rendering = rendering
        return other

    def fit(self, chat: Chat) -> list[Rewrite]:
        """The mildest rewrites under which the template shows all of the conversation.

        A template that knows reasoning may leave out that of turns before the user's last one:
        its model was trained without it.
        """
        asked = max((at for at, turn in enumerate(chat.turns) if turn["role"] == "user"), default=0)
        probe = _Probe(chat, asked if self._knows_reasoning else 0)
        always: list[Rewrite] = [] if self._shows_ids else [rewrites.results_in_order]
        plain = apply(always, probe.chat)
        if (fault := self._fault(probe, plain)) is None:
            return always
        # Begin with every rewrite, and do without each that is not needed, the harshest first.
        chosen, best, fits = self._rewrites, plain, False
        for dropped in sorted(chosen, key=lambda rewrite: -_REWRITES[rewrite]):
            fewer = [rewrite for rewrite in chosen if rewrite is not dropped]
            tried = apply(fewer, plain)
            if (fits and tried == best) or self._fault(probe, tried) is None:
                chosen, best, fits = fewer, tried, True
        if fits or self._fault(probe, apply(chosen, plain)) is None:
            return always + chosen
        raise TemplateFault(_TAGS.sub("", fault))

    def render(self, chat: Chat, steps: Sequence[Rewrite] = (), prompt: bool = True) -> str:
        """The text of a rewritten conversation. With `prompt`, it opens the assistant's turn."""
        chat = apply(steps, chat)
        turns = as_openai(chat.turns) if self._forms.text_arguments else chat.turns
        options = self._rendering
        if options.continues and turns[-1]["role"] != "assistant":
            raise TemplateFault(_NOT_CONTINUED)
        try:
            return self._tokenizer.apply_chat_template(
                [*map(self._spelled, turns)],
                chat.tools or None,
                add_generation_prompt=prompt and options.opens_turn and not options.continues,
                continue_final_message=options.continues,
                tokenize=False,
                **options.variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            if str(error).startswith("continue_final_message"):  # that error quotes the prompt
                raise TemplateFault(_NOT_CONTINUED) from None
            raise TemplateFault(str(error) or type(error).__name__) from error

    def _text_of(self, chat: Chat, prompt: bool = True) -> str:
        """The text of a conversation as it is, or nothing if the template raises."""
        try:
            return self.render(chat, prompt=prompt)
        except TemplateFault:
            return ""

    def examples(self) -> tuple[str, str]:
        """What the template writes around system and user turns, and around all that it takes."""
        opening = "".join(self._text_of(_EXAMPLES[role], False) for role in ("user", "system"))
        return opening, "".join(map(self._text_of, _EXAMPLES.values()))

    def answer(self, turn: Turn, tools: Sequence[Tool] = ()) -> tuple[str, str | None]:
        """An example prompt, and the text that follows it when `turn` is the answer.

        That is None if the template leaves out some of the turn, or writes it in another form than
        the one that the prompt opens.
        """
        shown = [*tools] if "tool_calls" in turn else []
        opening = self._text_of(Chat([_USER], shown))
        for steps in (), (rewrites.regular_calls,):
            chat = apply(steps, Chat([_USER, turn]))
            text = self._text_of(replace(chat, tools=shown), False)
            if opening and text.startswith(opening):
                probe = _Probe(chat)
                if probe.is_whole_in(self._text_of(replace(probe.chat, tools=shown), False)):
                    return opening, text.removeprefix(opening)
        return opening, None

    def after_answer(self) -> str:
        """What the template writes behind an assistant's text."""
        text = self._text_of(Chat([_USER, _ASSISTANT | {"content": "probe"}]), False)
        return text.partition("probe")[2]

    def _spelled(self, turn: Turn) -> Turn:
        if has_marks(turn["content"]):
            turn = turn | {"content": [*template_parts(turn["content"])]}
        elif turn["role"] in self._forms.parts:
            turn = turn | {"content": [{"type": "text", "text": turn["content"]}]}
        if reasoning := turn.get("reasoning_content"):
            turn = turn | {"reasoning": reasoning, "thinking": reasoning}
        return turn

    def _find_forms(self) -> None:
        self._try(_EXAMPLES["user"], parts={"user"})
        for role in ("system", "assistant"):
            self._try(_EXAMPLES[role], parts={role, *self._forms.parts})
        calls = replace(_EXAMPLES["tool"], turns=_EXAMPLES["tool"].turns[:2])
        for chat in (calls, replace(calls, tools=[])):
            # An object that is printed as Python prints it was meant to be JSON text.
            self._try(chat, "{'key': 'value'}" in self._text_of(chat), text_arguments=True)
        self._try(_EXAMPLES["tool"], parts={"tool", *self._forms.parts})

    def _try(self, chat: Chat, wrong: bool = False, **changes: Any) -> None:
        """Change the forms, if the template shows `chat` only after the change."""
        before = self._forms
        if wrong or not self._shows(chat):
            self._forms = replace(before, **changes)
            if not self._shows(chat):
                self._forms = before

    def _shows(self, chat: Chat, *steps: Rewrite) -> bool:
        probe = _Probe(chat)
        return self._fault(probe, apply(steps, probe.chat)) is None

    def _fault(self, probe: _Probe, rewritten: Chat) -> str | None:
        try:
            return None if probe.is_whole_in(self.render(rewritten)) else "it leaves out text"
        except TemplateFault as fault:
            return str(fault)


def apply(steps: Sequence[Rewrite], chat: Chat) -> Chat:
    return reduce(lambda so_far, rewrite: rewrite(so_far), steps, chat)
