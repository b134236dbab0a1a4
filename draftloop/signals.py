"""Keep Ctrl-C and SIGTERM out of work that must not be cut in half."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal that arrives in the block is handled after it, by the handler from before it."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    arrived: list[int] = []
    before = {
        number: signal.signal(number, lambda received, _: arrived.append(received))
        for number in (STOP_SIGNALS if on_main_thread else ())
        if signal.getsignal(number) not in (signal.SIG_IGN, None)  # children inherit "ignored"
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for received in arrived[:1]:
            signal.raise_signal(received)
