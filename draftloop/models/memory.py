"""How much memory a device has left."""

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path

import torch

_CGROUPS = [
    ("sys/fs/cgroup", "memory.max", "anon"),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
]


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return free_host_bytes(Path("/"))


def free_host_bytes(root: Path) -> int:
    """Free memory, within the container's limit if there is one. Cached files count as free."""
    try:
        free = 1024 * _figure(root / "proc/meminfo", "MemAvailable:")
    except (OSError, ValueError):  # not Linux
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for folder, limit, used in _CGROUPS:
        with suppress(OSError, ValueError):  # another version of cgroups, or no limit
            allowed = int((root / folder / limit).read_text())
            free = min(free, allowed - _figure(root / folder / "memory.stat", used))
    return max(0, free)


def return_free_memory() -> None:
    """Give freed memory back. glibc keeps it, so that loading drafters would look like a leak."""
    with suppress(AttributeError, OSError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def _figure(path: Path, name: str) -> int:
    found = re.search(rf"^{name}\s+(\d+)", path.read_text(), re.MULTILINE)
    return int(found[1] if found else "")
