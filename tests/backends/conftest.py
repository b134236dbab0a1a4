import pytest

from draftloop.registry.checkpoint import load_drafter
from tests.exports import write_export


@pytest.fixture(scope="session")
def trained(checkpoint, target, tmp_path_factory):
    drafter = load_drafter(checkpoint, target)
    return write_export(drafter, tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="session")
def blank(checkpoint, target, tmp_path_factory):
    """An export of the same shape that drafts nothing useful."""
    drafter = load_drafter(checkpoint, target)
    return write_export(drafter, tmp_path_factory.mktemp("blank"), blank=True)
