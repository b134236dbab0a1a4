"""Versions that are made for a server, and the loop with no proxy in the path."""

import shlex
import time
from dataclasses import replace

import httpx2
import numpy as np
import pytest
import torch

from draftloop.backends.slot import WEIGHTS, DrafterSlot
from draftloop.backends.upstream import WrongShape, connect
from draftloop.config import BackendConfig, LearnConfig, TrainingConfig
from draftloop.data.traces import Trace
from draftloop.data.traffic import Traffic
from draftloop.drafters.parts.vocabulary import FixedVocabulary
from draftloop.drafters.trained.dflash import DFlash
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.engine.replay import tokens_per_step
from draftloop.errors import UserError
from draftloop.pipelines import learner
from draftloop.pipelines.evaluation import Contender
from draftloop.pipelines.first_version import distilling_for
from draftloop.pipelines.import_drafter import register_imported
from draftloop.pipelines.runtime import ServerRuntime, runtime_of
from draftloop.pipelines.starter import export_starter, starting_arguments
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.registry.portable import export_drafter
from draftloop.registry.portable.fitting import export_for
from draftloop.registry.slots import record_slot
from draftloop.rollout import promotion
from draftloop.rollout.exports import Exports
from draftloop.rollout.fleet import record_upstreams
from tests import tiny
from tests.backends.test_plugin_checks import put
from tests.fake_upstream import FakeUpstream
from tests.rollout.servers import (
    VOCABULARY,
    add_version,
    ask,
    trained_for,
    version_in,
    with_upstreams,
    write_starter,
)
from tests.stores import register


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("eagle3", {"layers": 2, "mlp_ratio": 3, "taps": [1, 4, 5], "norm_output": True}),
        ("eagle3", {"vocab_size": 1000}),
        ("dflash", {"mask_token": 7, "layers": 2}),
        ("dflash", {"vocab_size": 1000}),
    ],
)
def test_a_version_has_the_servers_shape_whatever_the_recipe_says(
    config, route, target, samples, tmp_path, kind, options
):
    slot = DrafterSlot.of_export(write_starter(config, tmp_path / "s", kind, **options), 2)
    runtime = ServerRuntime(route, target, slot)
    drafter = trained_for(runtime, samples[:2], kind="auto", options={"mlp_ratio": 5, "copy": True})
    export_for(drafter, slot, tmp_path / "export")
    assert slot.misfit(tmp_path / "export") is None and not drafter.config.copy
    assert drafter.layout.depths == 2


@pytest.mark.parametrize("option", ["correction_rank", "confidence", "from_anchor"])
def test_a_dspark_is_refused_by_name_before_it_is_trained_for_a_server(
    config, route, target, tmp_path, option
):
    slot = DrafterSlot.of_export(write_starter(config, tmp_path / "s", "dflash"), 2)
    runtime = ServerRuntime(route, target, slot)
    assert not runtime.recipe(TrainingConfig(kind="dflash", options={option: 0})).options[option]
    with pytest.raises(UserError, match=f"cannot swap in a dflash with the option {option}"):
        runtime.recipe(TrainingConfig(kind="dflash", options={option: 1}))


