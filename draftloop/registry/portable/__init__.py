"""Exports drafters to vLLM, SGLang and speculators, and imports theirs. One file per kind."""

import json
import shlex
import shutil
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from draftloop.backends.slot import COPYING_METHOD, METHODS, DrafterSlot
from draftloop.drafters.base import Drafter
from draftloop.drafters.kinds import KINDS
from draftloop.drafters.parts.vocabulary import token_conflict
from draftloop.errors import UserError
from draftloop.models.architectures import VLLM_UNTAPPED
from draftloop.models.cache.layout import Layout
from draftloop.models.hub import SETTINGS, download
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.models.weight_files import find_weight_files
from draftloop.registry.checkpoint import MANIFEST, WEIGHTS, check_finite, storable
from draftloop.registry.portable import lm
from draftloop.registry.portable.layout import Format, Found, Tensors, Written, renamed
from draftloop.storage.scratch import scratch_folder

LAYOUTS = {name: import_module(kind.export.layout) for name, kind in KINDS.items() if kind.export}
_RELATIVES = "DSpine", "DFlash2", "PEagle"  # with similar tensors, and other arithmetic
_PLUGIN = "VLLM_PLUGINS=draftloop"  # a vLLM that lacks the plugin starts all the same
_SWAPPED = *METHODS, COPYING_METHOD
_REPORT_ACCEPTANCE = "--per-request-spec-decode-metrics", "summary"

# What vLLM 0.36 and SGLang 1.0 ask of a target.
# The targets, by `model_type`, whose hidden states SGLang can hand to a drafter of each kind.
_SGLANG_BOTH = {
    *("llama", "llama4", "llama4_text", "mistral", "ministral3", "phi3", "qwen3", "qwen3_moe"),
    *("gemma4", "gemma4_text", "gemma4_unified", "gpt_oss", "exaone", "internlm3", "iquestcoder"),
    *("flint", "mellum"),
}
_SGLANG_TARGETS = {
    "dflash": _SGLANG_BOTH | {"beam", "ergo", "laguna", "mimo_v2_flash"},
    "eagle3": _SGLANG_BOTH
    | {"qwen2", "qwen2_moe", "gemma3", "gemma3_text", "glm4_moe", "apertus", "exaone_moe"}
    | {"minimax_m2", "param2moe", "sarvam_moe"},
}


@dataclass(frozen=True)
class Exported:
    folder: str
    kind: str
    format: str
    draft_tokens: int  # per step
    command: str  # that serves it there
    notes: list[str]
    tokens_per_step: float | None = None  # on held-out answers, if they were measured
    original_tokens_per_step: float | None = None  # on the same answers


def export_drafter(
    drafter: Any, folder: Path, format_name: Format, draft_tokens: int | None = None
) -> Exported:
    """The chain has the length that the drafter was trained for, unless `draft_tokens` is given."""
    folder, source, notes = folder.expanduser().resolve(), drafter.target.source, []
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Name a new one.")
    if parts := [part for part in getattr(drafter, "parts", ()) if part.export]:
        notes.append(f"No format holds two kinds, so this is {parts[0].kind} alone.")
        drafter = parts[0]
    if not drafter.export:
        raise UserError(f"No format holds {drafter.kind}. They hold {', '.join(LAYOUTS)}.")
    try:
        if format_name not in (formats := drafter.export.formats):
            raise ValueError(f"{format_name} has no layout for it. Use {' or '.join(formats)}")
        _check_target(drafter, format_name)
        written: Written = LAYOUTS[drafter.kind].write(drafter, format_name)
    except ValueError as error:
        raise UserError(
            f"This {drafter.kind} cannot be exported: {str(error).rstrip('.')}."
        ) from error
    written.drafts = draft_tokens or written.drafts
    for proposal in written.config.get("speculators_config", {}).get("proposal_methods", ()):
        proposal["speculative_tokens"] = written.drafts
    tensors = storable(written.tensors, exact=True)
    widest = max(
        (x.dtype for x in tensors.values() if x.is_floating_point()), key=lambda x: x.itemsize
    )
    dtype = dict.fromkeys(("dtype", "torch_dtype"), str(widest).removeprefix("torch."))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(folder.parent) as parent:
            (scratch := parent / "export").mkdir()
            save_file(tensors, scratch / WEIGHTS, {"format": "pt"})
            (scratch / MANIFEST).write_text(json.dumps(written.config | dtype, indent=2) + "\n")
            shutil.copymode(scratch / MANIFEST, scratch / WEIGHTS)  # an export is for sharing
            if written.tokenizer:
                source.tokenizer.save_pretrained(scratch)
            scratch.replace(folder)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{folder}: cannot write there: {error}") from error
    command, notes = _command(source, written, format_name, str(folder)), notes + written.notes
    return Exported(str(folder), drafter.kind, format_name, written.drafts, command, notes)


