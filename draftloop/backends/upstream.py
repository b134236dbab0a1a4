"""The control client of a vLLM or SGLang server: what it serves, what it drafts with, and swaps."""

import logging
import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Self
from urllib.parse import urlsplit

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from draftloop.backends.replies import DIALECTS, Dialect, Generated, Json
from draftloop.backends.slot import DrafterSlot
from draftloop.config import UPSTREAM_KEY
from draftloop.engine.options import Sampling
from draftloop.errors import RequestError, UserError

log = logging.getLogger(__name__)

_CONNECT_SECONDS, _CONTROL_SECONDS = 5.0, 30.0
SLOW_SECONDS = 900.0  # for an answer or a swap, which wait their turn in a busy server
_QUANTIZED = re.compile(
    r"([-_.](quantized|dynamic|static|block|kv|bnb|awq|gptq|(nv|mx)?fp[48]|int[48]|[48]bit"
    r"|w\d+a\d+))+$"
)
_SNAPSHOT = re.compile(r"models--[^/]+?--([^/]+)/snapshots/")


class UpstreamError(UserError):
    """A server cannot be used. The message names it, the cause and the remedy."""

    def __init__(self, url: str, problem: str) -> None:
        super().__init__(url, problem)
        self.url = url

    def __str__(self) -> str:
        return " ".join(self.args)


class Unreachable(UpstreamError):
    """It is down, starting or overloaded, and may answer later."""


class WrongKey(UpstreamError):
    """It refuses the key, or the lack of one."""


class WrongModel(UpstreamError):
    """It serves another model than the target."""


class NoPlugin(UpstreamError):
    """It offers no way to see or swap its drafter."""


class NoDrafter(UpstreamError):
    """It was started with no drafter that can be swapped."""


class WrongShape(UpstreamError):
    """It was started with a drafter of another shape than the one to load."""


class SwapFailed(UpstreamError):
    """A swap was refused or failed."""


@dataclass(frozen=True)
class Served:
    model: str  # what requests must call it
    root: str  # the hub name or folder that it was loaded from
    context: int | None


@dataclass(frozen=True)
class Counters:
    """A server's totals since it started."""

    drafts: int  # a request's steps that verified drafts
    draft_tokens: int
    accepted: int
    requests: int  # that have finished
    started: float | None  # a server with several API processes does not say

    @property
    def tokens_per_step(self) -> float | None:
        return 1 + self.accepted / self.drafts if self.drafts else None

    def since(self, earlier: "Counters") -> "Counters | None":
        """What has been added since then, or None if the server has restarted."""
        names = "drafts", "draft_tokens", "accepted", "requests"
        added = {name: getattr(self, name) - getattr(earlier, name) for name in names}
        restarted = self.started != earlier.started or min(added.values()) < 0
        return None if restarted else replace(self, **added)


