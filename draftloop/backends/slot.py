"""The drafter that a server was started with, which fixes the shape of all that can replace it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Literal

from safetensors import SafetensorError, safe_open

from draftloop.errors import UserError

CONFIG, WEIGHTS = "config.json", "model.safetensors"
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
COPY_HEAD = "copy_head.weight"
METHODS = "eagle3", "dflash"  # that can be swapped in place
COPYING_METHOD = "draftloop"  # the plugin's, which runs an eagle3 with its copy head
PLUGIN_FORMAT: Final = "vllm-plugin"  # of an export for that method
STARTER = "draftloop_starter"  # a key in the config.json of a blank drafter

# Settings that an engine reads at its start and that no tensor's shape shows, with its defaults.
_FIXED_AT_START = {
    "norm_before_residual": False,
    "norm_output": False,
    "num_attention_heads": None,
    "rope_theta": None,
    "rope_type": "default",
    "mask_token_id": None,
}


@dataclass(frozen=True)
class DrafterSlot:
    method: str  # the kind that it runs: eagle3 or dflash
    draft_tokens: int  # the length of the chain
    taps: tuple[int, ...]  # layer boundaries, as ours are counted
    vocab_size: int  # of the draft vocabulary
    config: dict[str, Any]  # the config.json that it was started with
    tensors: dict[str, tuple[int, ...]]  # the shape of each that a swap must bring
    shared: tuple[str, ...] = ()  # tensors that are the target's, and are never replaced
    label: str | None = None  # of the last swap. None since the server started
    tokens: tuple[int, ...] | None = None  # the draft vocabulary, where a swap cannot change it
    engine: Literal["vllm", "sglang"] = "vllm"

    @property
    def starter(self) -> bool:
        """Whether it was started with a blank drafter, which any version may replace."""
        return bool(self.config.get(STARTER))

    @property
    def copies(self) -> bool:
        return COPY_HEAD in self.tensors

    @property
    def window(self) -> int:
        """How many positions its drafter's layers see, or 0 for all."""
        settings = _flattened(self.config)
        if types := settings.get("layer_types"):
            sliding = "sliding_attention" in types
        else:  # a Qwen's config derives them: the layers from `max_window_layers` on slide
            any_later = settings.get("num_hidden_layers", 0) > settings.get("max_window_layers", 28)
            sliding = bool(settings.get("use_sliding_window")) and any_later
        return settings.get("sliding_window") or 0 if sliding else 0

    @property
    def format(self) -> Literal["vllm", "vllm-plugin", "sglang"]:
        """The format of the exports that it takes."""
        return PLUGIN_FORMAT if self.copies else self.engine

    @classmethod
    def of_export(cls, folder: Path, draft_tokens: int) -> "DrafterSlot":
        """The slot of a server that starts with this export."""
        try:
            config = json.loads((folder / CONFIG).read_text())
            with safe_open(folder / WEIGHTS, "np") as file:
                shapes = {
                    plain_name(name): tuple(file.get_slice(name).get_shape())
                    for name in file.keys()  # noqa: SIM118
                }
            settings = _flattened(config)
        except (OSError, ValueError, TypeError, SafetensorError) as error:
            raise UserError(
                f"{folder} is not an exported drafter ({error}). Make one with `draftloop export`."
            ) from error
        shapes.pop("t2d", None)  # no engine reads it
        taps = (
            config.get("eagle_aux_hidden_state_layer_ids")
            or config.get("aux_hidden_state_layer_ids")
            or [layer + 1 for layer in settings.get("target_layer_ids") or ()]
        )
        return cls(
            method="dflash" if "hidden_norm.weight" in shapes else "eagle3",
            draft_tokens=draft_tokens,
            taps=tuple(taps),
            vocab_size=settings.get("draft_vocab_size") or settings.get("vocab_size", 0),
            config=config,
            tensors=shapes,
            shared=tuple(name for name in (EMBEDDING, HEAD) if name not in shapes),
        )

    def misfit(self, folder: Path) -> str | None:
        """Why an export cannot be swapped into this slot, or None if it can."""
        if reason := next(self.differences(self.of_export(folder, self.draft_tokens)), None):
            return reason
        if self.tokens is not None and draft_vocabulary(folder) != self.tokens:
            return "its draft vocabulary is not the server's, which cannot be changed"
        return None

    def differences(self, other: "DrafterSlot") -> Iterator[str]:
        """Why `other` cannot be swapped into this slot, the weightiest reason first."""
        ours, theirs = self._fixed(), other._fixed()
        for key, value in ours.items():
            if None not in (value, theirs[key]) and value != theirs[key]:
                yield f"its {key} is {theirs[key]}, and the server's is {value}"
        for name, shape in self.tensors.items():
            if name not in other.tensors:
                yield f"it lacks {name}"
            elif other.tensors[name] != shape:
                yield f"its {name} is {list(other.tensors[name])}, not {list(shape)}"
        for name in sorted(other.tensors.keys() - self.tensors.keys() - set(self.shared)):
            yield f"the server's drafter has no {name}"

    def _fixed(self) -> dict[str, Any]:
        settings = _flattened(self.config)
        return {
            "method": COPYING_METHOD if self.copies else self.method,
            "list of taps": list(self.taps) or None,
            "draft vocabulary size": self.vocab_size,
        } | {key: settings.get(key, default) for key, default in _FIXED_AT_START.items()}


def draft_vocabulary(folder: Path) -> tuple[int, ...] | None:
    with safe_open(folder / WEIGHTS, "np") as file:
        if "d2t" not in file.keys():  # noqa: SIM118
            return None
        return tuple(row + offset for row, offset in enumerate(file.get_tensor("d2t").tolist()))


def plain_name(name: str) -> str:
    """A tensor's name, in the one spelling that slots use."""
    return name.removeprefix("model.").replace("midlayer.", "layers.0.")


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = {**(config.get("transformer_layer_config") or {}), **config}
    for section in ("rope_scaling", "rope_parameters", "dflash_config"):
        settings |= settings.get(section) or {}
    return settings
