"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
_LINE_SECONDS = 30


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the count done so far, which may start above zero."""
    first: tuple[float, int] | None = None  # start-up time must not count towards the pace
    printed = -float("inf")
    columns = TextColumn(title), BarColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=total)

        def update(done: int) -> None:
            nonlocal first, printed
            now, status = time.monotonic(), f"{done}/{total}"
            first = first or (now, done)
            if first[1] < done < total:
                left = (now - first[0]) / (done - first[1]) * (total - done)
                status += f", {timedelta(seconds=round(left))} left"
            bar.update(task, completed=done, description=status)
            if not console.is_terminal and (done == total or now - printed >= _LINE_SECONDS):
                console.print(f"{title}: {status}")
                printed = now

        yield update
