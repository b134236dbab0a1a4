"""The whole loop, from an empty home, with the real commands in front of the real vLLM."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from draftloop.serve.ports import free_port
from tests import live, tiny
from tests.processes import DRAFTLOOP, client, draftloop, started
from tests.rollout.servers import version_in
from tests.vllm.server import START_SECONDS, drafting

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3 * START_SECONDS)]
SETTINGS = live.QUICK | {"backend.turn_seconds": 8, "learn.poll_seconds": 1, "learn.epochs": 3}


def test_serve_learns_promotes_and_rolls_back_in_a_users_vllm(start_vllm, config, route, tmp_path):
    port, starter = free_port(), tmp_path / "starter"
    flags = "--target", config.target, "--home", config.home
    draftloop("export", "starter", starter, *flags)
    vllm = start_vllm(config.target, *drafting(starter))
    api, seeds = client(port).with_options(api_key=vllm.key), count(1)
    test_prompts = set(tiny.sentences(24, seed=0))

    def ask(prompts, **options):
        """The texts. A request that fails raises, since the client does not retry."""
        with ThreadPoolExecutor(16) as pool:
            replies = pool.map(lambda text: live.ask(api, config.target, text, **options), prompts)
            return [reply.choices[0].message.content for reply in replies]

    def measure():
        """The test prompts' texts, which are never captured, and vLLM's own tokens per step."""
        before = vllm.client.counters()
        texts = ask(sorted(test_prompts), store=False)
        return texts, vllm.client.counters().since(before).tokens_per_step

    def held():
        return version_in(vllm.client.drafter().label)

    def has_champion_after_more_traffic():
        ask(set(tiny.sentences(16, next(seeds))) - test_prompts)
        return route.champion()

    options = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    options += "--upstream", vllm.url, "--port", port, "--learn"
    with started(*DRAFTLOOP, "serve", *flags, *options) as server:
        server.wait_for(lambda: "Serving" in server.stderr, START_SECONDS)
        texts, at_first = measure()

        champion = server.wait_for(has_champion_after_more_traffic, START_SECONDS)
        assert "live speed" in route.facts(champion)["rollout"]
        draftloop("promote", champion, "--pin", *flags)  # so that no later trial takes a turn
        server.wait_for(lambda: held() == champion)
        same, learned = measure()
        print(f"vLLM's tokens per step: {at_first:.2f} at first, {learned:.2f} once it has learned")
        assert same == texts
        assert learned >= 1.5 * at_first

        with started(*DRAFTLOOP, "rollback", *flags) as rollback:
            rollback.finish()
        server.wait_for(lambda: held() is None)
        same, rolled_back = measure()
        assert same == texts
        assert rolled_back == pytest.approx(at_first, rel=0.05)
        server.process.terminate()
        server.finish()
