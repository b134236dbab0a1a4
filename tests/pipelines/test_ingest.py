"""Ingested traffic, and how it lives with `forget`, retention and `retrain`."""

import csv
import gzip
import json
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

import draftloop
from draftloop import UserError
from draftloop.cli import app
from draftloop.config import LearnConfig
from draftloop.data import traffic
from draftloop.data.traffic import Traffic, user_key
from draftloop.data.traffic_files import DAY
from draftloop.pipelines import ingest as pipeline
from draftloop.pipelines.training_set import choose_traces
from draftloop.registry.standing import Standing, Trial
from draftloop.report.figures import live_figures
from draftloop.rollout.policy import next_move
from tests import live, tiny
from tests.data import logs
from tests.data.logs import assistant, batch_input, batch_output, pair, user

NOW = time.time()


class Home:
    def __init__(self, config, source):
        self.config, self.source, self.folder = config, source, config.home.parent

    def ingest(self, records, **options):
        return self.read(logs.write(self.folder / "log.jsonl", records), **options)

    def read(self, names, **options):
        return draftloop.ingest(names, self.config.target, home=self.config.home, **options)

    def command(self, *words):
        words = [*words, "--target", self.config.target, "--home", self.config.home, "--json"]
        return json.loads(
            CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False).stdout
        )

    def traces(self):
        return [trace for x in Traffic.all(self.config.home) for trace in x.traces()]

    def texts(self):
        return sorted(self.source.decode(trace.text, False) for trace in self.traces())

    def entries(self):
        return Traffic.all(self.config.home)[0].entries(self.source.fingerprint)


@pytest.fixture
def home(config, target, monkeypatch):
    monkeypatch.setattr(pipeline, "Source", lambda *_: target.source)  # opened once, for speed
    return Home(config, target.source)


def test_running_it_twice_adds_nothing_and_a_grown_log_adds_its_new_lines(config, target):
    home, records = Home(config, target.source), [pair("a"), pair("b", created=NOW - 60)]
    file = logs.write(home.folder / "log.jsonl", [*records, pair("c", store=False)])
    first = home.command("ingest", file)
    assert (first["traces"], first["skipped"], first["reasons"]) == (2, 1, {"store_false": 1})
    assert home.command("ingest", file)["reasons"] == {"already_ingested": 2, "store_false": 1}
    copy = home.folder / "rotated.json.gz"
    copy.write_bytes(gzip.compress(json.dumps([pair("d"), *records], indent=1).encode()))
    assert home.read(copy).traces == 1
    assert home.texts() == [f"u:{asked}\na:At six.<end>" for asked in "abd"]


def test_a_bad_record_is_named_and_nothing_is_stored_until_it_is_skipped(home):
    records = [pair("a"), {"level": "info"}, pair("b")]
    with pytest.raises(UserError, match=r"log\.jsonl, line 2: no field .* --skip-bad"):
        home.ingest(records)
    assert (home.traces(), list(home.config.home.glob("draftloop-*"))) == ([], [])
    result = home.ingest(records, settings={"reading.skip_bad": True})
    assert (result.traces, result.reasons) == (2, {"bad": 1})


