"""What the manual and the help tell a user to type."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest
import typer
import yaml

from draftloop.cli import EXAMPLES, app
from draftloop.errors import UserError, import_extra
from tests import tiny
from tests.drafters.mtp_heads import MTP_TARGETS, write_with_mtp
from tests.fake_extractor import FakeExtractor
from tests.fake_upstream import FakeUpstream
from tests.processes import ROOT
from tests.stores import register

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
STARTS_RAY = "distill", "serve", "run"
TOO_LONG = "demo", "ui", "check", "estimate", "judge"  # to run once for each mention


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands():
    lines = [f"draftloop {x.__name__.rstrip('_')} {flags}" for x, flags in EXAMPLES.items()]
    for page in PAGES:
        lines += "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    found = (
        shlex.split(x.removesuffix("&"), comments=True) for x in lines if x.startswith("draftloop ")
    )
    return [words[1:] for words in found]


@pytest.fixture
def typed(config, empty_store, route, checkpoint, target_folder, tmp_path, monkeypatch):
    """The documented commands, with the files, model, versions and servers that they name."""
    monkeypatch.chdir(tmp_path)
    for name in "prompts.jsonl", "other_prompts.jsonl":
        tiny.write_prompts(tmp_path / name, 2)
    (tmp_path / "tickets.csv").write_text("id,question\n1,Why?\n")
    (tmp_path / "logs").mkdir()
    for name in "requests.jsonl", "logs/today.jsonl":
        (tmp_path / name).write_text('{"prompt": "Why?", "completion": "It is the tide."}\n')
    for own in route, route.sibling("support"):
        for _ in range(2):
            own.promote(register(own, checkpoint))
    meant = dict.fromkeys(
        ("MODEL", "$MODEL", "M", "Qwen/Qwen3-8B", "Qwen/Qwen3-30B-A3B-FP8"), config.target
    )
    meant |= {"F": "prompts.jsonl", "OTHER": "other_prompts.jsonl", "DIR": "out/"}
    meant["$QWEN"] = write_with_mtp(tmp_path / "qwen", **MTP_TARGETS["mtp"])
    apart = ["--home", empty_store.copy_to(tmp_path / "qwen-home")]  # the others name no target
    assert len(commands()) > 30
    with (
        FakeUpstream(config.target) as server,
        FakeExtractor(
            config.target, (2, 3, 4, 7), tmp_path / "x", weights=target_folder
        ) as extractor,
    ):
        fakes = {"--upstream": server.url, "--extractor": extractor.url}
        yield [
            [fakes.get(flag) or meant.get(word, word) for flag, word in pairwise(["", *words])]
            + (apart if "$QWEN" in words else [])
            for words in commands()
        ]


def test_each_documented_command_that_is_quick_and_needs_no_server_runs(
    cli, typed, route, tmp_path
):
    for name, *flags in typed:
        if name in STARTS_RAY + TOO_LONG or {"--upstream", "--acceptance"} & set(flags):
            continue
        if name == "export" and "out/" in flags:
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
        if name in ("generate", "bench"):
            flags += "--max-tokens", 8
        if name == "rollback":
            route.promote(1), route.promote(2)
        assert cli(name, *flags, "--json")


def test_each_documented_command_that_needs_ray_or_a_server_passes_a_dry_run(cli, typed):
    for name, *flags in typed:
        if name == "distill":
            flags += "--max-tokens", 8
        if name in STARTS_RAY or "--upstream" in flags:
            assert cli(name, *flags, "--dry-run")


@pytest.mark.parametrize("name", [*TOO_LONG, "bench"])
def test_the_documented_flags_of_a_long_command_are_parsed(name):
    command = typer.main.get_command(app).commands[name]
    lines = [flags for own, *flags in commands() if own == name]
    assert lines
    for flags in lines:
        command.make_context(name, flags)
    with pytest.raises(Exception, match="No such option"):
        command.make_context(name, ["--no-such-flag"])


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            there = page.parent / path if path else page
            assert there.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", there.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_the_kind_that_contributing_walks_through_drafts_and_is_lossless(target, samples):
    exec(blocks(ROOT / "CONTRIBUTING.md", "python")[0], made := {})
    prompts = [sample.text[: sample.prompt_length] for sample in samples[:8]]
    requests = tiny.run(target, prompts, tiny.greedy(40), made["Bigram"](target), budget=4)
    assert [request.text for request in requests] == [sample.text for sample in samples[:8]]
    assert sum(sum(request.accepted) for request in requests) > 8


def test_a_dry_run_estimates_the_work_hides_secrets_and_does_nothing(cli, config, target, tmp_path):
    prompts, before = tiny.write_prompts(tmp_path / "a.jsonl", 40), set(config.home.rglob("*"))
    flags = "--target", config.target, "--prompts", prompts, "--max-tokens", 20, "--dry-run"
    plan = json.loads(cli("distill", *flags, "--json"))
    tokens = sum(len(tiny.encode(target, text)) + 20 for text in tiny.sentences(40))
    assert (plan["estimates"]["distill"]["tokens"], plan["config"]["distill"]["max_tokens"]) == (
        tokens,
        20,
    )
    assert plan["estimates"]["distill"]["training_minutes"] > 0
    assert set(config.home.rglob("*")) == before
    secrets = "--api-key", "secret", "--set", "registry.uri=postgresql://me:secret@db/x"
    printed = cli("serve", "--learn", *secrets, "--dry-run")
    assert "secret" not in printed
    assert yaml.safe_load(printed)["estimates"] == {"capture": {"most_gib": 9}}


def test_help_imports_nothing_heavy():
    script = "import sys, draftloop.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"torch", "ray", "mlflow", "numpy", "transformers", "pyarrow"} & set(loaded) == set()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(UserError, match=r"storage\.uri: .* draftloop\[s3\]"):
        import_extra("s3fs", "s3", "storage.uri")