def test_a_server_that_copies_gets_versions_that_copy_and_is_gated_as_it_drafts(
    config, route, target, samples, tmp_path
):
    starter = write_starter(config, tmp_path / "s", format_name="vllm-plugin", longest_match=4)
    with FakeUpstream(config.target, starter, real=True) as server:
        record_upstreams(config := with_upstreams(config, server), route)
        runtime = runtime_of(route, target)
        drafter = trained_for(runtime, samples[8:], options={"copy": False})
        assert drafter.config.copy and drafter.config.longest_match == 4
        save_drafter(drafter, folder := tmp_path / "version")
        promotion.promote(config, register(route, folder, **runtime.add_export(folder)), False)
        assert route.facts(1)["export"] == "vllm-plugin"
        with connect(server.url) as client:
            ask(server, [x.text[: x.prompt_length] for x in samples[:4]], tokens=40)
            live = client.counters().tokens_per_step
    contender, scorer = (
        Contender(runtime.usable(1, route), samples[:4]),
        runtime.scorer(config.engine),
    )
    [copying], [plain] = scorer.compare(contender), replace(scorer, copies=False).compare(contender)
    assert tokens_per_step(copying.recent) == pytest.approx(live, rel=0.03)
    assert copying.recent != plain.recent

    # A server that cannot copy is sent the plain export, and refuses the other.
    other = write_starter(config, tmp_path / "other")
    with Exports(lambda: target) as exports, FakeUpstream(config.target, other) as server:
        sent = exports.of(route, 1, DrafterSlot.of_export(other, 3))
        assert not DrafterSlot.of_export(sent, 3).copies
        with connect(server.url) as client, pytest.raises(WrongShape, match="method is draftloop"):
            client.load(folder / "export", "1")
        with httpx2.Client(base_url=server.url, trust_env=False) as http:
            assert "cannot copy" in put(http, (folder / "export" / WEIGHTS).read_bytes()).text
        assert server.swaps == []


def test_only_a_vllm_of_our_own_is_planned_to_copy(config, route, target):
    def planned(kind, **options):
        own = replace(config, training=TrainingConfig(kind=kind, options=options))
        return distilling_for(
            replace(own, backend=BackendConfig(kind="vllm")), route, target, "vllm"
        )

    assert planned("eagle3").slot.copies
    assert not planned("eagle3", copy=False).slot.copies and not planned("dflash").slot.copies


def test_an_embedding_that_the_server_holds_apart_is_sent_too(config, target, tmp_path):
    starter = write_starter(config, tmp_path / "s", format_name="speculators", vocab_size=1000)
    slot = DrafterSlot.of_export(starter, 3)
    export_for(Eagle3(target), slot, tmp_path / "export")
    assert "embed_tokens.weight" in slot.tensors and slot.misfit(tmp_path / "export") is None


def test_rows_are_exchanged_for_the_tokens_that_traffic_needs(target, checkpoint):
    counts, held = torch.tensor([0, 0, 1, 0, 1, 5]), np.array([1, 3, 4])
    assert FixedVocabulary(4).choose(counts, held).tolist() == [1, 2, 4, 5]
    assert FixedVocabulary(2, (0, 3)).choose(counts, held).tolist() == [0, 3]
    tokens = torch.arange(100, 200)
    exchanged = load_drafter(checkpoint, target).with_vocabulary(tokens)
    assert torch.equal(exchanged.head.lm_head.weight, target.head_weight[tokens].float())


def test_the_starter_comes_with_its_command_and_takes_the_champions_shape(
    config, route, target, checkpoint, tmp_path
):
    words = shlex.split(export_starter(config, tmp_path / "first", "vllm").command)
    assert words[:4] == ["VLLM_PLUGINS=draftloop", "vllm", "serve", config.target]
    assert "--per-request-spec-decode-metrics" in words
    with pytest.raises(UserError, match="only eagle3 and dflash"):
        export_starter(replace(config, training=TrainingConfig(kind="medusa")), tmp_path, "vllm")

    route.promote(register(route, checkpoint))
    assert starting_arguments(config, tmp_path / "second")[0] == "--speculative-config"
    slot = DrafterSlot.of_export(tmp_path / "second", 3)
    assert slot.starter and ServerRuntime(route, target, slot).fits(1, route)


@pytest.mark.parametrize("role", ["inherited champion", "challenger"])
def test_a_vllm_of_our_own_does_not_copy_if_that_would_shut_out_its_only_version(
    config, route, target, samples, tmp_path, role
):
    config = replace(config, training=TrainingConfig(options={"vocab_size": VOCABULARY}))
    starting_arguments(config, tmp_path / "empty", copying=True)
    assert DrafterSlot.of_export(tmp_path / "empty", 3).copies

    record_slot(route, DrafterSlot.of_export(write_starter(config, tmp_path / "plain"), 3))
    version = add_version(route, target, samples, tmp_path / "version")
    if role == "challenger":
        route.set_alias("challenger", version)
    else:
        route.promote(version)
        config = replace(config, route="math")
    starting_arguments(config, tmp_path / "own", copying=True)
    slot = DrafterSlot.of_export(tmp_path / "own", 3)
    assert ServerRuntime(route, target, slot).fits(version, route)