def _check_target(drafter: Drafter, format_name: Format) -> None:
    """Raises a ValueError if the engine could not give the drafter its hidden states."""
    if format_name != "sglang" or drafter.kind not in _SGLANG_TARGETS:
        return
    target = drafter.target
    if (family := target.source.architecture) not in _SGLANG_TARGETS[drafter.kind]:
        raise ValueError(
            f"SGLang 1.0 cannot run {drafter.kind} on a {family} target, whose hidden states it "
            "does not collect for that kind. Use --format vllm"
        )
    first, last = int(drafter.kind == "dflash"), target.shape.layers - 1
    if drafter.taps[0] < first or drafter.taps[-1] > last:
        raise ValueError(
            f"its taps are {list(drafter.taps)}, and SGLang collects only the boundaries from "
            f"{first} to {last}. Use --format vllm"
        )


def _command(source: Source, written: Written, format_name: Format, folder: str) -> str:
    if format_name == "sglang":
        return shlex.join(_sglang_command(written, source.name, folder))
    if format_name == "speculators":  # its config names the target
        words = [folder, *_model_implementation(source, written.method)]
        words += _one_kv_group(source, written.method, folder)
    else:
        words = [source.name, *vllm_arguments(source, written.method, folder, written.drafts)]
    if written.method not in _SWAPPED:
        return shlex.join(["vllm", "serve", *words])
    return f"{_PLUGIN} {shlex.join(['vllm', 'serve', *words, *_REPORT_ACCEPTANCE])}"


def vllm_arguments(source: Source, method: str, folder: str, draft_tokens: int) -> list[str]:
    """The arguments with which `vllm serve` drafts from an export."""
    drafts = {"method": method, "model": folder, "num_speculative_tokens": draft_tokens}
    more = *_model_implementation(source, method), *_one_kv_group(source, method, folder)
    return ["--speculative-config", json.dumps(drafts), *more]


def _one_kv_group(source: Source, method: str, folder: str) -> list[str]:
    """vLLM would pad a windowed drafter's KV to the target's layers, doubling a short request's.

    The flag keeps the window as a mask. A target with other kinds of layer needs its groups.
    """
    if method not in ("eagle3", COPYING_METHOD) or not source.native:
        return []
    windowed = DrafterSlot.of_export(Path(folder), 0).window
    uniform = Layout.of(source.layers(), source.shape.context).full == source.shape.layers
    return ["--disable-hybrid-kv-cache-manager"] if windowed and uniform else []


def _model_implementation(source: Source, method: str) -> list[str]:
    untapped = method in (*_SWAPPED, "dspark") and source.architecture in VLLM_UNTAPPED
    return ["--model-impl", "transformers"] if untapped else []


def _sglang_command(written: Written, target: str, folder: str) -> list[str]:
    flags: dict[str, Any] = {
        "algorithm": {"draft_model": "standalone"}.get(written.method, written.method).upper(),
        "draft-model-path": folder,
        "num-draft-tokens": written.drafts + 1,
    }
    if written.method != "dflash":
        flags |= {"num-steps": written.drafts, "eagle-topk": 1}
    words = [
        word for name, value in flags.items() for word in (f"--speculative-{name}", str(value))
    ]
    return ["python", "-m", "sglang.launch_server", "--model-path", target, *words]