def test_an_ingest_that_breaks_off_is_completed_by_the_next(home, monkeypatch):
    records, write, calls = [pair(x) for x in "abc"], traffic.write_traces, iter([True, False])

    def fill_the_disk(*arguments):
        if not next(calls, True):
            raise OSError(28, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(pipeline, "_FILE_TRACES", 1)
    monkeypatch.setattr(traffic, "write_traces", fill_the_disk)
    with pytest.raises(UserError, match="No space left"):
        home.ingest(records)
    assert home.ingest(records).traces == 2
    assert home.texts() == [f"u:{asked}\na:At six.<end>" for asked in "abc"]


def test_a_batch_is_joined_with_its_input_in_any_order(home):
    succeeded = {"type": "succeeded", "message": {"type": "message", **assistant("Three.")}}
    outputs = [batch_output("2", "Two."), batch_output("1", "One.")]
    outputs += [{"custom_id": "3", "result": succeeded}, {"custom_id": "4", "error": {"code": "x"}}]
    inputs = [batch_input(name, f"{name}?") for name in "1245"]
    inputs += [{"custom_id": "3", "params": {"messages": [user("3?")]}}]
    files = [logs.write(home.folder / x, y) for x, y in [("out.jsonl", outputs), ("in", inputs)]]
    with pytest.raises(UserError, match=r"out\.jsonl, line \d: .* name its input file too"):
        home.read(files[0])
    other = logs.write(home.folder / "other.jsonl", [batch_input("1", "Another?")])
    with pytest.raises(UserError, match=r"line 2: two requests .*other\.jsonl, line 1"):
        home.read([*files, other])
    assert home.read(files).reasons == {"failed": 1, "no_answer": 1}
    assert home.texts() == ["u:1?\na:One.<end>", "u:2?\na:Two.<end>", "u:3?\na:Three.<end>"]


def test_chunks_on_a_line_each_are_joined_by_their_request(home):
    lines = [{"request_id": x, "request": {"messages": [user(x)]}} for x in "ab"]
    for finish, text in (None, "So "), ("stop", "is {}."):
        lines += [
            {"request_id": x, "chunk": logs.chunk(finish, content=text.format(x))} for x in "ab"
        ]
    home.ingest(lines)
    assert home.texts() == ["u:a\na:So is a.<end>", "u:b\na:So is b.<end>"]


def test_an_exported_table_of_spend_logs_is_read(home):
    request, response = map(json.dumps, pair().values())
    row = {"request_id": "a", "startTime": "2026-03-01 12:00:00.5", "end_user": "ann", "user": ""}
    row |= {"messages": "{}", "response": response, "proxy_server_request": request}
    with (file := home.folder / "spend.csv").open("w") as table:
        csv.writer(table).writerows([row, row.values()])
    home.read(file)
    assert [(x.created, x.senders) for x in home.traces()] == [(1772366400.5, (user_key("ann"),))]


def test_only_the_targets_requests_are_taken_from_a_log_of_several_models(home, caplog):
    mixed = [pair("a", model="gpt-x"), pair("b", model="prod")]
    with pytest.raises(UserError, match=r"The log has gpt-x, prod\. Pass --model"):
        home.ingest(mixed)
    with pytest.raises(UserError, match="No request is to prdo"):
        home.ingest(mixed, models="prdo")
    own = pair("c", model=f"hosted_vllm/{Path(home.config.target).name}")
    assert home.ingest([*mixed, own, pair("d")]).reasons == {"other_model": 2}
    assert home.ingest(mixed, models="prod").traces == 1
    assert home.ingest([pair("e", model="alias")]).traces == 1
    assert "only model, alias, is taken to be" in caplog.text
    assert [text[2] for text in home.texts()] == [*"bcde"]


def test_forget_reaches_a_user_by_any_id_and_the_log_does_not_bring_them_back(home):
    ids = [{"user": "ann"}, {"safety_identifier": "ann"}, {"metadata": {"user_id": "ann"}}]
    ids += [{"user": "a", "safety_identifier": "b", "metadata": {"user_id": "ann"}}]
    records = [pair(str(at), **x) for at, x in enumerate(ids)] + [pair("kept", user="bob")]
    home.ingest(records)
    assert home.command("forget", "--user", "ann")["traces"] == 4
    unseen = [pair("old", created=NOW - DAY, user="ann"), pair("undated", user="ann")]
    assert home.ingest(records + unseen).reasons == {"forgotten": 6, "already_ingested": 1}
    assert home.texts() == ["u:kept\na:At six.<end>"]
    assert home.ingest([pair("later", created=time.time(), user="ann")]).traces == 1


def test_a_user_and_store_false_count_wherever_the_record_has_them(home):
    def records(name, **said):
        ids = {"prompt_token_ids": [1, len(said), *name.encode()], "token_ids": [4, 5]}
        asked, answered = pair(f"half {name}").values()
        return [
            {"request": said, "response": ids},
            {"request": said | {"body": pair(f"http {name}")["request"]}, "response": answered},
            said | pair(f"outer {name}"),
            said | {"standard_logging_object": pair(f"inner {name}") | {"metadata": {"a": 1}}},
            {"request_id": name, **asked, **said},
            {"request_id": name, "response": answered, "metadata": {"took": 1}, "user": "proxy"},
        ]

    litellm = [{"user_api_key_user_id": "ann"}, {"user_api_key_end_user_id": "ann"}]
    users = [{"user": "ann"}, *({"metadata": x} for x in ({"user_id": "ann"}, *litellm))]
    log = [record for at, x in enumerate(users) for record in records(str(at), **x)]
    result = home.ingest(log + records("private", store=False))
    assert (result.traces, result.reasons) == (20, {"store_false": 5})
    assert home.command("forget", "--user", "ann")["traces"] == 20


def test_what_a_killed_ingest_had_read_goes_with_the_next_sweep(home):
    home.ingest([pair()])
    (killed := home.config.home / "draftloop-killed" / "tmp").mkdir(parents=True)
    (killed.parent / "scratch.lock").touch()
    (killed / "staging.db").write_text("Tide?")
    home.command("forget", "--all")
    assert not killed.parent.exists()


def test_forget_goes_by_the_requests_own_times_and_bars_them_on_every_route(home):
    records = [
        pair("old", created=NOW - 30 * DAY),
        pair("soon", created=NOW + DAY),
        pair("undated"),
    ]
    home.ingest(records, route="sql")
    assert home.command("forget", "--before", "20d")["traces"] == 1
    assert home.command("forget", "--route", "other")["traces"] == 0
    assert home.command("forget", "--all")["traces"] == 2
    for route in "sql", "default":
        assert home.ingest(records, route=route).reasons == {"forgotten": 3}
    assert home.ingest([pair("another")]).traces == 1


def test_an_old_log_is_kept_for_the_retention_time_and_then_stays_out(home, monkeypatch):
    records, days = [pair(created=NOW - 90 * DAY)], {"capture.retention_days": 3}
    assert home.ingest(records, settings=days).retention_days == 3
    for later, left in (2, 1), (4, 0):
        monkeypatch.setattr(time, "time", partial(float, NOW + later * DAY))
        assert home.ingest(records, settings=days).traces == 0
        assert len(home.traces()) == left


def test_traces_beyond_the_size_bound_are_counted(home, monkeypatch):
    monkeypatch.setattr(pipeline, "_FILE_TRACES", 1)
    records = [pair(str(at), created=NOW - at) for at in range(6)]
    result = home.ingest(records, settings={"capture.traces_gib": 12_000 / 2**30})
    assert 0 < result.traces == 6 - result.reasons["over_size_bound"] < 6
    assert home.texts() == [f"u:{at}\na:At six.<end>" for at in range(result.traces)]
    assert home.ingest(records).traces == 0


def test_a_conversation_falls_on_one_side_but_shared_examples_do_not(home):
    turns = [user("a"), assistant("bb"), user("c"), assistant("dd"), user("e"), assistant("ff")]
    home.ingest([{"messages": turns[:count]} for count in (2, 4, 6)])
    assert len({entry.split_key for entry in home.entries()}) == 1
    shots = [user("1+1"), assistant("2")]
    home.ingest([{"messages": [*shots, user(f"{x}+1"), assistant("More.")]} for x in range(9)])
    assert len({entry.split_key for entry in home.entries()}) == 1 + 9


def test_an_old_log_is_new_to_a_retrain_and_no_evidence_for_a_trial_or_the_report(home):
    home.ingest([pair(text, created=NOW - 30 * DAY) for text in tiny.sentences(30)])
    entries, learn = home.entries(), LearnConfig(canary_requests=4, canary_share=0.5)
    chosen = choose_traces(entries, NOW, learn)
    assert len(chosen.new + chosen.recent) == len(entries)
    assert choose_traces(entries, chosen.until, learn).new == []
    trial = Standing(champion=1, challenger=2, canary=Trial(2, 1, NOW))
    assert next_move(trial, entries * 10, learn) is None
    assert next_move(trial, [replace(x, steps=3) for x in entries] * 10, learn).action == "drop"
    assert live_figures(home.traces()) is None


def test_retrain_learns_from_a_log_alone_and_forget_finds_that_version(home, target):
    prompts = [tiny.encode(target, text) for text in tiny.sentences(100)]
    records = [
        {"prompt_token_ids": prompt, "token_ids": x.text[len(prompt) :], "ts": NOW - 30 * DAY}
        for prompt, x in zip(prompts, tiny.run(target, prompts, tiny.greedy(32)), strict=True)
    ]
    home.ingest(records)
    settings = live.QUICK | {"engine.device": "cpu"}
    result = draftloop.retrain(home.config.target, home=home.config.home, settings=settings)
    assert (result.version, result.challenger) == (1, True), result
    assert result.tokens_per_step > 1.5
    shutil.rmtree(Traffic.all(home.config.home)[0].folder)  # as retention would
    assert [x["version"] for x in home.command("forget", "--before", "20d")["versions"]] == [1]