def test_a_first_version_is_compared_with_a_champion_of_the_other_kind(
    config, route, target, samples
):
    config = replace(config, backend=BackendConfig(kind="vllm"))
    planned = distilling_for(config, route, target, "vllm")
    champion = DFlash(target, DFlash.settled(target, DFlash.Config(taps=(2, 3, 4))))
    [scores] = planned.scorer(config.engine).compare(Contender(champion, samples[:1]))
    assert planned.slot.method == "eagle3" and tokens_per_step(scores.recent) >= 1


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (TrainingConfig(kind="dflash"), "SGLang can swap only eagle3"),
        (TrainingConfig(options={"layers": 2}), "cannot be exported.*layers"),
    ],
)
def test_what_sglang_cannot_run_or_swap_is_refused_before_any_training(
    config, route, target, tmp_path, recipe, cause
):
    config = replace(config, training=recipe, backend=BackendConfig(kind="vllm"))
    with pytest.raises(UserError, match=cause):
        distilling_for(config, route, target, "sglang")
    with pytest.raises(UserError, match=cause):
        export_starter(config, tmp_path / "starter", "sglang")


def test_nothing_is_trained_to_replace_the_users_own_drafter_until_it_is_imported(
    config, route, target, checkpoint, tmp_path
):
    export_drafter(load_drafter(checkpoint, target), theirs := tmp_path / "theirs", "vllm")
    record_slot(route, DrafterSlot.of_export(theirs, 3))
    with pytest.raises(UserError, match="draftloop import FOLDER"):
        learner.retrain(config)
    register_imported(config, str(theirs))
    runtime_of(route, target).check()
    assert runtime_of(route, target).usable(1, route).kind == "eagle3"


def test_from_cron_with_no_proxy_a_version_is_trained_gated_tried_and_promoted(
    config, route, target, samples, tmp_path
):
    created = time.time()
    traces = [
        Trace(x.text, x.prompt_length, "{}", route.route, created=created, id=str(n))
        for n, x in enumerate(samples)
    ]
    Traffic(config.home, route.name).add(target.source.fingerprint, traces, [], ())
    learn = LearnConfig(held_out=0.25, least_answers=6, canary_requests=6, poll_seconds=0.01)
    config = replace(config, learn=learn, training=TrainingConfig(epochs=4, learning_rate=2e-2))
    prompts = [tiny.encode(target, text) for text in tiny.sentences(2, seed=5)]

    with FakeUpstream(config.target, write_starter(config, tmp_path / "s"), real=True) as server:
        plain = ask(server, prompts)
        first = learner.retrain(own := with_upstreams(config, server))
        assert (first.version, first.challenger, first.error) == (1, True, None)
        assert first.tokens_per_step > 1.3 and route.facts(1)["export"] == "vllm"
        assert float(route.facts(1)["chain.vllm.tokens_per_step"]) > 1.3
        for _ in range(6):
            assert route.champion() is None and ask(server, prompts) == plain
            learner.retrain(own)
        assert route.champion() == 1 and "3 intervals" in route.facts(1)["rollout"]
        assert list(map(version_in, server.swaps)) == [1, None, 1, None, 1, None, 1]

        with connect(server.url) as client:
            before = client.counters()
            ask(server, [x.text[: x.prompt_length] for x in samples[:6]], tokens=40)
            live = client.counters().since(before).tokens_per_step
    runtime = runtime_of(route, target)
    drafter = runtime.usable(1, route)
    [scores] = runtime.scorer(config.engine).compare(Contender(drafter, samples[:6]))
    assert tokens_per_step(scores.recent) == pytest.approx(live, rel=0.05)
    assert len(drafter.vocabulary) == VOCABULARY
