import io

from rich.console import Console

from draftloop.demo.narrator import Narrator
from tests.processes import wait_until


def test_the_narrator_fills_any_silence_with_what_is_being_done():
    console = Console(file=(output := io.StringIO()))
    with Narrator(console, seconds=0.02) as narrator:
        wait_until(lambda: "Starting (" in output.getvalue())
        narrator.say("1. A step.", "Waiting for it")
        wait_until(lambda: output.getvalue().count("Waiting for it (") >= 2)
    assert "1. A step.\n" in output.getvalue()
