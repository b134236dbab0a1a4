from dataclasses import asdict

import pytest

from draftloop.config import Config, load_config, parse_assignment
from draftloop.errors import UserError
from tests.processes import ROOT


def test_later_files_win_and_overrides_win_over_all(tmp_path):
    first, second = tmp_path / "a.yaml", tmp_path / "b.yaml"
    first.write_text("serve: {port: 1, host: a}\ntraining: {epochs: 9}")
    second.write_text("serve: {port: 2, replicas: 3}")
    config = load_config([first, second], {"training.epochs": 4})
    assert (config.serve.host, config.serve.port, config.training.epochs) == ("a", 2, 4)
    assert config.serve.replica_range == (3, 3)


def test_set_reads_each_value_as_its_keys_type():
    texts = ["serve.replicas=1:4", "route=007", "engine.tuned=false", "engine.budget=null"]
    texts += ["training.learning_rate=1e-3", "bench.drafters=[1, lookup]"]
    config = load_config([], dict(map(parse_assignment, texts)))
    assert (config.serve.replica_range, config.route) == ((1, 4), "007")
    assert (config.engine.tuned, config.engine.budget) == (False, None)
    assert (config.training.learning_rate, config.bench.drafters) == (1e-3, ["1", "lookup"])


def test_an_unquoted_range_in_yaml_is_not_read_in_base_60(tmp_path):
    (tmp_path / "a.yaml").write_text("serve:\n  replicas: 1:4\nroute: 010\n")
    config = load_config([tmp_path / "a.yaml"])
    assert (config.serve.replica_range, config.route) == ((1, 4), "010")


def test_the_home_comes_from_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("DRAFTLOOP_HOME", str(tmp_path))
    assert load_config().home == tmp_path


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("engine.bugdet", 1),
        ("engine.budget", -1),
        ("engine.kv_gib", "nan"),
        ("serve.replicas", "3:2"),
        ("route", "../x"),
        ("distill", 3),
    ],
)
def test_a_bad_setting_is_named(key, value):
    with pytest.raises(UserError, match=f"^{key}: "):
        load_config([], {key: value})


@pytest.mark.parametrize(
    ("text", "cause"), [("a: [", "YAML"), ("- a", "mapping"), (None, "No such")]
)
def test_a_bad_file_is_named(tmp_path, text, cause):
    if text:
        (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"a\.yaml: .*{cause}"):
        load_config([tmp_path / "a.yaml"])


def test_the_reference_lists_every_setting():
    keys = []
    for name, value in asdict(Config()).items():
        keys += [f"{name}.{key}" for key in value] if isinstance(value, dict) else [name]
    reference = (ROOT / "docs/reference.md").read_text()
    assert [key for key in keys if f"`{key}`" not in reference] == []
