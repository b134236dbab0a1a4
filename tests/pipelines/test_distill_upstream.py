"""`distill --upstream`, against fakes. Only the last test starts Ray."""

import json
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import pytest

from draftloop.backends import pool
from draftloop.backends.slot import DrafterSlot
from draftloop.backends.upstream import Unreachable
from draftloop.config import UPSTREAM_KEY, BackendConfig
from draftloop.data.traces import Trace, read_traces
from draftloop.errors import UserError
from draftloop.pipelines import distill as pipeline
from draftloop.pipelines import sharding
from draftloop.pipelines.dry_run import distillation_cost
from draftloop.pipelines.generate import SampleWriter
from draftloop.pipelines.retrain import Retrainer
from draftloop.pipelines.starter import export_starter
from draftloop.registry.resolve import open_target
from draftloop.train.trainer import train
from tests import tiny
from tests.fake_extractor import FakeExtractor
from tests.fake_upstream import FakeUpstream
from tests.processes import DRAFTLOOP, started
from tests.quantized import LAYERS, quantized_copy

PROMPTS = 12


@pytest.fixture
def config(config, target_folder, tmp_path, monkeypatch):
    """For a quantized copy of the tiny target, of which only the outer weights are here."""
    monkeypatch.setattr(pool, "REST_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(sharding, "SHARD_PROMPTS", 4)
    (quantized_copy(target_folder, folder := tmp_path / "fp8") / LAYERS).unlink()
    prompts = str(tiny.write_prompts(tmp_path / "prompts.jsonl", PROMPTS))
    return replace(
        config,
        target=str(folder),
        engine=replace(config.engine, tuned=False),
        distill=replace(config.distill, prompts=prompts, max_tokens=8, held_out=0.2),
        training=replace(config.training, steps=4),
    )


@pytest.fixture
def extractor(config, target_folder, tmp_path):
    layers, folder = (2, 3, 4, 7), tmp_path / "shared"
    with FakeExtractor(config.target, layers, folder, weights=target_folder) as fake:
        yield fake


@pytest.fixture
def no_ray(monkeypatch):
    """Each stage's own code runs in this process."""

    def store_samples(load, extractor, cluster, corpus, need):
        writer = SampleWriter(load, corpus, extractor)
        for index in corpus.pending():
            writer({"shard": index})

    monkeypatch.setattr(pipeline.connection, "connect", lambda *_: nullcontext(True))
    monkeypatch.setattr(pipeline, "_needs", lambda _, __, *phases: [[None] for _ in phases])
    monkeypatch.setattr(pipeline, "await_room", lambda *_: None)
    monkeypatch.setattr(pipeline, "store_samples", store_samples)
    monkeypatch.setattr(pipeline, "train", lambda *call: train(*call[:3]))


def served_by(config, *servers, extractor=None):
    urls = [server.url for server in servers]
    return replace(
        config, backend=BackendConfig(upstreams=urls, extractor=extractor and extractor.url)
    )


def traces(config):
    return [x for path in config.home.glob("traces/*/*.parquet") for x in read_traces(path)]


def test_servers_share_the_prompts_and_a_rerun_asks_only_what_is_missing(config):
    with FakeUpstream(config.target) as one, FakeUpstream(config.target) as other:
        one.delay = other.delay = 0.02
        pipeline.generate_only(config := served_by(config, one, other))
        assert min(len(one.seen), len(other.seen)) >= PROMPTS // 4
        next(config.home.glob("traces/*/*.parquet")).unlink()
        pipeline.generate_only(config)
    assert len(one.seen) + len(other.seen) == PROMPTS + 4
    target = open_target(config)[0]
    expected = [[*tiny.encode(target, text), *b"abcdefgh"] for text in tiny.sentences(PROMPTS)]
    assert sorted(trace.text for trace in traces(config)) == sorted(expected)


def test_a_follow_up_is_asked_after_the_servers_answer(config, tmp_path):
    records = [{"turns": [text, "why"]} for text in tiny.sentences(PROMPTS)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    with FakeUpstream(config.target) as server:
        pipeline.generate_only(served_by(config, server))
    source = open_target(config)[0].source
    ending = f"a:{source.decode(b'abcdefgh')}\nu:why\na:"
    asked = (source.decode(trace.text[: trace.prompt_length]) for trace in traces(config))
    assert Counter(text.endswith(ending) for text in asked) == {True: PROMPTS, False: PROMPTS}


def test_a_server_that_fails_is_passed_over_and_the_last_one_is_named(config):
    with FakeUpstream(config.target) as one, FakeUpstream(config.target) as other:
        servers = pool.Pool([one.url, other.url], config.target)
        one.status = 503
        assert servers.call(lambda server: server.version() and server.url) == other.url
        other.stop()
        with pytest.raises(Unreachable, match=f"{one.url}|{other.url}"):
            servers.call(lambda server: server.version())
        one.status = None
        assert servers.call(lambda server: server.version() and server.url) == one.url
        pipeline.generate_only(served_by(config, other, one))
    assert len(traces(config)) == PROMPTS


def test_what_is_missing_is_named_before_any_prompt_is_sent(config, extractor):
    with pytest.raises(UserError, match=f"{LAYERS} is missing.*--upstream"):
        pipeline.distill(config)
    with FakeUpstream(config.target) as server:
        with pytest.raises(UserError, match=r"(?s)--extractor.*vllm serve.*\[2, 3, 4, 7\]"):
            pipeline.distill(served_by(config, server))
        with pytest.raises(UserError, match="both the extractor and an upstream"):
            pipeline.distill(served_by(config, extractor, extractor=extractor))
        extractor.context = 60
        with pytest.raises(UserError, match="exceed the context of 60"):
            long = replace(config, distill=replace(config.distill, max_tokens=50))
            pipeline.distill(served_by(long, server, extractor=extractor))
    assert server.seen == []


def test_a_first_version_starts_a_server_and_the_next_fits_it(config, extractor, no_ray, tmp_path):
    with FakeUpstream(config.target) as server:
        server.plugin = False
        first = pipeline.distill(served_by(config, server, extractor=extractor))
    assert first.champion and "draftloop export 1 DIR --format vllm" in first.next_step
    route = open_target(config)[1]
    with (
        route.download(1, export=True) as export,
        FakeUpstream(config.target, export, draft_tokens=5) as server,
    ):
        again = replace(config, training=replace(config.training, kind="auto", steps=6))
        second = pipeline.distill(served_by(again, server, extractor=extractor))
        with route.download(2, export=True) as newer:
            assert DrafterSlot.of_export(export, 5).misfit(newer) is None
    assert (second.kind, route.facts(2)["budget"], route.facts(2)["compared_with"]) == (
        "eagle3",
        "5",
        "1",
    )
    assert not list(extractor.folder.iterdir())


def test_a_dry_run_times_the_servers_and_stores_nothing(config, extractor, tmp_path):
    dflash = replace(
        config, training=replace(config.training, kind="dflash", options={"taps": [3]})
    )
    starter = export_starter(dflash, tmp_path / "starter", "vllm").folder
    with FakeUpstream(config.target, starter) as server:
        found = distillation_cost(served_by(config, server, extractor=extractor))
    assert found.prompts == PROMPTS and min(found.answering_minutes, found.training_minutes) > 0
    assert found.disk_gib == found.tokens * 2 * 2 * 32 / 2**30  # the server's one tap, and the last
    assert not traces(config)


def test_retraining_rebuilds_samples_with_the_extractor(config, extractor):
    retrainer = Retrainer(served_by(config, extractor=extractor), *open_target(config))
    extractor.context, fingerprint = 60, retrainer.target.source.fingerprint
    stored = [Trace([*range(n)], 9, "{}", "default", id=str(n)) for n in (20, 90)]
    retrainer.traffic.add(fingerprint, stored, (), (), 1000)
    samples = retrainer.samples(retrainer.entries(), (2, 4))
    assert sorted(x.taps.shape for x in samples) == [(19, 2, 32), (59, 2, 32)]


@pytest.mark.ray
def test_states_are_streamed_and_the_key_is_kept_nowhere(config, extractor, monkeypatch):
    monkeypatch.setenv(UPSTREAM_KEY, key := "sk-harbour-tides")
    with FakeUpstream(config.target, key=key) as server:
        extractor.key = key
        flags = (
            "--target",
            config.target,
            "--home",
            config.home,
            "--prompts",
            config.distill.prompts,
        )
        servers = "--upstream", server.url, "--extractor", extractor.url, "--max-tokens", 8
        sets = "--set", "training.stream_taps=true", "--set", "training.steps=4"
        with started(*DRAFTLOOP, "distill", *flags, *servers, *sets) as command:
            assert "draftloop export 1" in command.finish()
            assert key not in command.stderr
    assert not list(config.home.glob("lessons/*/*"))
    files = (path for path in config.home.rglob("*") if path.is_file())
    assert [path for path in files if key.encode() in path.read_bytes()] == []
