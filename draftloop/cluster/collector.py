"""How often Python's garbage collector runs in the processes that draftloop starts."""

import gc

_ALLOCATIONS = 50_000  # between two young collections. Python's default is 700


def collect_less_often() -> None:
    """Importing torch and transformers makes many objects that never die. By default the
    collector goes through them again and again, which is a fifth of those imports."""
    gc.set_threshold(_ALLOCATIONS)
