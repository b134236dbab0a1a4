from contextlib import ExitStack, contextmanager

import httpx2
import pytest

from draftloop.config import load_config
from draftloop.registry.checkpoint import load_drafter
from tests.exports import write_export
from tests.fake_upstream import FakeUpstream
from tests.serve.running import running

QUICK = {"serve.poll_seconds": 0.1, "capture.flush_seconds": 1000}  # closing writes the traces


@pytest.fixture(scope="session")
def export(checkpoint, target, tmp_path_factory):
    """What the fakes start with. The test checkpoint fits it."""
    return write_export(load_drafter(checkpoint, target), tmp_path_factory.mktemp("export"))


@pytest.fixture
def upstream(config, export):
    """Starts a fake that serves the target, and ends it with the test."""
    with ExitStack() as fakes:
        yield lambda drafter=export, **options: fakes.enter_context(
            FakeUpstream(config.target, drafter, **options)
        )


@pytest.fixture
def configured(config):
    def configure(*fakes, **settings):
        own = {"home": config.home, "target": config.target, "engine.device": "cpu"}
        own["backend.upstreams"] = [fake.url for fake in fakes]
        settings = {name.replace("__", "."): value for name, value in settings.items()}
        return load_config([], own | QUICK | settings)

    return configure


@pytest.fixture
def proxy(configured):
    """Runs a proxy in front of the fakes. In a setting's name, `__` stands for the dot."""

    @contextmanager
    def run(*fakes, **settings):
        with running(configured(*fakes, **settings)) as service:
            root = f"http://127.0.0.1:{service.port}"
            with httpx2.Client(base_url=root, trust_env=False, timeout=30) as service.http:
                yield service

    return run
