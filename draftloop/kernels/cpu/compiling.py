"""How kernels are compiled, and kept between starts."""

import hashlib
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
_EDITION = hashlib.sha256(_SOURCES).hexdigest()[:8]


_USUAL: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
_USUAL |= {"_nrt": True, "no_cfunc_wrapper": True}

Decorator = Callable[[Callable[..., Any]], Any]


class _Cache(FunctionCache):
    """Numba's cache, in which a damaged file or a full disk only costs a compilation."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception:  # it reads the index too
            _warn_of_no_cache()


@cache
def _warn_of_no_cache() -> None:
    logging.getLogger(__name__).warning(
        "Every start compiles the kernels. To keep them, set NUMBA_CACHE_DIR to a writable folder."
    )


def _keep(kernel: Any, function: Callable[..., Any]) -> None:
    try:
        kernel._cache = _Cache(function)
    except RuntimeError:  # it found no folder to write in
        _warn_of_no_cache()


def compiled(variant: object = "", **options: Any) -> Decorator:
    """Compile a kernel with Numba, and cache it on disk.

    Numba finds and links cached code by name, and misses a change to a callee in another file.
    So the name holds a digest of all kernels, and the `variant` that a closure was made for.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ = f"{function.__name__}{variant}_{_EDITION}"
        kernel: Any = numba.njit(function, **_USUAL | options)
        # Numba cannot compile a caller of a generator that came from its cache.
        if not inspect.isgeneratorfunction(function):
            _keep(kernel, function)
        return kernel

    return decorate


def inner(variant: object = "", allocates: bool = False, **options: Any) -> Decorator:
    """Compile a function that only kernels may call.

    Unless it allocates, it counts no references: each count is an atomic operation, and every
    slice would make two.
    """
    return compiled(variant, _nrt=allocates, no_cpython_wrapper=True, **options)


def routine(function: Callable[..., None], variant: object = "") -> Any:
    """Compile a function of integers now, for kernels to call at its `address` with `simd.call`.

    Numba compiles a callee again inside each of its callers, but a routine only once.
    """
    function.__qualname__ = f"{function.__name__}{variant}_{_EDITION}"
    signature = (numba.int64,) * function.__code__.co_argcount, numba.void
    kernel: Any = CFunc(function, signature, {}, {"error_model": "numpy"})
    _keep(kernel, function)
    kernel.compile()
    return kernel
