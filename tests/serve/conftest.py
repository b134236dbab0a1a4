import pytest

from draftloop.config import load_config
from tests import tiny
from tests.scripted import in_process
from tests.serve.ferry import write_ferry, write_rambler
from tests.serve.running import running


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """A server whose context holds a list of tools, or a long JSON answer."""
    folder = tiny.write_target(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048)
    settings = {"home": tmp_path_factory.mktemp("home"), "target": str(folder)}
    with running(
        load_config([], settings | {"engine.device": "cpu", "engine.budget": 5})
    ) as server:
        yield server


@pytest.fixture(scope="session")
def ferry(tmp_path_factory):
    """A client of the model that thinks and calls a tool. Its streams hold nothing back."""
    folder, home = write_ferry(tmp_path_factory.mktemp("ferry")), tmp_path_factory.mktemp("home")
    with in_process(folder, home, **{"serve.chunk_seconds": 0}) as client:
        yield client


@pytest.fixture(scope="session")
def rambler(tmp_path_factory):
    """A client of a random model, whose template opens the thinking."""
    folder = write_rambler(tmp_path_factory.mktemp("rambler"))
    with in_process(folder, tmp_path_factory.mktemp("home")) as client:
        yield client
