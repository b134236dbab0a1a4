"""One worker's draft model, and the swap of its weights.

Weights are written where they are, so CUDA graphs stay valid.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

from draftloop_vllm.checks import Refusal, Slot, parse
from draftloop_vllm.shapes import checkpoint_shapes

log = logging.getLogger("vllm.draftloop")

_METHODS = "eagle3", "dflash"
_SHAREABLE = {"embed_tokens.weight": "model.embed_tokens", "lm_head.weight": "lm_head"}
_COPY_TOLERANCE = 0.1  # the relative error of a rounded or quantized copy is well below this
_COMPARED_ROWS = 1024


class RunningDrafter:
    def __init__(self, worker: Any) -> None:
        self._worker, self._settings = worker, worker.vllm_config.speculative_config
        self._check_swappable()
        self._model = worker.get_draft_model()
        self._shared = self._shared_modules()
        draft, target = self._settings.draft_model_config, worker.vllm_config.model_config
        with self._alone():
            tensors = checkpoint_shapes(self._model)
        taps = get_eagle3_aux_layers_from_config(self._settings)
        whole = [target.get_vocab_size(), draft.hf_config.hidden_size]
        self.slot = Slot(
            method=self._settings.method,
            draft_tokens=self._settings.num_speculative_tokens,
            taps=list(taps or worker.get_model().get_eagle3_default_aux_hidden_state_layers()),
            vocab_size=self._model.config.draft_vocab_size,
            target_vocab_size=target.get_vocab_size(),
            dtype=str(draft.dtype).removeprefix("torch."),
            config=_stated_config(draft),
            tensors=tensors,
            shared=dict.fromkeys(self._shared, whole),
        )

    def swap(self, body: bytes, label: str) -> None:
        """Load a checked upload on all tensor-parallel ranks, or on none.

        Ranks that held different weights would draft different tokens, and corrupt the text.
        """
        with torch.no_grad(), set_current_vllm_config(self._worker.vllm_config), self._alone():
            with _on_all_ranks():
                tensors = parse(body)
                self._check_copies(tensors)
                old = {name: x.to("cpu", copy=True) for name, x in self._model.named_parameters()}
            try:
                with _on_all_ranks():
                    self._load({name: tensors[name] for name in self.slot.tensors})
            except Refusal:
                self._restore(old)
                raise
        self.slot = replace(self.slot, label=label)
        log.info("Swapped in the drafter %s.", label)

    def _load(self, tensors: Mapping[str, Tensor]) -> None:
        start_reload(self._model)
        try:
            self._model.load_weights(tensors.items())
        finally:
            finish_reload(self._model, self._settings.draft_model_config, self._worker.device)

    def _restore(self, old: Mapping[str, Tensor]) -> None:
        for name, parameter in self._model.named_parameters():
            parameter.copy_(old[name])
        if derive := getattr(self._model, "process_weights_after_loading", None):
            derive()  # DFlash keeps a fused copy of its KV weights

    def _check_swappable(self) -> None:
        settings = self._settings
        if settings is None:
            raise Refusal(409, "it was started with no --speculative-config")
        if settings.method not in _METHODS:
            raise Refusal(409, f"it drafts with {settings.method}, not {' or '.join(_METHODS)}")
        if settings.draft_model_config.quantization:
            raise Refusal(409, "its drafter is quantized. Start it with one that is not")
        if settings.prefill_context_kv_only:
            raise Refusal(409, "prefill_context_kv_only frees its drafter's weights")

    def _shared_modules(self) -> dict[str, nn.Module]:
        """The embedding and head, where they are the target's or derived from it."""
        targets = {x.untyped_storage().data_ptr() for x in self._worker.get_model().parameters()}
        modules = {name: self._model.get_submodule(path) for name, path in _SHAREABLE.items()}
        return {
            name: module
            for name, module in modules.items()
            if any(x.untyped_storage().data_ptr() in targets for x in module.parameters())
            or (name == "lm_head.weight" and self._settings.draft_lm_head_quantization)
        }

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Take the target's modules out of the draft model, so that no loader can reach them."""
        for name in self._shared:
            self._model.set_submodule(_SHAREABLE[name], nn.Identity())
        try:
            yield
        finally:
            for name, module in self._shared.items():
                self._model.set_submodule(_SHAREABLE[name], module)

    def _check_copies(self, tensors: Mapping[str, Tensor]) -> None:
        """Refuse an embedding or head that would go unused, unless it is the target's anyway."""
        for name in self._shared.keys() & tensors.keys():
            module: Any = self._shared[name]
            weight = getattr(module, "weight", None)
            if weight is None or weight.element_size() < 2 or not weight.is_floating_point():
                continue  # it is packed, and cannot be compared
            shard = module.shard_indices
            theirs = tensors[name][shard.org_vocab_start_index : shard.org_vocab_end_index]
            theirs = theirs[:_COMPARED_ROWS].float()
            ours = weight[: len(theirs)].float().cpu()
            if (theirs - ours).norm() > _COPY_TOLERANCE * ours.norm():
                raise Refusal(
                    400,
                    f"its {name} is its own, and the running drafter shares the target's. "
                    "That needs a restart",
                )


@contextmanager
def _on_all_ranks() -> Iterator[None]:
    """Raise a Refusal on every tensor-parallel rank if the block fails on any."""
    failure = None
    try:
        yield
    except Refusal as refusal:
        failure = refusal.status, str(refusal)
    except Exception as error:
        log.exception("A swap of the drafter failed.")
        failure = 500, f"{type(error).__name__}: {error}. The old drafter is still serving"
    group = get_tp_group()
    failures = [failure] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(failures, failure, group=group.cpu_group)
    if first := next(filter(None, failures), None):
        raise Refusal(*first)


def _stated_config(draft: Any) -> dict[str, Any]:
    """Its config.json, or what vLLM made of that if the file has gone."""
    with suppress(Exception):
        if found := get_hf_file_to_dict("config.json", draft.model, draft.revision):
            return found
    return json.loads(draft.hf_config.to_json_string(use_diff=False))
