"""Where a chat's thinking ends: for its grammar, for its budget, and for reading its answers."""

from collections.abc import Mapping, Sequence

from draftloop.chat.answers import AnswerFormat, AnswerReader
from draftloop.chat.harmony import EFFORTS
from draftloop.chat.tool_calls import Callables
from draftloop.engine.grammar import CompiledGrammar, Grammar, Grammars
from draftloop.engine.grammar_thinking import AfterThinking, ThinkingTokens
from draftloop.engine.request import Request
from draftloop.errors import RequestError
from draftloop.models.source import Source
from draftloop.serve.generation import ChatCompletion, Generation


class Thinking:
    """One model's. A text completion has no thinking: its answer is the text as it was written."""

    def __init__(self, source: Source, grammars: Grammars) -> None:
        self._format = AnswerFormat(source)
        self._tokens = ThinkingTokens(source, grammars, self._format.markers())

    def constraint(
        self, body: Generation, prompt: Sequence[int], grammar: Grammar | None
    ) -> Grammar | None:
        """The request's grammar, put off until its thinking has ended, with any budget for that."""
        if not isinstance(body, ChatCompletion):
            return grammar
        if grammar and self._format.has_text(body.begun()):
            field = body.demands()[0].field
            field = "tool_choice" if field == "tools" else field
            raise RequestError(
                f"{field}: it holds for a whole answer, so it cannot continue the assistant's last "
                "turn. Leave out one of the two.",
                field,
            )
        if self._format.is_harmony:
            _check_harmony(body, constrained=grammar is not None)
        budget = None if body.thinking_token_budget < 0 else body.thinking_token_budget
        field = "thinking_token_budget"
        if body.rendering().forbids_thinking:  # a template such as DeepSeek-R1's has no switch
            budget, field = 0, "reasoning_effort"
        if grammar is None and budget is None:
            return None
        if grammar is None and self._format.thinks_without_tags:
            message = f"{field}: this model's thinking has no closing tag to cut it short with."
            raise RequestError(message, field)
        place = self._format.start(prompt, body.begun(), constrained=True)
        if place.phase == "answer":
            return grammar
        return AfterThinking(self._tokens, place, grammar, budget)

    def readers(
        self,
        body: Generation,
        requests: Sequence[Request],
        judges: Mapping[str, CompiledGrammar],
        constrained: bool,
    ) -> list[AnswerReader | None]:
        """One for each request. `judges` has a grammar for the arguments of each strict tool."""
        if not isinstance(body, ChatCompletion):
            return [None] * len(requests)
        tools = Callables(
            schemas={function.name: function.parameters for function in body.callable_tools()},
            judges={name: grammar.accepts for name, grammar in judges.items()},
            most=None if body.parallel_tool_calls else 1,
            bare=body.bare_calls,
            streamed=body.stream,
        )
        place = self._format.start(requests[0].text, body.begun(), constrained)
        skips = requests[0].sampling.skip_special_tokens
        return [self._format.reader(place, tools, constrained, skips) for _ in requests]


def _check_harmony(body: ChatCompletion, constrained: bool) -> None:
    """Such a model always thinks, except under a grammar, where it never does."""
    variables = body.rendering().variables
    effort, thinks = variables.get("reasoning_effort"), variables.get("enable_thinking")
    field = "reasoning_effort" if body.reasoning_effort else "chat_template_kwargs"
    if body.thinking_token_budget >= 0:
        field, reason = "thinking_token_budget", "this model's thinking cannot be cut short"
    elif constrained and (thinks or effort not in (None, "none")):
        reason = "this model does not think before structured output or a demanded call"
    elif not constrained and (thinks is False or effort not in (None, *EFFORTS)):
        reason = f"this model always thinks, with one of the efforts {', '.join(EFFORTS)}"
    else:
        return
    raise RequestError(f"{field}: {reason}.", field)