def import_drafter(
    name: str, target: Target, taps: tuple[int, ...] | None = None
) -> tuple[Drafter, list[str]]:
    """Read a drafter from a folder or the hub. Also returns notes on how it was read."""
    local = Path(name).expanduser()
    if name in KINDS and not local.is_dir() and (shipped := KINDS[name].shipped(target)):
        return shipped, []
    folder = (
        local
        if local.is_dir()
        else download(name, [*SETTINGS, "*.safetensors", "mask_embedding.pt"])
    )
    try:
        found = _open(folder, target, taps)
        layout = _layout_of(found)
        _check_tokenizer(found)
        return layout.read(found), list(dict.fromkeys(found.notes))
    except OSError as error:
        reason = f"cannot read {Path(error.filename or folder).name}: {error.strerror or error}"
    except (ValueError, SafetensorError) as error:
        reason = str(error)
    except Exception as error:  # a value of the wrong type can fail in any way
        reason = f"its {MANIFEST} cannot be understood ({error!r})"
    raise UserError(f"{name} is refused: {reason.rstrip('.')}.")


def _open(folder: Path, target: Target, taps: tuple[int, ...] | None) -> Found:
    try:
        config = json.loads((folder / MANIFEST).read_text())
    except ValueError as error:
        raise ValueError(f"its {MANIFEST} is not JSON: {error}") from error
    if "draftloop_format" in config:
        raise ValueError("it is draftloop's own checkpoint. Serve it with --drafter")
    if config.get("quantization_config"):
        raise ValueError("it has a quantization_config, and only float weights are supported")
    tensors: Tensors = {}
    for path in _weight_files(folder):
        if twice := tensors.keys() & (more := load_file(path)):
            raise ValueError(f"{min(twice)} is in {path.name} and in another file")
        tensors |= more
    if not tensors:
        raise ValueError("it has no *.safetensors, and nothing is ever unpickled")
    check_finite(tensors)
    return Found(folder, config, renamed(tensors, {"model.": ""}), target, taps)


def _weight_files(folder: Path) -> list[Path]:
    """The `model*` files that transformers would read, and any beside them, which vLLM reads."""
    names = {path.name for path in folder.glob("*.safetensors*")}
    models = {name for name in names if name.startswith(("model", "consolidated"))}
    chosen = find_weight_files(folder, models)[0] if models else []
    others = (name for name in names - models if name.endswith(".safetensors"))
    return [folder / name for name in sorted({*chosen, *others})]


def _layout_of(found: Found) -> Any:
    """Choose the layout by the tensors: trainers often leave the target's name in config.json."""
    config = found.config
    stated = str(config.get("speculators_model_type") or (config.get("architectures") or [""])[0])
    if relative := next((name for name in _RELATIVES if name.lower() in stated.lower()), None):
        raise ValueError(f"it is {relative} ({stated}), which draftloop does not import")
    if found.by_speculators and stated not in ("eagle3", "dflash", "dspark"):
        raise ValueError(f"its speculators_model_type is {stated}, not eagle3, dflash or dspark")
    fitting = [layout for layout in LAYOUTS.values() if layout.recognises(found.tensors)]
    # The reader of the kind that it claims to be can say which tensors it lacks.
    fitting += [layout for kind, layout in LAYOUTS.items() if kind in stated.lower()]
    if "fc.weight" in found.tensors and fitting in ([], [lm]):
        raise ValueError("it has fc but no hidden_norm, as EAGLE-1 and 2 do. Only EAGLE-3 is read")
    if not fitting:
        raise ValueError(
            f"its tensors and architecture ({stated or 'not stated'}) are not those of EAGLE-3, "
            "DFlash, Medusa, an MTP head or a language model"
        )
    return fitting[0]


def _check_tokenizer(found: Found) -> None:
    """Compare the target's tokenizer with the checkpoint's, or that of the model that it names."""
    source = found.target.source
    verifier = (found.config.get("speculators_config") or {}).get("verifier") or {}
    named = verifier.get("name_or_path") or found.folder
    folders = [x for x in (found.folder, Path(named)) if (x / "tokenizer.json").exists()]
    for folder in folders:
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if conflict := token_conflict(theirs, source.tokenizer):
            raise ValueError(
                f"its tokenizer, in {folder}, is not that of {source.name}: {conflict}"
            )
    if not (folders or named == source.name):
        found.notes.append("It holds no tokenizer, so only the vocabulary's size was compared.")
    if named not in (source.name, found.folder):
        found.notes.append(f"It was trained for {named}, and is registered for {source.name}.")
