"""Progress on stderr: a live line on a terminal, and a line every few seconds in a log.

Stages nest, and the innermost one is shown. A thread shows it, so that no wait is silent.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

T = TypeVar("T")
console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
LINE_SECONDS = 4.0


class _Stage:
    def __init__(self, title: str, total: int | None) -> None:
        self.title, self.total, self.done = title, total, 0
        self.began = time.monotonic()
        self.first: tuple[float, int] | None = None  # start-up must not count towards the pace
        self.left: float | None = None

    def count(self, done: int) -> None:
        now, self.done, self.left = time.monotonic(), done, None
        self.first = first = self.first or (now, done)
        if self.total and first[1] < done < self.total:
            self.left = (now - first[0]) / (done - first[1]) * (self.total - done)

    def __str__(self) -> str:
        parts = [f"{_clock(time.monotonic() - self.began)} so far"]
        if self.total is not None:
            parts.insert(0, f"{self.done}/{self.total}")
        elif self.done:
            parts.insert(0, str(self.done))
        if (left := self.left) is not None:
            parts.append(f"{_clock(left)} left")
        return f"{self.title}: {', '.join(parts)}"


class _Display:
    """Shows the newest of the open stages, for as long as there is one."""

    def __init__(self) -> None:
        self._stages: list[_Stage] = []
        self._lock, self._running = threading.Lock(), ExitStack()
        self._printed = time.monotonic()

    @contextmanager
    def showing(self, stage: _Stage) -> Iterator[None]:
        with self._lock:
            self._stages.append(stage)
            if len(self._stages) == 1:
                self._running.enter_context(self._live() if console.is_terminal else self._lines())
        try:
            yield
        finally:
            with self._lock:
                self._stages.remove(stage)
                if not self._stages:
                    self._running.close()

    def print(self, stage: _Stage) -> None:
        self._printed = time.monotonic()
        console.print(str(stage))

    def _live(self) -> Live:
        return Live(
            console=console,
            get_renderable=self._row,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def _row(self) -> RenderableType:
        row = Table.grid(padding=(0, 1))
        for stage in self._stages[-1:]:
            row.add_row(ProgressBar(stage.total, stage.done, width=20), str(stage))
        return row

    @contextmanager
    def _lines(self) -> Iterator[None]:
        ended = threading.Event()

        def keep_printing() -> None:
            while not ended.wait(LINE_SECONDS / 16):
                if time.monotonic() - self._printed >= LINE_SECONDS:
                    for stage in self._stages[-1:]:
                        self.print(stage)

        (thread := threading.Thread(target=keep_printing, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()


_display = _Display()


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a stage. Yields a function that takes the count done so far, which may start above zero.

    A stage with nothing to count shows how long it has taken.
    """
    stage = _Stage(title, total)

    def update(done: int) -> None:
        begins, ends = stage.first is None, done == total and done != stage.done
        stage.count(done)
        if ends or (begins and total and not console.is_terminal):
            _display.print(stage)

    with _display.showing(stage):
        yield update


def counted(items: Iterable[T], update: Callable[[int], None]) -> Iterator[T]:
    """Yield the items, and count each one as done when the next is asked for."""
    for done, item in enumerate(items, 1):
        yield item
        update(done)


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
