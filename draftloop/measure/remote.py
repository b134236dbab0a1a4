"""A contestant behind any OpenAI-compatible API."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import openai

from draftloop.errors import UserError
from draftloop.measure.turns import Answer, Case, Turn

_LOOPBACK = "localhost", "127.0.0.1", "::1"


@dataclass(frozen=True)
class Remote:
    client: openai.OpenAI
    model: str
    ours: bool  # it is draftloop, which can also decode plain
    extra: Mapping[str, Any] = field(default_factory=dict)  # for the request's body

    @classmethod
    def at(cls, url: str, model: str | None = None, key: str | None = None) -> "Remote":
        """`url` ends where the API's routes begin. `/v1` is understood if it has no path."""
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or parts.username or parts.query:
            raise UserError(
                "--url: give one such as http://localhost:8000/v1, and any key with --api-key."
            )
        client = openai.OpenAI(
            base_url=url if parts.path.strip("/") else f"{url.rstrip('/')}/v1",
            api_key=key or "-",  # never OPENAI_API_KEY, which is for one host only
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=parts.hostname not in _LOOPBACK),
        )
        with _explained(url):
            owners = {x.id: getattr(x, "owned_by", None) for x in client.models.list().data}
        if not (model := model or next(iter(owners), None)):
            raise UserError(f"{url}: it lists no model. Set bench.model.")
        ours = "draftloop" in owners.values()
        return cls(client, model, ours, {"store": False} if ours else {})

    def plain(self) -> "Remote":
        return replace(self, extra={**self.extra, "speculation": False})

    def __call__(self, cases: Sequence[Case], repeat: int) -> Turn:
        with ThreadPoolExecutor(len(cases)) as pool:
            streams = list(pool.map(partial(self._ask, time.perf_counter()), cases))
        answers = [answer for answer, _ in streams]
        prefilled, end = max(x.first for x in answers), max(x.last for x in answers)
        tokens = sum(_tokens_after(prefilled, *stream) for stream in streams)
        return Turn(answers, end, tokens, end - prefilled)

    def _ask(self, start: float, case: Case) -> tuple[Answer, list[tuple[float, str]]]:
        """Also returns each piece of text, with when it came."""
        pieces = []
        totals: dict[str, Any] = {}
        with _explained(str(self.client.base_url)):
            for chunk in self._chunks(case):
                totals |= {key: chunk[key] for key in ("usage", "speculation") if chunk.get(key)}
                for choice in chunk.get("choices") or ():
                    if (text := _written(choice.get("delta") or {})) or choice.get("finish_reason"):
                        pieces.append((time.perf_counter() - start, text))
        if not pieces or "usage" not in totals:
            raise UserError(f"{self.client.base_url}: its stream ended with no count of tokens.")
        text, steps = (
            "".join(text for _, text in pieces),
            totals.get("speculation", {}).get("steps"),
        )
        return Answer(
            text, totals["usage"]["completion_tokens"], pieces[0][0], pieces[-1][0], steps
        ), pieces

    def _chunks(self, case: Case) -> Iterator[dict[str, Any]]:
        """Read as plain JSON: building the client's objects would take time from a local server."""
        sampling = case.sampling
        options: dict[str, Any] = {
            "messages": case.prompt.messages,
            "temperature": sampling.temperature,
        }
        options |= {"tools": case.prompt.tools} if case.prompt.tools else {}
        options |= {} if sampling.greedy else {"seed": sampling.seed}
        with self.client.chat.completions.with_streaming_response.create(
            model=self.model,
            max_tokens=sampling.max_tokens,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=dict(self.extra),
            **options,
        ) as response:
            for line in response.iter_lines():
                if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                    if error := (chunk := json.loads(data)).get("error"):
                        raise ValueError(error)
                    yield chunk


def _written(delta: dict[str, Any]) -> str:
    calls = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    parts = [delta.get(key) for key in ("reasoning", "reasoning_content", "content")]
    parts += [call.get(key) for call in calls for key in ("name", "arguments")]
    return "".join(filter(None, parts))


def _tokens_after(moment: float, answer: Answer, pieces: list[tuple[float, str]]) -> float:
    """A chunk does not say how many tokens it holds, so they are shared out by characters."""
    later = sum(len(text) for at, text in pieces if at > moment)
    return (answer.tokens - 1) * later / max(1, sum(len(text) for _, text in pieces[1:]))


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a broken stream raises the HTTP library's own errors
        raise UserError(f"{url}: {error.__cause__ or error}") from error
