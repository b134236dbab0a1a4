"""The parts of `gpu.py`. Each has a `measure`, which runs in a process of its own."""
