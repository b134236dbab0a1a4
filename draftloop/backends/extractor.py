"""Hidden states from a vLLM that runs the method `extract_hidden_states`.

It writes each prompt's hidden states to a file in a folder that both sides can reach, and answers
with the file's path. A file also holds the prompt, so it is deleted as soon as it is read.
"""

import fcntl
import json
import logging
import os
import re
import shlex
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from draftloop.backends.pool import Pool, concurrently
from draftloop.backends.replies import Json
from draftloop.backends.upstream import SLOW_SECONDS, Unreachable, Upstream, UpstreamError
from draftloop.drafters.base import Sample
from draftloop.models.architectures import VLLM_UNTAPPED
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.models.vision.prompts import check_images

log = logging.getLogger(__name__)

APPEAR_SECONDS = 10.0  # that a new file may take to show on a network file system
_AT_ONCE = 8
_FOLDER = "/dev/shm/draftloop"
_LAYERS = re.compile(r"layers((?:-\d+)+)")  # a served name, since vLLM has no way to report them
_FILE = re.compile(r"cmpl-(draftloop-[0-9a-f]{32})-0(-[0-9a-f]{8})?\.safetensors")
_PROBE = "The ferry left the harbour at dawn, and by noon the"
_PROBED_TOKENS = 20  # vLLM's default --max-logprobs


def start_command(source: Source, taps: Sequence[int]) -> str:
    """The command that starts an extractor of these taps, and of the last layer's output."""
    layers = sorted({*taps, source.shape.layers})
    extraction = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layers}},
    }
    connector = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": _FOLDER},
    }
    words = [
        *("vllm", "serve", source.name),
        *(("--revision", source.revision) if source.revision else ()),
        *(("--model-impl", "transformers") if source.architecture in VLLM_UNTAPPED else ()),
        *("--host", "127.0.0.1", "--port", "8100", "--no-enable-prefix-caching"),
        *("--served-model-name", source.name, "-".join(map(str, ["layers", *layers]))),
        *("--speculative-config", json.dumps(extraction)),
        *("--kv-transfer-config", json.dumps(connector)),
    ]
    return f"mkdir -p -m 700 {_FOLDER} && {shlex.join(words)}"


