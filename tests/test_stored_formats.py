"""What a release stored must open in every later one. Never edit a fixture: add the next."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from draftloop.config import CaptureConfig
from draftloop.data.request_logs import ledger
from draftloop.data.request_logs.layouts import Logged
from draftloop.data.retention import Failures, Policy, Sweep, read_policy
from draftloop.data.traces import Trace, read_traces, split_key
from draftloop.data.traffic import Selection, Traffic, user_key
from draftloop.errors import UserError
from draftloop.models.vision.prompts import images_of
from draftloop.registry.checkpoint import load_drafter
from draftloop.registry.gated import passed_rule
from draftloop.registry.heads import load_head
from draftloop.registry.lineage import Lineages
from draftloop.registry.resolve import resolve_drafter
from draftloop.registry.standing import Trial
from draftloop.registry.versions import Version, find_routes
from draftloop.rollout.taint import taint
from tests import tiny
from tests.data.logs import pair
from tests.pipelines.lineages import read_sources
from tests.stores import register

FIXTURES = Path(__file__).parent / "fixtures"


def test_traces_of_format_1():
    assert read_traces(FIXTURES / "traces-1.parquet") == [
        Trace([5, 6, 7, 8], 2, '{"max_tokens":2}', "default", None, [], 1798185600.0),
        Trace([1, 70000, 3, 4, 5], 1, '{"temperature":0.7}', "sql", 3, [2, 0], 1798185600.5),
    ]


def test_traces_of_format_2():
    captured = {"id": "a" * 32, "user": user_key("ann"), "arm": "challenger", "passes": 2.25}
    assert read_traces(FIXTURES / "traces-2.parquet") == [
        Trace(
            [1, 2, 3, 4, 5], 1, '{"temperature": 0.7}', "sql", 3, [2, 0], 1798185600.5, **captured
        )
    ]


def test_traces_of_format_3():
    [trace] = read_traces(FIXTURES / "traces-3.parquet")
    assert trace == replace(
        read_traces(FIXTURES / "traces-2.parquet")[0],
        safety_identifier=user_key("bob"),
        drafted_steps=1,
    )


def test_traces_of_format_4():
    [trace] = read_traces(FIXTURES / "traces-4.parquet")
    assert trace == replace(
        read_traces(FIXTURES / "traces-3.parquet")[0],
        ingested=1798272000.0,
        conversation=0.25,
        other_senders=[user_key("eve")],
    )


def test_traces_of_format_5():
    [trace] = read_traces(FIXTURES / "traces-5.parquet")
    assert trace == replace(read_traces(FIXTURES / "traces-4.parquet")[0], concurrency=12.5)


def test_traces_of_format_6():
    plain, shown = read_traces(FIXTURES / "traces-6.parquet")
    assert [plain] == [shown] == read_traces(FIXTURES / "traces-5.parquet")
    assert images_of(plain.text) == ()
    assert images_of(shown.text) == ((b"a file", '{"do_image_splitting": false}', 1),)


def test_a_rollout_and_a_lineage_of_format_1(route, checkpoint):
    stored, mlflow = json.loads((FIXTURES / "rollout-1.json").read_text()), route.store.client
    version = register(route, checkpoint, data_until=1)
    for key, value in stored["tags"].items():
        mlflow.set_registered_model_tag(route.name, key, value)
    run_id = mlflow.get_model_version(route.name, version).run_id
    mlflow.log_dict(run_id, stored["sources.json"], "sources.json")
    assert (route.standing().canary, route.standing().watch) == (
        Trial(3, 2, 20.0),
        Trial(2, None, 10.5),
    )
    assert read_sources(route, version) == {"a" * 32}


def test_a_lineage_of_format_2(tmp_path):
    shutil.copytree(FIXTURES / "lineage-2", tmp_path / "lineage")
    records = Lineages(tmp_path)
    assert [records.read(key).parent for key in ("first", "second")] == [None, "first"]
    assert taint(records, Selection(0, 2e9, user_key("bob")), set()) == {"second"}
    assert taint(records, Selection(0, 2e9, user_key("ann")), set()) == {"first", "second"}


def test_a_policy_of_format_1_and_the_names_of_trace_files(tmp_path):
    shutil.copytree(FIXTURES / "policy-1", tmp_path / "traffic")
    assert read_policy(tmp_path, "acme--tiny") == Policy(30, 2, 0, ("default", "sql"))
    sweep, folder = Sweep(tmp_path, CaptureConfig(), Failures()), Path("acme--tiny.sql")
    assert sweep.deadline(folder, "f-1000-0123456789ab-86400s.parquet") == 1000 + 86400
    assert sweep.deadline(folder, "f-1000-0123456789ab.parquet") == 1000 + 30 * 86400


def test_a_ledger_of_format_1_still_knows_its_requests(tmp_path):
    shutil.copytree(FIXTURES / "ledger-1", tmp_path / "traffic" / "ingested")
    dated, undated = (Logged(pair(created=x)).exchanges()[0].id for x in (1798185600, None))
    with ledger.opened(tmp_path, Traffic(tmp_path, "m.sql"), "f", tmp_path) as known:
        assert known.look_up(dated) == known.look_up(undated) == (1798272000, True)
        assert known.look_up(1) == (None, False)


def test_traces_from_a_later_release_are_refused(tmp_path):
    table = pq.read_table(FIXTURES / "traces-1.parquet")
    pq.write_table(table.replace_schema_metadata({"draftloop.traces": "7"}), tmp_path / "t")
    with pytest.raises(UserError, match="format 7"):
        read_traces(tmp_path / "t")


def test_a_prompt_keeps_its_side_of_the_split():
    assert split_key([1, 2, 3]) == pytest.approx(0.274270608)


@pytest.mark.parametrize(
    ("folder", "steps"),
    [
        ("checkpoint-1", 110),
        ("kinds-1/hydra", 106),
        ("kinds-1/dflash", 145),
        ("kinds-1/kangaroo", 113),
        ("kinds-1/lm", 129),
        ("kinds-1/medusa+suffix", 146),
        ("kinds-2/ppd", 141),
        ("kinds-2/ppd-prompts", 252),
        ("kinds-2/gumiho", 138),
        ("kinds-2/dflash", 95),
    ],
)
def test_a_checkpoint_of_format_1_still_drafts_well(target, folder, steps):
    drafter = load_drafter(FIXTURES / folder, target)
    drafter.pack(target.kernels)
    prompts = [tiny.encode(target, text) for text in tiny.sentences(8)]
    requests = tiny.run(target, prompts, tiny.greedy(40), drafter, budget=5)
    assert sum(request.steps for request in requests) == pytest.approx(steps, abs=2)


def test_a_checkpoint_fits_other_weights_only_if_it_states_what_it_fits(other_target, tmp_path):
    folder = shutil.copytree(FIXTURES / "checkpoint-1", tmp_path / "drafter")
    with pytest.raises(UserError, match="whose weights or tokenizer then differed"):
        load_drafter(folder, other_target)
    shutil.copy(FIXTURES / "manifest-fit-1.json", folder / "config.json")
    assert load_drafter(folder, other_target).kind == "eagle3"


def test_registry_entries_of_format_1(route, target):
    stored, mlflow = json.loads((FIXTURES / "registry-1.json").read_text()), route.store.client
    name = stored["name"]
    mlflow.create_registered_model(name, stored["tags"])
    for tags in stored["versions"]:
        mlflow.create_model_version(name, (FIXTURES / "checkpoint-1").as_uri(), tags=tags)
    mlflow.set_registered_model_alias(name, "champion", stored["champion"])

    [found] = find_routes(route.store)
    assert found.versions() == [
        Version("acme/tiny", "sql", 1, "eagle3", [], 2.0, "passed: first"),
        Version("acme/tiny", "sql", 2, "eagle3", ["champion"], 2.5, "passed: better"),
    ]
    assert resolve_drafter("champion", target, found).version == 2
    assert found.rollback() == 1


def test_a_head_of_format_1(target):
    head = load_head(FIXTURES / "head-1", target.source, "It")
    assert (head.weight[8], head.bias, head.prompts) == (0.125, -0.5, {3, 2**62})


def test_a_verdict_of_format_1_still_lets_its_rule_serve(config, route, target):
    route.set_tag("quality.1", (FIXTURES / "verdict-1.json").read_text())
    config = replace(config, engine=replace(config.engine, acceptance="bild:rollback=3"))
    drafter = load_drafter(FIXTURES / "checkpoint-1", target)
    assert passed_rule(config, target, route, drafter).pick(drafter, tiny.greedy(4)).name == "bild"
