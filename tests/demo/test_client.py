import pytest

from draftloop.config import load_config
from draftloop.data.prompts import Prompt
from draftloop.demo.run import Client
from tests.serve.running import running

PROMPTS = [Prompt(messages=[{"role": "user", "content": x}], origin=x) for x in ("a dog", "a cat")]


def test_the_demo_measures_a_drafter_and_waits_for_its_version(target_folder, eagle3, tmp_path):
    settings = {"home": tmp_path, "target": str(target_folder), "drafter": "lookup"}
    with running(load_config([], settings | {"engine.budget": 5})) as endpoint:
        endpoint.watcher.base = eagle3
        client = Client(f"http://127.0.0.1:{endpoint.port}", PROMPTS, 32)
        found = client.compare("Measuring")
        assert found.identical and found.tokens_per_step > 1
        assert min(found.tokens_per_second, found.plain_tokens_per_second, found.speedup) > 0
        assert len(list(client.send(PROMPTS, 2))) == 2
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(eagle3, "version", 7)
            assert client.until(7) == [True]
