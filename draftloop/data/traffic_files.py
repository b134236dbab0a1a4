"""The names of the files in a folder of captured traffic. Importing this is cheap.

    traffic/<model>.<route>/<fingerprint>-<first arrival>-<id>-<retention>s.parquet

Such a file holds a batch of traces, and never changes. Its name says for how many seconds it may be
kept, unless it was captured before names did. Its training samples, a cache, have the same name up
to `-<taps>.safetensors`. They lie beside it or, for traces in a bucket, in a retrain's work folder.
"""

import math
import re
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from draftloop import storage
from draftloop.config import ROUTE_PATTERN

DAY = 86400
TRACES, DAMAGED, SAMPLES = ".parquet", ".damaged", ".safetensors"
LOCK, RETRAIN_LOCK = "lock", "retrain.lock"
_RETENTION = re.compile(r"-(\d+)s\.\w+$")
_LONGEST = 10**12  # seconds: a name has a limited length


def route_folders(root: Path, within: str = "traffic") -> list[Path]:
    return [path for path in storage.subfolders(root / within) if _is_route(path.name)]


def _is_route(folder_name: str) -> bool:
    """Whether a folder's name is one of ours. Under `--home .`, the user's own lie beside them."""
    model, route = model_and_route(folder_name)
    return bool(model and re.fullmatch(ROUTE_PATTERN, route))


def model_and_route(folder_name: str) -> tuple[str, str]:
    model, _, route = folder_name.rpartition(".")
    return model, route


def traces_name(fingerprint: str, first_arrival: float, retention_seconds: float | None) -> str:
    kept = "" if retention_seconds is None else f"-{math.ceil(min(retention_seconds, _LONGEST))}s"
    seconds, fraction = divmod(first_arrival, 1)
    unique = f"{int(fraction * 1e6):06}{uuid.uuid4().hex[:12]}"  # so that names sort by time
    return f"{fingerprint}-{int(seconds)}-{unique}{kept}{TRACES}"


def samples_file(traces: Path, taps: Sequence[int]) -> Path:
    return traces.with_name(f"{traces.stem}-{'_'.join(map(str, taps))}{SAMPLES}")


def first_arrival(name: str) -> float:
    """When the file's oldest trace was captured or ingested, or 0 for a name that is not ours."""
    parts = name.split("-")
    return float(parts[1]) if parts[1:] and parts[1].isdecimal() else 0.0


def stated_retention(name: str) -> float | None:
    """For how many seconds the replica that wrote the file allowed it to be kept."""
    return float(found[1]) if (found := _RETENTION.search(name)) else None


def is_partial(name: str) -> bool:
    """Whether a writer has yet to finish the file, or was killed. safetensors has its own name."""
    return name.startswith(".tmp") or name.endswith(".partial")


def traces_of(samples: str) -> str:
    """The name of the trace file that a file of samples was made from."""
    return samples.rpartition("-")[0] + TRACES


def orphans(names: Iterable[str], traces: Iterable[str]) -> list[str]:
    """The files of samples among `names` whose trace files are not among `traces`."""
    present = set(traces)
    return [name for name in names if name.endswith(SAMPLES) and traces_of(name) not in present]


def retrain_folder(home: Path, folder_name: str) -> Path:
    """Where a retrain keeps its files, on the node that it runs on."""
    return home / "work" / folder_name / "retrain"
