"""Calls on a thread of their own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(function: Callable[[], T]) -> Future[T]:
    """Make a call that may hang on a daemon thread, which Python does not wait for at its exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def apart(work: Callable[..., T], *arguments: Any) -> T:
    """Runs tensor work on a thread that ends with it.

    OpenMP keeps a team for each living thread that has computed. Once the teams outnumber the
    cores, idle or not, the engine's own sleeps between two operations, and has to be woken.
    """
    with ThreadPoolExecutor(1, "apart") as thread:
        return thread.submit(work, *arguments).result()
