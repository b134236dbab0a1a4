import signal
import sys

import pytest

from draftloop.cli import main


@pytest.fixture
def cli(config, monkeypatch, capsys):
    """Runs a command in this process. Returns stdout, or stderr for a failure."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("draftloop.pipelines.progress.LINE_SECONDS", 3600)  # only errors show
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("long work has started"))

    def run(*arguments, status=0):
        home = [] if "--home" in arguments else ["--home", config.home]
        words = ["draftloop", *map(str, [*arguments, *home])]
        monkeypatch.setattr(sys, "argv", words)
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed.err if status else printed.out

    return run
