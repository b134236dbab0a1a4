"""The bodies of `/tokenize` and `/detokenize`."""

from draftloop.errors import RequestError
from draftloop.models.source import Source
from draftloop.models.vision.processor import Processor
from draftloop.serve.body import Body, Options
from draftloop.serve.generation import Tokens
from draftloop.serve.messages import Messages, Templated, Tools, encode_chat


class Tokenize(Options, Templated):
    prompt: str | None = None
    add_special_tokens: bool | None = None  # true for a prompt, and false for messages
    messages: Messages | None = None
    tools: Tools = []

    def encode(self, source: Source, most: int, processor: Processor) -> list[int]:
        if self.messages and self.prompt is None:
            if self.add_special_tokens:
                message = "add_special_tokens: with messages, the chat template adds them."
                raise RequestError(message, "add_special_tokens")
            field = "messages"
            tokens = encode_chat(
                self.messages, self.tools, source, most, self.rendering(), processor
            )
        elif self.prompt is None or self.messages or self.tools:
            raise RequestError("prompt: give either prompt, or messages and any tools.", "prompt")
        else:
            for name, option in Templated.model_fields.items():
                if getattr(self, name) != option.default:
                    raise RequestError(f"{name}: it applies only to messages.", name)
            special = self.add_special_tokens is not False
            field, tokens = "prompt", source.encode(self.prompt, special, most)
        if len(tokens) > most:
            raise RequestError(f"{field}: it has over {most} tokens.", field)
        return tokens


class Detokenize(Body):
    model: str | None = None
    tokens: Tokens

    def decode(self, source: Source, most: int) -> str:
        if len(self.tokens) > most:
            raise RequestError(f"tokens: give at most {most}.", "tokens")
        if not all(0 <= token < source.shape.vocab for token in self.tokens):
            raise RequestError(f"tokens: ids must be from 0 to {source.shape.vocab - 1}.", "tokens")
        return source.decode(self.tokens, skip_special_tokens=False)
