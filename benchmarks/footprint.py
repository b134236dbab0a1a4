"""Run a command, and report its wall time and the peak memory of all its processes together.

    python benchmarks/footprint.py draftloop demo

Memory is the sum of proportional set sizes, so that shared libraries count once. Linux only.
"""

import subprocess
import sys
import time
from contextlib import suppress

import psutil


def memory(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total


def main() -> None:
    start, peak = time.monotonic(), 0
    command = psutil.Popen(sys.argv[1:])
    while command.poll() is None:
        peak = max(peak, memory(command))
        with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            command.wait(10)  # reading a process's memory map stalls it, so read rarely
    minutes = (time.monotonic() - start) / 60
    print(f"{minutes:.1f} minutes, {peak / 1e9:.1f} GB at the peak", file=sys.stderr)
    sys.exit(command.returncode)


if __name__ == "__main__":
    main()
