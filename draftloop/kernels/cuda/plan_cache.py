"""Tuned plans, kept on disk between starts. A damaged or read-only cache only costs a tuning."""

import hashlib
import json
import logging
import uuid
from contextlib import suppress
from pathlib import Path

import torch
import triton

from draftloop.kernels.cuda.plan import AttentionTile, Plan, ProductTile
from draftloop.kernels.reference import Kernels, Sizes

log = logging.getLogger(__name__)


def path_for(kernels: Kernels, sizes: Sizes) -> Path:
    """A file beside Triton's compiled kernels, named after all that a plan depends on."""
    device: object = kernels.device.type
    if device == "cuda":
        found = torch.cuda.get_device_properties(kernels.device)
        device = found.name, found.major, found.minor, found.multi_processor_count
    versions = triton.__version__, torch.__version__, torch.version.cuda
    digest = hashlib.sha256(repr((device, versions, kernels.dtype, kernels.exact, sizes)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return Path(triton.knobs.cache.dir) / "draftloop" / f"{digest.hexdigest()[:32]}.json"


def _digest(fields: object) -> str:
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def load(path: Path) -> Plan | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads(path.read_bytes())
        if stored["digest"] == _digest(stored["plan"]):
            products, attention, heads, early = stored["plan"]
            return Plan(
                tuple((tuple(x), tuple(map(ProductTile._make, tiles))) for x, tiles in products),
                tuple(map(AttentionTile._make, attention)),
                tuple(heads),
                early,
            )
    return None


def save(path: Path, plan: Plan) -> None:
    """Replace the file in one step, since other replicas may be reading it."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps({"plan": plan, "digest": _digest(plan)}))
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        advice = "To keep the result, set TRITON_CACHE_DIR to a writable folder."
        log.warning("Every start tunes the CUDA kernels (%s). %s", error, advice)
