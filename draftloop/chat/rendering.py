"""What a request asks of the chat template, apart from its conversation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from inspect import signature
from typing import Any, Literal

from draftloop.chat.messages import Chat
from draftloop.chat.nesting import NESTING, too_deep
from draftloop.errors import RequestError

VARIABLE_CHARACTERS = 64 << 10
_FIELD = "chat_template_kwargs"

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True)
class Rendering:
    variables: Mapping[str, Any] = field(default_factory=dict)  # that the template can read
    opens_turn: bool = True  # the prompt ends by opening the assistant's turn
    continues: bool = False  # the prompt ends inside the last turn, which the answer continues

    @classmethod
    def of(
        cls,
        variables: Any = None,
        effort: str | None = None,
        opens_turn: bool = True,
        continues: bool = False,
    ) -> "Rendering":
        """From a client's `chat_template_kwargs`, which are checked, and its reasoning effort.

        As in vLLM, an effort also sets `enable_thinking`, unless the client has set that itself.
        """
        given = _checked({} if variables is None else variables)
        if effort is not None:
            given = {"enable_thinking": effort != "none"} | given | {"reasoning_effort": effort}
        return cls(given, opens_turn, continues)

    @property
    def forbids_thinking(self) -> bool:
        asked = self.variables.get
        return asked("reasoning_effort") == "none" and not asked("enable_thinking")

    def check(self, chat: Chat) -> None:
        last = chat.turns[-1]
        if self.continues and (last["role"] != "assistant" or "tool_calls" in last):
            raise RequestError(
                "continue_final_message: only an assistant's turn with no tool call can be "
                "continued.",
                "continue_final_message",
            )


USUAL = Rendering()


def _checked(variables: Any) -> dict[str, Any]:
    """A copy in JSON's own types, without the nulls."""
    if not isinstance(variables, Mapping) or too_deep(variables := dict(variables)):
        raise _refused(f"give an object that is nested at most {NESTING} deep")
    try:
        text = json.dumps(variables, ensure_ascii=False)
    except (TypeError, ValueError):
        raise _refused("it can hold only what JSON can") from None
    if len(text) > VARIABLE_CHARACTERS:
        raise _refused(f"it has over {VARIABLE_CHARACTERS} characters")
    given = {name: value for name, value in json.loads(text).items() if value is not None}
    if name := next((x for x in given if x in _reserved() or x.endswith("_token")), None):
        raise _refused(f"'{name[:64]}' is the server's to set. Leave it out")
    return given


@cache
def _reserved() -> frozenset[str]:
    """The names that transformers would take as its own arguments, and not pass to a template."""
    from transformers import PreTrainedTokenizerBase

    own = signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {"documents"}
    return frozenset({*own, "messages", "conversations", "raise_exception", "strftime_now"})


def _refused(reason: str) -> RequestError:
    return RequestError(f"{_FIELD}: {reason}.", _FIELD)