class Extractor:
    """Makes training samples from an extracting vLLM's hidden states. Any thread may call."""

    def __init__(self, url: str, target: Target, taps: Sequence[int]) -> None:
        """Check with a text of our own that it gives these taps, before it sees a user's."""
        self._url, self._target, self._taps = url, target, tuple(taps)
        self._pool = Pool([url], target.source.name)
        self.context = self._pool.context(target.shape.context)
        try:
            probe = target.source.encode(_PROBE)
            options = {"logprobs": _PROBED_TOKENS, "return_tokens_as_token_ids": True}
            states, reply = self._pool.call(lambda client: self._extract(client, probe, options))
            layers = self._layers(states.shape[1])
            self._columns = [layers.index(tap) for tap in taps]
            self._check_last_layer(states[-1:, -1], reply["choices"][0]["logprobs"])
            _delete_abandoned(Path(reply["kv_transfer_params"]["hidden_states_path"]).parent)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._pool.close()

    def sample(self, text: list[int], prompt_length: int) -> Sample:
        target = self._target
        check_images(text[:prompt_length], target.source.image_token)  # it is sent only tokens
        states, _ = self._pool.call(lambda client: self._extract(client, text[:-1], {}))
        hidden = target.normed(states[prompt_length - 1 :, -1])
        taps = states[:, self._columns].bfloat16()
        if target.shape.layers in self._taps and not target.source.native:
            taps[:, -1] = target.normed(states[:, -1])  # as transformers gives that boundary
        return Sample(text, prompt_length, taps, hidden.bfloat16())

    def samples(self, texts: Iterable[tuple[list[int], int]]) -> Iterator[Sample]:
        return concurrently(lambda text: self.sample(*text), texts, _AT_ONCE)

    def _extract(self, client: Upstream, tokens: list[int], options: Json) -> tuple[Tensor, Json]:
        """The hidden states of `tokens`, [tokens, layers, hidden], and the server's reply."""
        name = f"draftloop-{uuid.uuid4().hex}"
        # A salt that no other request has keeps the prefix cache from skipping any position.
        body = {"prompt": tokens, "max_tokens": 1, "request_id": name, "cache_salt": name}
        reply = client.completion(body | {"temperature": 0} | options)
        stated = (reply.get("kv_transfer_params") or {}).get("hidden_states_path")
        if not isinstance(stated, str):
            raise self._unsuited("does not extract hidden states")
        path = Path(stated)
        if not (path.is_absolute() and (own := _FILE.fullmatch(path.name)) and own[1] == name):
            raise self._unsuited("names a file that is not this request's, which is left alone")
        tensors = self._take(path)
        states, hidden = tensors.get("hidden_states"), self._target.shape.hidden
        if states is None or tensors.get("token_ids", torch.empty(0)).tolist() != tokens:
            raise self._unsuited("wrote something other than the prompt's hidden states")
        if states.dim() != 3 or (len(states), states.shape[2]) != (len(tokens), hidden):
            size = f"[{len(tokens)}, layers, {hidden}]"
            raise self._unsuited(f"wrote hidden states of shape {list(states.shape)}, not {size}")
        if not states.isfinite().all():
            raise UpstreamError(
                self._url,
                f"wrote states that overflow {states.dtype}. Start it with --dtype bfloat16.",
            )
        return states, reply

    def _take(self, path: Path) -> dict[str, Tensor]:
        """Read a file once it is whole, and delete it. vLLM holds its lock until then."""
        lock = _lock_of(path)
        try:
            with _open_when_there(lock) as held:
                try:
                    _when(lambda: fcntl.flock(held, fcntl.LOCK_SH | fcntl.LOCK_NB), SLOW_SECONDS)
                    with _open_when_there(path) as file:
                        return load(file.read())
                except (BlockingIOError, FileNotFoundError, SafetensorError):
                    raise Unreachable(
                        self._url, f"did not finish writing to {path.parent}, which may be full."
                    ) from None
                finally:
                    path.unlink(missing_ok=True)
                    lock.unlink(missing_ok=True)
        except OSError as error:
            raise UpstreamError(
                self._url,
                f"writes hidden states to {path.parent}, where {os.uname().nodename} cannot read "
                f"and delete them ({error.strerror}). Its shared_storage_path must be the same "
                "folder on every node, and belong to one user. Leave use_synchronization_lock on.",
            ) from None

    def _layers(self, count: int) -> list[int]:
        """The ids of the `count` layers that it extracts, if they include all that are needed."""
        needed = sorted({*self._taps, self._target.shape.layers})
        names = (served.model for served in self._pool.clients[0].models())
        named = next(filter(None, map(_LAYERS.fullmatch, names)), None)
        layers = sorted(set(map(int, named[1][1:].split("-")))) if named else needed
        if len(layers) != count:
            source = f"its name is {named[0]}" if named else f"the drafter needs {needed}"
            raise self._unsuited(f"extracts {count} layers, and {source}")
        if not set(needed) <= set(layers):
            raise self._unsuited(f"extracts the layers {layers}, and the drafter needs {needed}")
        if not named:
            log.warning(
                "%s does not say which layers it extracts, so they are taken to be %s. To state "
                "them, add %s to its --served-model-name.",
                *(self._url, needed, "-".join(map(str, ["layers", *needed]))),
            )
        return layers

    def _check_last_layer(self, state: Tensor, logprobs: Any) -> None:
        """Our final norm and head must turn the last state into the server's own logprobs."""
        [top] = logprobs["top_logprobs"]
        tokens = torch.tensor([int(token.removeprefix("token_id:")) for token in top])
        theirs = torch.tensor([*top.values()])
        ours = self._target.logits(self._target.normed(state).to(self._target.device), tokens)
        # Loose enough for logits in bfloat16, and for a quantized copy of the head.
        if not (ours[0].cpu() - theirs).std() <= 0.1 + 0.1 * theirs.std():
            raise self._unsuited(
                "gives logprobs that do not follow from its last hidden states, so it serves other "
                f"weights or its last layer id is not {self._target.shape.layers}"
            )

    def _unsuited(self, problem: str) -> UpstreamError:
        command = start_command(self._target.source, self._taps)
        return UpstreamError(self._url, f"{problem}. Start an extractor with:\n  {command}")


def _lock_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


def _open_when_there(path: Path) -> BinaryIO:
    """Open a file, but never through a link."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    return os.fdopen(_when(lambda: os.open(path, flags), APPEAR_SECONDS), "rb")


def _when(attempt: Callable[[], Any], seconds: float) -> Any:
    """Repeat `attempt` while its file is missing or locked, for at most that long."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError, BlockingIOError):
            return attempt()
        time.sleep(0.005)
    return attempt()


def _delete_abandoned(folder: Path) -> None:
    """Delete what was written for our requests that a killed run never read."""
    for path in folder.glob("cmpl-draftloop-*"):
        with suppress(OSError):
            old = time.time() - path.lstat().st_mtime > SLOW_SECONDS
            if old and _FILE.fullmatch(path.name.removesuffix(".lock")):
                path.unlink()
