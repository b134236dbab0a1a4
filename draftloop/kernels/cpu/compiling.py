"""How kernels are compiled, and kept between starts."""

import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
_EDITION = hashlib.sha256(_SOURCES).hexdigest()[:8]


_USUAL: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
_USUAL |= {"_nrt": True, "no_cfunc_wrapper": True}

Decorator = Callable[[Callable[..., Any]], Any]


def compiled(variant: object = "", **options: Any) -> Decorator:
    """Numba finds and links cached code by name, and misses a change to a callee in another file.

    So the name holds a digest of all kernels, and the `variant` that a closure was made for.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ = f"{function.__name__}{variant}_{_EDITION}"
        # Numba cannot compile a caller of a generator that came from its cache.
        cache = not inspect.isgeneratorfunction(function)
        return numba.njit(function, cache=cache, **_USUAL | options)

    return decorate


def inner(variant: object = "", allocates: bool = False, **options: Any) -> Decorator:
    """For a function that only kernels may call.

    Unless it allocates, it counts no references: each count is an atomic operation, and every
    slice would make two.
    """
    return compiled(variant, _nrt=allocates, no_cpython_wrapper=True, **options)
