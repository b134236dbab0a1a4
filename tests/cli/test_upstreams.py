"""Commands that reach the user's servers."""

from tests.fake_upstream import FakeUpstream
from tests.rollout.servers import add_version, version_in, write_starter


def test_retrain_fails_until_the_servers_take_their_version(
    cli, config, route, target, samples, tmp_path
):
    with FakeUpstream(config.target, write_starter(config, tmp_path / "starter")) as server:
        command = "retrain", "--target", config.target, "--upstream", server.url
        assert "Nothing was trained" in cli(*command)
        route.promote(add_version(route, target, samples, tmp_path / "version"))
        server.failing_swaps = True
        assert "Not every server holds its version" in cli(*command, status=2)
        server.failing_swaps = False
        assert "Nothing was trained" in cli(*command)
        assert version_in(server.label) == 1
