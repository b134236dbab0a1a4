"""How each engine is asked for token ids and acceptance, and where its replies hold them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Acceptance:
    """What speculation did for one request."""

    steps: int  # forward passes that verified drafts
    drafted: int
    accepted: int
    per_step: list[int] | None = None  # accepted drafts, where the server lists them


@dataclass
class Choice:
    tokens: list[int] = field(default_factory=list)
    prompt: list[int] | None = None  # completions state it for each choice
    finish_reason: str | None = None


@dataclass
class Generated:
    """What a reply says, or the chunks of a stream so far."""

    choices: dict[int, Choice] = field(default_factory=dict)
    prompt: list[int] | None = None  # chat states it once
    acceptance: Acceptance | None = None
    usage: Json | None = None

    def choice(self, index: int) -> Choice:
        if index not in self.choices:
            self.choices[index] = Choice()
        return self.choices[index]

    def text(self) -> tuple[list[int], list[int]] | None:
        """The first choice's prompt and answer, unless the server left out any of their ids.

        vLLM does that with reasoning that the client asked not to see.
        """
        first = self.choices.get(0, Choice())
        prompt = first.prompt or self.prompt
        received = sum(len(choice.tokens) for choice in self.choices.values())
        whole = (self.usage or {}).get("completion_tokens", received) <= received
        return (prompt, first.tokens) if prompt and first.tokens and whole else None


class Dialect(ABC):
    """One engine's extensions to OpenAI's completions and chat completions."""

    @abstractmethod
    def extra_fields(self, body: Mapping[str, Any], chat: bool, token_ids: bool = True) -> Json:
        """The fields to set in a request, beyond those that its client has set already."""

    def read(self, reply: Mapping[str, Any], into: Generated) -> None:
        """Take in a whole reply, or a stream's next chunk."""
        into.usage = reply.get("usage") or into.usage
        for given in reply.get("choices") or ():
            choice = into.choice(given.get("index", 0))
            choice.tokens += given.get("token_ids") or ()
            choice.prompt = choice.prompt or given.get("prompt_token_ids")
            choice.finish_reason = given.get("finish_reason") or choice.finish_reason

    def hide(self, reply: Json, added: Collection[str]) -> bool:
        """Take out what the `added` fields brought. False if this chunk came only for them."""
        only_usage = "stream_options" in added and reply.get("usage") and not reply.get("choices")
        return not only_usage


class VllmDialect(Dialect):
    def extra_fields(self, body: Mapping[str, Any], chat: bool, token_ids: bool = True) -> Json:
        fields = _usage_fields(body)  # a stream's acceptance rides on its usage chunk
        # With token ids, vLLM leaves an echoed prompt out of a completion's text.
        if token_ids and not body.get("return_token_ids") and (chat or not body.get("echo")):
            fields["return_token_ids"] = True
        return fields

    def read(self, reply: Mapping[str, Any], into: Generated) -> None:
        super().read(reply, into)
        into.prompt = into.prompt or reply.get("prompt_token_ids")
        if found := (reply.get("metrics") or {}).get("speculative_decoding"):
            into.acceptance = Acceptance(
                found["num_spec_steps"],
                found["num_draft_tokens"],
                found["num_accepted_draft_tokens"],
                found.get("per_step_accepted"),
            )

    def hide(self, reply: Json, added: Collection[str]) -> bool:
        if "return_token_ids" in added:
            for part in (reply, *(reply.get("choices") or ())):
                for key in ("token_ids", "prompt_token_ids"):
                    if key in part:
                        part[key] = None  # as vLLM writes it when it is not asked
            if (choices := reply.get("choices")) and all(map(_says_nothing, choices)):
                return False  # a parser is holding this text back
        return super().hide(reply, added)


class SglangDialect(Dialect):
    _EXTENSIONS = (
        ("return_spec_tokens_details", "spec_tokens_details"),
        ("return_input_ids_in_sglext", "input_ids"),
        ("return_output_ids_in_sglext", "output_ids"),
    )

    def extra_fields(self, body: Mapping[str, Any], chat: bool, token_ids: bool = True) -> Json:
        # A streamed chat refuses return_token_ids.
        wanted = ["return_input_ids_in_sglext", "return_output_ids_in_sglext"]
        wanted = wanted if chat else ["return_token_ids"]
        wanted = [*(wanted if token_ids else ()), "return_spec_tokens_details"]
        return _usage_fields(body) | {name: True for name in wanted if not body.get(name)}

    def read(self, reply: Mapping[str, Any], into: Generated) -> None:
        super().read(reply, into)
        extension = reply.get("sglext") or {}
        into.prompt = into.prompt or extension.get("input_ids")
        for index, tokens in enumerate(extension.get("output_ids") or ()):
            into.choice(index).tokens = list(tokens)
        if isinstance(found := extension.get("spec_tokens_details"), dict):  # a list if n > 1
            into.acceptance = Acceptance(
                found["spec_verify_ct"],
                found["spec_num_proposed_drafts"],
                found["spec_num_correct_drafts"],
            )

    def hide(self, reply: Json, added: Collection[str]) -> bool:
        if "return_token_ids" in added:
            for choice in reply.get("choices") or ():
                choice.pop("token_ids", None)
                choice.pop("prompt_token_ids", None)
        if extension := reply.get("sglext"):
            for asked, key in self._EXTENSIONS:
                if asked in added:
                    extension.pop(key, None)
            if not extension:
                del reply["sglext"]
                return bool(reply.get("choices"))
        return super().hide(reply, added)


def _says_nothing(choice: Json) -> bool:
    return choice.get("delta") == {} and not (choice.get("finish_reason") or choice.get("logprobs"))


def _usage_fields(body: Mapping[str, Any]) -> Json:
    options = body.get("stream_options") or {}
    if not body.get("stream") or not isinstance(options, dict) or options.get("include_usage"):
        return {}
    return {"stream_options": options | {"include_usage": True, "continuous_usage_stats": False}}


DIALECTS: dict[str, Dialect] = {"vllm": VllmDialect(), "sglang": SglangDialect()}
