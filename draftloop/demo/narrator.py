"""Says what the demo is doing, and says it again whenever the output has rested."""

import threading
import time
from typing import Self

from rich.console import Console, ConsoleRenderable, RenderHook


class Narrator(RenderHook):
    """While its block runs, a thread prints a line after every `seconds` with no other output.

    So no wait needs a progress bar of its own. Importing this is cheap.
    """

    def __init__(self, console: Console, seconds: float = 5.0) -> None:
        self._console, self._seconds = console, seconds
        self._began = self._printed = time.monotonic()
        self._doing = "Starting"
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name="narrator", daemon=True)

    def __enter__(self) -> Self:
        self._console.push_render_hook(self)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        self._console.pop_render_hook()

    def say(self, line: str, doing: str) -> None:
        """Print a line, and name the work that follows it."""
        self._console.print(line)
        self.now(doing)

    def now(self, doing: str) -> None:
        """Name the work that begins."""
        self._doing, self._began = doing, time.monotonic()

    def process_renderables(self, renderables: list[ConsoleRenderable]) -> list[ConsoleRenderable]:
        """Rich calls this for everything that the console prints."""
        self._printed = time.monotonic()
        return renderables

    def _repeat(self) -> None:
        while not self._ended.wait(self._seconds / 8):
            if (now := time.monotonic()) - self._printed >= self._seconds:
                self._console.print(f"   {self._doing} ({now - self._began:.0f} s)")
