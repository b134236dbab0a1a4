"""vLLM. Its drafter is seen and swapped through the route that `plugin/` adds."""

import hashlib
from pathlib import Path

from draftloop.backends.slot import WEIGHTS, DrafterSlot
from draftloop.backends.upstream import (
    SLOW_SECONDS,
    Counters,
    NoDrafter,
    NoPlugin,
    SwapFailed,
    Unreachable,
    Upstream,
    WrongKey,
)

DRAFTER_PATH = "/v1/draftloop/drafter"
_PROTOCOL = 1
_INSTALL = (
    "In vLLM's environment, run `pip install ./plugin` from draftloop's repository, and restart "
    "vLLM with VLLM_PLUGINS=draftloop."
)


class Vllm(Upstream):
    engine, title, tested = "vllm", "vLLM", "0.36.0"

    def version(self) -> str:
        response = self.http.call("GET", "/version", (404,))
        if response.status_code == 404:  # an ingress may pass on only /v1
            return "of an unknown version"
        return str(self.http.json(response).get("version"))

    def drafter(self) -> DrafterSlot:
        response = self.http.call("GET", DRAFTER_PATH, (403, 404, 409))
        if response.status_code == 403:
            raise WrongKey(self.url, f"keeps its drafter closed: {self.http.reason(response)}.")
        if response.status_code == 404:
            raise NoPlugin(self.url, f"lacks draftloop's plugin. {_INSTALL}")
        if response.status_code == 409:
            raise NoDrafter(self.url, f"has no drafter to swap: {self.http.reason(response)}.")
        found = self.http.json(response)
        if found.get("protocol") != _PROTOCOL:
            raise NoPlugin(self.url, f"has the plugin of another release of draftloop. {_INSTALL}")
        return DrafterSlot(
            method=found["method"],
            draft_tokens=found["draft_tokens"],
            taps=tuple(found["taps"]),
            vocab_size=found["vocab_size"],
            config=found["config"],
            tensors={name: tuple(shape) for name, shape in found["tensors"].items()},
            shared=tuple(found["shared"]),
            label=found["label"],
        )

    def counters(self) -> Counters:
        totals = self._metrics("Start it without --disable-log-stats")
        return Counters(
            drafts=int(totals["vllm:spec_decode_num_drafts_total"]),
            draft_tokens=int(totals["vllm:spec_decode_num_draft_tokens_total"]),
            accepted=int(totals["vllm:spec_decode_num_accepted_tokens_total"]),
            requests=int(totals["vllm:request_success_total"]),
            started=totals.get("process_start_time_seconds"),
        )

    def _swap(self, slot: DrafterSlot, folder: Path, label: str, reset_cache: bool) -> None:
        with (folder / WEIGHTS).open("rb") as weights:
            digest = hashlib.file_digest(weights, "sha256").hexdigest()
            weights.seek(0)
            try:
                response = self.http.call(
                    "PUT",
                    DRAFTER_PATH,
                    (400, 403, 409, 413, 500, 503),
                    SLOW_SECONDS,
                    params={"label": label, "sha256": digest, "reset_prefix_cache": reset_cache},
                    headers={"Content-Type": "application/octet-stream"},
                    content=weights,
                )
            except Unreachable:
                if self.drafter().label == label:  # only the reply was lost
                    return
                raise
        if response.status_code != 200:
            raise SwapFailed(self.url, f"did not load {label}: {self.http.reason(response)}.")
