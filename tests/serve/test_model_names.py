"""`--served-model-name` and `--max-model-len`, from the command line to the official client."""

import openai
import pytest
from typer.testing import CliRunner

from draftloop.cli import app, serve
from tests.serve.running import running


def test_the_model_is_served_under_its_given_names(target_folder, tmp_path, monkeypatch):
    configs = []
    monkeypatch.setattr(serve, "serve_until_stopped", configs.append)
    flags = ["--target", str(target_folder), "--home", str(tmp_path), "--max-model-len", "64"]
    flags += ["--served-model-name", "first", "--served-model-name", "second", "--dtype", "half"]
    assert CliRunner().invoke(app, ["serve", *flags]).exit_code == 0
    assert configs[0].engine.dtype == "half"
    with running(configs[0]) as server:
        cards = [(x.id, x.root, x.max_model_len) for x in server.client.models.list()]
        assert cards == [("first", server.name, 64), ("second", server.name, 64)]
        assert server.client.models.retrieve("second").id == "second"
        for name in "first", "second", server.name:
            reply = server.client.completions.create(model=name, prompt="red", max_tokens=2)
            assert reply.model == "first"
        with pytest.raises(openai.NotFoundError, match="first"):
            server.client.completions.create(model="third", prompt="red")
        with pytest.raises(openai.BadRequestError, match="64"):
            server.client.completions.create(model="first", prompt="red" * 30)