class Connection:
    """HTTP to one server and no other: it follows no redirect and uses no proxy."""

    def __init__(self, url: str, key: str | None) -> None:
        if key and not re.fullmatch(r"[!-~]+", key):
            raise UserError(f"{UPSTREAM_KEY} may hold only printable ASCII, with no spaces.")
        try:
            _ = urlsplit(url).port, httpx2.URL(url)  # a port above 65535 would wrap to another
        except (ValueError, httpx2.InvalidURL):
            raise UpstreamError(url, "is not an address. Write it as http://host:port.") from None
        self.url, self._key = url.rstrip("/"), key
        self._client = httpx2.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            follow_redirects=False,
            # A transport of its own ignores HTTP_PROXY, and still reads SSL_CERT_FILE.
            transport=httpx2.HTTPTransport(limits=httpx2.Limits(keepalive_expiry=2)),
        )

    def close(self) -> None:
        self._client.close()

    def call(
        self,
        method: str,
        path: str,
        expect: Collection[int] = (),
        seconds: float = _CONTROL_SECONDS,
        **options: Any,
    ) -> httpx2.Response:
        """Send a request. Any status but 200 and those in `expect` raises."""
        timeout = httpx2.Timeout(seconds, connect=_CONNECT_SECONDS)
        try:
            response = self._client.request(method, self.url + path, timeout=timeout, **options)
        except httpx2.HTTPError as error:
            cause = error if isinstance(error, httpx2.ConnectError) else type(error).__name__
            raise Unreachable(
                self.url,
                f"does not answer ({cause}). Check that it is running, and that this is its URL.",
            ) from None
        status = response.status_code
        if status == 200 or status in expect:
            return response
        if 300 <= status < 400:
            raise UpstreamError(
                self.url, f"redirects {path}, and redirects are not followed. Give its own URL."
            )
        if status in (401, 403):
            problem = f"refuses the key in {UPSTREAM_KEY}" if self._key else "needs a key"
            raise WrongKey(self.url, f"{problem}. Set {UPSTREAM_KEY} to its API key.")
        if status >= 500 or status == 429:
            raise Unreachable(self.url, f"answers {path} with status {status}. See its log.")
        raise UpstreamError(
            self.url,
            f"answers {path} with status {status}. Give the root URL of a vLLM or SGLang server.",
        )

    def json(self, response: httpx2.Response) -> Json:
        try:
            if isinstance(found := response.json(), dict):
                return found
        except ValueError:
            pass
        raise UpstreamError(
            self.url,
            f"answers {response.url.path} with something other than a JSON object. Give the root "
            "URL of a vLLM or SGLang server.",
        )

    def reason(self, response: httpx2.Response) -> str:
        """The server's own words for a refusal."""
        try:
            found = response.json()
            found = found.get("error") or found
            text = str(found["message"] if isinstance(found, dict) else found)
        except (ValueError, KeyError, AttributeError):
            text = f"status {response.status_code}"
        return (text.replace(self._key, "<key>") if self._key else text)[:600].rstrip(".")


class Upstream(ABC):
    """One server. Calls block, and any thread may make them."""

    engine: ClassVar[str]  # vllm or sglang
    title: ClassVar[str]
    tested: ClassVar[str]  # the release series that this client was written against

    def __init__(self, connection: Connection) -> None:
        self.http, self.url = connection, connection.url
        self._served: Served | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.http.close()

    @property
    def dialect(self) -> Dialect:
        return DIALECTS[self.engine]

    @abstractmethod
    def version(self) -> str:
        """The engine's release."""

    @abstractmethod
    def drafter(self) -> DrafterSlot:
        """What it drafts with now. Raises NoPlugin or NoDrafter."""

    @abstractmethod
    def counters(self) -> Counters:
        """Its acceptance so far, from /metrics."""

    @abstractmethod
    def _swap(self, slot: DrafterSlot, folder: Path, label: str, reset_cache: bool) -> None:
        """Load an export that fits the slot."""

    def models(self) -> list[Served]:
        """The names that it serves its model under. LoRA adapters are left out."""
        return [
            Served(card["id"], card.get("root") or card["id"], card.get("max_model_len"))
            for card in _model_cards(self.http)
            if not card.get("parent")
        ]

    def check(self, target: str) -> Served:
        """Make sure that it serves the target or a quantized copy. Warns of an untested release."""
        models = self.models()
        found = [x for x in models if x.model == target] or [
            x for x in models if _base_name(target) in (_base_name(x.model), _base_name(x.root))
        ]
        if not found:
            raise WrongModel(
                self.url,
                f"serves {', '.join(x.model for x in models)}, and the target is {target}. Pass "
                "that model as --target. If they are the same model, add the target's name to "
                "the server's --served-model-name.",
            )
        if not self._is_tested(version := self.version()):
            log.warning(
                "%s runs %s %s, and draftloop is written for %s. If a call fails, use that one.",
                *(self.url, self.title, version, self.tested),
            )
        self._served = found[0]
        return found[0]

    def load(self, folder: Path, label: str, reset_cache: bool = False) -> None:
        """Swap an export in, in place. After a failure the old drafter is still serving.

        Cached prefixes keep the old drafter's KV, which misleads a drafter that did not descend
        from it. `reset_cache` drops them, and so does the first swap after a server's start.
        """
        slot = self.drafter()
        differences = slot.differences(DrafterSlot.of_export(folder, slot.draft_tokens))
        if reasons := list(islice(differences, 3)):
            raise WrongShape(
                self.url,
                f"was started with a drafter of another shape than {label}: {'; '.join(reasons)}. "
                "Restart it with that version's export, or train a version for this server.",
            )
        self._swap(slot, folder, label, reset_cache or slot.label is None)

    def complete(self, prompt: Sequence[int], sampling: Sampling) -> list[int]:
        """The answer's tokens, with the one that ended it. A refused prompt raises RequestError."""
        served = self._model()
        room = served.context and served.context - len(prompt)
        if room is not None and room < 1:
            raise RequestError(
                f"The prompt's {len(prompt)} tokens fill the context of {self.url}.", "prompt"
            )
        limits = [limit for limit in (sampling.max_tokens, room) if limit is not None]
        body = _sampling_fields(sampling) | {
            "prompt": list(prompt),
            "max_tokens": min(limits, default=None),
            "return_token_ids": True,
        }
        self.dialect.read(self.completion(body), generated := Generated())
        if (text := generated.text()) is None:
            raise UpstreamError(self.url, f"returns no token ids. Use {self.title} {self.tested}.")
        if (ending := generated.choices[0].finish_reason) not in ("stop", "length"):
            raise Unreachable(self.url, f"broke off an answer ({ending}). See its log.")
        return text[1]

    def completion(self, body: Mapping[str, Any]) -> Json:
        """Post a request to /v1/completions, naming the model, and return the whole reply."""
        body = {"model": self._model().model, **body}
        response = self.http.call("POST", "/v1/completions", (400,), SLOW_SECONDS, json=body)
        if response.status_code == 400:  # the reason may quote the prompt
            raise RequestError(f"{self.url} refuses a request: {self.http.reason(response)}.")
        return self.http.json(response)

    def _model(self) -> Served:
        self._served = self._served or self.models()[0]
        return self._served

    def _is_tested(self, version: str) -> bool:
        return version.split(".")[:2] == self.tested.split(".")[:2]

    def _metrics(self, remedy: str) -> dict[str, float]:
        """Each series in /metrics, summed over its labels."""
        response = self.http.call("GET", "/metrics", (404,))
        totals = defaultdict[str, float](float)
        try:
            for family in text_string_to_metric_families(response.text):
                for sample in family.samples:
                    totals[sample.name] += sample.value
        except ValueError:
            totals.clear()
        if not any(name.startswith(f"{self.engine}:") for name in totals):
            raise UpstreamError(self.url, f"publishes no statistics at /metrics. {remedy}.")
        return totals


