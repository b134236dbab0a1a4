"""A system under test behind any OpenAI-compatible API."""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from urllib.parse import SplitResult, urlsplit

import openai

from draftloop.bench.interleave import Answer, BatchResult, Case
from draftloop.chat.messages import as_openai
from draftloop.errors import UserError

_LOOPBACK = "localhost", "127.0.0.1", "::1"


@dataclass(frozen=True)
class Remote:
    """A server, asked over plain HTTP. The `openai` client would send headers from the environment
    to any host, and building its objects would take time from a server on the same cores."""

    url: str
    http: Any
    model: str
    ours: bool  # it is draftloop, which can also decode plain
    extra: Mapping[str, Any] = field(default_factory=dict)  # for the request's body

    @classmethod
    def at(cls, url: str, model: str | None = None, key: str | None = None) -> "Remote":
        """Connect to the API's base `url`. One with no path gets `/v1`."""
        parts = address(url)
        if key and not re.fullmatch(r"[!-~]+", key):  # the HTTP library's refusal would quote it
            raise UserError("--api-key: it holds a space, a line break or a non-ASCII character.")
        with _explained(url):
            http = openai.DefaultHttpxClient(
                base_url=url if parts.path.strip("/") else f"{url.rstrip('/')}/v1",
                headers={"Authorization": f"Bearer {key}"} if key else {},
                trust_env=parts.hostname not in _LOOPBACK,
            )
            owners = {
                x["id"]: x.get("owned_by") for x in _accepted(http.get("models")).json()["data"]
            }
        if not (model := model or next(iter(owners), None)):
            raise UserError(f"{url}: it lists no model. Set bench.model.")
        ours = "draftloop" in owners.values()
        return cls(url, http, model, ours, {"store": False} if ours else {})

    def plain(self) -> "Remote":
        return replace(self, extra={**self.extra, "speculation": False})

    def __call__(self, cases: Sequence[Case], repeat: int) -> BatchResult:
        with ThreadPoolExecutor(len(cases)) as pool:
            streams = list(pool.map(partial(self._ask, time.perf_counter()), cases))
        answers = [answer for answer, _ in streams]
        prefilled, end = max(x.first for x in answers), max(x.last for x in answers)
        tokens = sum(_tokens_after(prefilled, *stream) for stream in streams)
        return BatchResult(answers, end, tokens, end - prefilled)

    def body(self, case: Case) -> dict[str, Any]:
        prompt, sampling = case.prompt, case.sampling
        body = {"model": self.model, "messages": as_openai(prompt.messages), **self.extra}
        body |= {"max_tokens": sampling.max_tokens, "temperature": sampling.temperature}
        body |= {"tools": prompt.tools} if prompt.tools else {}
        body |= {"chat_template_kwargs": prompt.variables} if prompt.variables else {}
        return body | ({} if sampling.greedy else {"seed": sampling.seed})

    def _ask(self, start: float, case: Case) -> tuple[Answer, list[tuple[float, str]]]:
        """Stream one answer. Returns it, and each piece of its text with the time it arrived."""
        pieces = []
        totals: dict[str, Any] = {}
        with _explained(self.url):
            for chunk in self._chunks(case):
                totals |= {key: chunk[key] for key in ("usage", "speculation") if chunk.get(key)}
                for choice in chunk.get("choices") or ():
                    if (text := _written(choice.get("delta") or {})) or choice.get("finish_reason"):
                        pieces.append((time.perf_counter() - start, text))
        usage, speculation = totals.get("usage", {}), totals.get("speculation", {})
        if not pieces or not usage.get("completion_tokens"):
            raise UserError(f"{self.url}: its stream ended with no count of tokens.")
        reused = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        answer = Answer(
            text="".join(text for _, text in pieces),
            tokens=usage["completion_tokens"],
            first=pieces[0][0],
            last=pieces[-1][0],
            steps=speculation.get("steps"),
            version=speculation.get("version"),
            reused=None if reused is None else reused / max(1, usage.get("prompt_tokens", 0)),
        )
        return answer, pieces

    def _chunks(self, case: Case) -> Iterator[dict[str, Any]]:
        body = self.body(case) | {"stream": True, "stream_options": {"include_usage": True}}
        with self.http.stream("POST", "chat/completions", json=body) as response:
            for line in _accepted(response).iter_lines():
                if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                    if error := (chunk := json.loads(data)).get("error"):
                        raise ValueError(error)
                    yield chunk


def address(url: str) -> SplitResult:
    """Parse a server's URL. It is printed and logged, so it may hold no secret."""
    with suppress(ValueError):
        parts = urlsplit(url)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if whole and "@" not in parts.netloc and not parts.query:
            return parts
    raise UserError("--url: give one such as http://localhost:8000/v1, and any key with --api-key.")


def _accepted(response: Any) -> Any:
    if not response.is_success:
        raise ValueError(
            f"it answered {response.status_code}: {response.read()[:300].decode(errors='replace')}"
        )
    return response


def _written(delta: dict[str, Any]) -> str:
    calls = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    parts = [delta.get(key) for key in ("reasoning", "reasoning_content", "content")]
    parts += [call.get(key) for call in calls for key in ("name", "arguments")]
    return "".join(filter(None, parts))


def _tokens_after(moment: float, answer: Answer, pieces: list[tuple[float, str]]) -> float:
    """Estimate from characters the tokens after `moment`, since chunks carry no token counts."""
    later = sum(len(text) for at, text in pieces if at > moment)
    return answer.tokens * later / max(1, len(answer.text))


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the network's, or an answer that is not the API's
        raise UserError(f"{url}: {str(error) or type(error).__name__}") from error
