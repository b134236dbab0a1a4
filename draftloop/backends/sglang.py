"""SGLang, through its own weight update calls. Written from the source of 1.0.1.

Those calls check nothing, and a tensor that does not fit raises inside the scheduler. So all
checks are made here, against the folder that the server started from. What SGLang does limits
what can be swapped:

- It copies the draft vocabulary at its start, so `d2t` must stay the same, and is not sent.
- Its DFlash keeps a fused copy of the KV weights, which an update leaves stale.
- Its drafter's embedding is the target's own tensor, and so can its head be. Neither is sent.
"""

import base64
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import safe_open

from draftloop.backends.replies import Json
from draftloop.backends.slot import (
    EMBEDDING,
    HEAD,
    WEIGHTS,
    DrafterSlot,
    draft_vocabulary,
    plain_name,
)
from draftloop.backends.upstream import (
    SLOW_SECONDS,
    Counters,
    NoDrafter,
    NoPlugin,
    SwapFailed,
    Upstream,
    UpstreamError,
    WrongKey,
    WrongShape,
)
from draftloop.config import UPSTREAM_KEY

_LABEL = "draftloop:"  # SGLang keeps it for us, as its weight_version
_DRAFT_ONLY = {"selector": "draft"}  # the default would also load the tensors into the target


class Sglang(Upstream):
    engine, title, tested = "sglang", "SGLang", "1.0.1"

    def version(self) -> str:
        return str(self._get("/server_info").get("version"))

    def drafter(self) -> DrafterSlot:
        settings = self._get("/server_info")
        folder = self._first_drafter(settings)
        slot = DrafterSlot.of_export(folder, settings["speculative_num_steps"])
        own_head = slot.config.get("draft_vocab_size") and HEAD in slot.tensors
        if not own_head or slot.config.get("tie_word_embeddings"):
            raise NoDrafter(
                self.url,
                "has a drafter whose head is one of the target's tensors. Start it with an export "
                "of `draftloop export --format sglang`.",
            )
        version = str(self._get("/model_info").get("weight_version"))
        return replace(
            slot,
            tensors={name: shape for name, shape in slot.tensors.items() if name != EMBEDDING},
            shared=(EMBEDDING,),
            label=version.removeprefix(_LABEL) if version.startswith(_LABEL) else None,
            tokens=draft_vocabulary(folder),
            engine="sglang",
        )

    def counters(self) -> Counters:
        """SGLang counts no accepted drafts, so they are the tokens that no pass accounts for."""
        totals = self._metrics("Start it with --enable-metrics")
        steps = int(totals["sglang:spec_verify_calls_total"])
        requests = int(totals["sglang:num_requests_total"])
        generated = int(totals["sglang:generation_tokens_total"])
        chain = self._get("/server_info").get("speculative_num_draft_tokens") or 1
        return Counters(
            drafts=steps,
            draft_tokens=steps * (chain - 1),
            accepted=max(0, generated - requests - steps) if steps else 0,
            requests=requests,
            started=totals.get("process_start_time_seconds"),
        )

    def _first_drafter(self, settings: Json) -> Path:
        """The folder that it started from, if its drafter can be swapped safely."""
        if not self._is_tested(version := str(settings.get("version"))):
            raise NoPlugin(
                self.url,
                f"runs SGLang {version}, which might load a drafter's weights into the target. "
                f"Drafters are swapped only in SGLang {self.tested.rpartition('.')[0]}.",
            )
        if (algorithm := settings.get("speculative_algorithm")) != "EAGLE3":
            raise NoDrafter(
                self.url,
                f"drafts with {algorithm or 'nothing'}, and SGLang can swap only EAGLE3 in place. "
                "Start it with the command that `draftloop export --format sglang` prints.",
            )
        if (settings.get("dp_size") or 1) > 1:
            raise NoPlugin(
                self.url,
                "is data parallel, and then SGLang takes no weights. Run each replica as a "
                "server of its own.",
            )
        folder = Path(settings.get("speculative_draft_model_path") or "")
        if not (folder.is_absolute() and (folder / WEIGHTS).is_file()):
            raise NoPlugin(
                self.url,
                f"does not tell its drafter's shape, and {folder / WEIGHTS}, which it started "
                "from, is not on this machine. Give it an absolute --speculative-draft-model-path, "
                "and put a copy at the same path here.",
            )
        return folder

    def _swap(self, slot: DrafterSlot, folder: Path, label: str, reset_cache: bool) -> None:
        if draft_vocabulary(folder) != slot.tokens:
            raise WrongShape(
                self.url,
                f"was started with another draft vocabulary than that of {label}, and SGLang "
                "cannot change it. Restart it with that version's export.",
            )
        settings = self._get("/server_info")
        ranks = (settings.get("tp_size") or 1) * (settings.get("pp_size") or 1)
        payload = self._serialised(slot, folder, label)
        # A swap that was interrupted leaves its session open, and that blocks all others.
        self.http.call("POST", "/end_weight_update", (400, 401, 403), json={})
        self._update("/begin_weight_update", label, _DRAFT_ONLY)
        try:
            update = _DRAFT_ONLY | {
                "serialized_named_tensors": [payload] * ranks,
                "weight_version": _LABEL + label,
                "flush_cache": False,  # or a busy server would report a good swap as failed
            }
            self._update("/update_weights_from_tensor", label, update)
        finally:
            self._update("/end_weight_update", label, {})
        if reset_cache:
            self.http.call("POST", "/flush_cache", (400,))  # it refuses while requests run

    def _serialised(self, slot: DrafterSlot, folder: Path, label: str) -> str:
        """The tensors by value, in the only form that SGLang takes."""
        tensors = []
        with safe_open(folder / WEIGHTS, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if plain_name(name) in slot.tensors and name != "d2t":
                    tensor = file.get_tensor(name).clone()  # or the whole file would be pickled
                    if not tensor.isfinite().all():
                        raise SwapFailed(
                            self.url, f"was not sent {label}, whose {name} is not finite."
                        )
                    tensors.append((name, tensor))
        return base64.b64encode(pickle.dumps(tensors)).decode()

    def _update(self, path: str, label: str, body: dict[str, Any]) -> None:
        try:
            response = self.http.call("POST", path, (400,), SLOW_SECONDS, json=body)
        except WrongKey:
            raise WrongKey(
                self.url,
                f"takes weights only with its admin key. Start it with --admin-api-key, and set "
                f"that, any --api-key and {UPSTREAM_KEY} to the same key.",
            ) from None
        if response.status_code != 200:
            raise SwapFailed(self.url, f"did not load {label}: {self.http.reason(response)}.")

    def _get(self, path: str) -> Json:
        response = self.http.call("GET", path, (404,))
        if response.status_code == 404:
            raise UpstreamError(self.url, f"has no {path}. Use SGLang {self.tested}.")
        return self.http.json(response)