def connect(url: str, key: str | None = None) -> Upstream:
    """The client for whichever engine answers there. The key defaults to the variable's."""
    from draftloop.backends.sglang import Sglang
    from draftloop.backends.vllm import Vllm

    connection = Connection(url, key or upstream_key())
    try:
        owner = _model_cards(connection)[0].get("owned_by")
        for client in (Vllm, Sglang):
            if owner == client.engine:
                return client(connection)
        raise UpstreamError(
            connection.url,
            "is neither vLLM nor SGLang. Give each server's own URL, and not a gateway's.",
        )
    except BaseException:
        connection.close()
        raise


def upstream_key() -> str | None:
    return os.environ.get(UPSTREAM_KEY, "").strip() or None


def _model_cards(connection: Connection) -> list[Json]:
    cards = connection.json(connection.call("GET", "/v1/models")).get("data")
    if cards and isinstance(cards, list) and all(isinstance(x, dict) and "id" in x for x in cards):
        return cards
    raise UpstreamError(
        connection.url, "lists no model at /v1/models. Give the URL of a vLLM or SGLang server."
    )


def _base_name(model: str) -> str:
    """A model's name without its owner, its folder, or a suffix that names a quantization."""
    cached = _SNAPSHOT.search(model)
    name = cached[1] if cached else model.rstrip("/").rpartition("/")[2]
    return _QUANTIZED.sub("", name.lower()).removeprefix("meta-")


def _sampling_fields(sampling: Sampling) -> Json:
    """Every option is stated, or the server would fill in its model's defaults."""
    names = (
        *("min_tokens", "min_p", "seed", "ignore_eos", "stop", "stop_token_ids"),
        *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    )
    return {name: getattr(sampling, name) for name in names} | {
        "temperature": 0.0 if sampling.greedy else sampling.temperature,
        "top_p": sampling.top_p or 1.0,
        "top_k": sampling.top_k or -1,
        "logit_bias": sampling.logit_bias or None,
    }
