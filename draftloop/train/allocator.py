"""Keep a CPU step's freed memory for the next step.

glibc hands large blocks back to the kernel as they are freed. Each step then faults the same pages
in again, which takes a quarter of its time.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_BLOCK = 32 << 20  # that comes from the heap. glibc allows no more
_MOST_KEPT = 512 << 20


def keep_freed_memory() -> None:
    """From now on, this process keeps some freed memory for reuse."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)


def return_freed_memory() -> None:
    """Hand back what is kept now, since the process may live on with no training to do."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
