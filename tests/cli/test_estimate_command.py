"""What `draftloop estimate` prints."""

import json

from tests import tiny


def test_the_json_and_the_text_give_the_same_forecast(cli, config, tmp_path):
    prompts = tiny.write_prompts(tmp_path / "prompts.jsonl", 30)
    flags = "estimate", "--target", config.target, "--prompts", prompts, "--max-tokens", 8
    assert "needs 176 different prompts, and got 30" in cli(*flags, status=2)
    flags += "--set", "estimate.training=8", "--set", "estimate.held_out=4"
    flags += "--concurrency", 2, "--concurrency", 5
    found = json.loads(cli(*flags, "--json"))
    assert list(found["speedup"]) == ["2", "5"]
    forecast = "{tokens_per_step:.2f} tokens per step ({low:.2f} to {high:.2f})".format(**found)
    assert f"from 30 prompts, eagle3 should make {forecast}" in cli(*flags)
