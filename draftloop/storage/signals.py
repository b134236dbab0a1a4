"""Keep Ctrl-C and SIGTERM out of work that must not be cut in half."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def uninterrupted(at_most: float | None = None) -> Iterator[None]:
    """A signal that arrives in the block is handled after it, by the handler from before it.

    With `at_most`, for work that may hang, a signal waits no more than that many seconds, and a
    second signal does not wait. Inside another block, the outer one decides.
    """
    nested = any(isinstance(signal.getsignal(number), _Deferral) for number in STOP_SIGNALS)
    if threading.current_thread() is not threading.main_thread() or (nested and at_most):
        yield
        return
    deferral = _Deferral(at_most)
    try:
        deferral.begin()
        yield
    finally:
        deferral.end()


class _Deferral:
    """The handler of the stop signals, for the length of one block."""

    def __init__(self, at_most: float | None) -> None:
        self._at_most, self._arrived = at_most, list[int]()
        self._timer: threading.Timer | None = None
        self._before = {
            number: handler
            for number in STOP_SIGNALS
            # An ignored signal stays so, since children inherit that.
            if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None)
        }

    def begin(self) -> None:
        for number in self._before:
            signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._arrived.append(number)
        if self._timer:
            self.end()
        elif self._at_most:  # only a signal wakes a thread that waits on a socket
            again = threading.get_ident(), number
            self._timer = threading.Timer(self._at_most, signal.pthread_kill, again)
            self._timer.start()

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
        for number, handler in self._before.items():
            signal.signal(number, handler)
        arrived, self._arrived = self._arrived, []
        for first in arrived[:1]:
            signal.raise_signal(first)
