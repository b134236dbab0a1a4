"""A drafter with a window keeps a draft KV of constant size, and drafts as if it kept it all."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from draftloop.backends.slot import DrafterSlot
from draftloop.drafters.hybrid import hybrid_of
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.drafters.training_free.lookup import Lookup
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.registry.portable import export_drafter, import_drafter
from draftloop.registry.portable.fitting import as_in_slot, slot_options
from tests import tiny
from tests.engine.graphed import for_slots, graphed, is_empty

pytestmark = pytest.mark.xdist_group("family")


def with_window(family, name, window):
    trained = family.load(name)
    drafter = Eagle3(family.target, replace(trained.config, window=window))
    drafter.load_tensors(trained.tensors())
    return drafter


def prompt_of(target, length):
    return tiny.encode(target, " ".join(tiny.sentences(30)))[-length:]


def watched(engine, drafter, length, pool):
    """The drafts accepted at each step, and the most pages of draft KV that were held."""
    engine.add(
        request := engine.request(prompt_of(engine.target, length), tiny.greedy(50), drafter)
    )
    most = 0
    while engine.busy:
        engine.step()
        most = max(most, pool().size - pool().free)
    assert pool().free == pool().size
    return request.accepted, most


@pytest.mark.parametrize("name", ["eagle3", "eagle3:deep"])
@pytest.mark.parametrize("on_device", [False, True])
def test_it_drafts_as_with_all_its_pages_and_holds_no_more_for_a_long_text(family, name, on_device):
    def drafted(length, frees=True):
        drafter = for_slots(with_window(family, name, 17))
        if not frees:
            drafter.kv_cache.window = drafter.kv_cache.lookback = 0
        if not on_device:
            engine = Engine(family.target, EngineConfig(budget=7))
            return watched(engine, drafter, length, lambda: drafter.kv_cache.pool)
        engine = graphed(family.target, budget=7)
        slots = engine.launcher.on_device.weights.slots
        found = watched(engine, drafter, length, lambda: slots[0].kv.pool)
        assert is_empty(engine)
        return found

    (_, short), (accepted, long), (expected, whole) = drafted(64), drafted(192), drafted(192, False)
    assert accepted == expected and sum(accepted) > 5
    assert long <= short + 1 <= 7 and whole >= 15


@pytest.mark.parametrize("paired", [False, True])
def test_its_prefill_takes_only_the_hidden_states_of_its_window(family, monkeypatch, paired):
    drafter = own = with_window(family, "eagle3", 20)
    if paired:
        drafter = hybrid_of(Eagle3, Lookup)(family.target, None, [own, Lookup(family.target)])
    drafter.pack(family.target.kernels)
    seen, observe = [], own.observe
    monkeypatch.setattr(own, "observe", lambda *x: (seen.extend(x[1]), observe(*x)))
    prompt = prompt_of(family.target, 200)
    [request] = tiny.run(family.target, [prompt], tiny.greedy(8), drafter, budget=3)
    assert len(seen[0].taps) == 20 and seen[0].text[:200] == prompt and request.drafted


def test_a_new_drafter_has_a_window_and_a_stored_one_without_it_has_none(family):
    stored = load_drafter(Path(__file__).parents[1] / "fixtures" / "checkpoint-1", family.target)
    assert (stored.lookback, family.load("eagle3").lookback) == (0, 256)


@pytest.mark.parametrize(("format_name", "window"), [("vllm", 256), ("sglang", 0)])
def test_a_server_has_the_window_if_it_can_and_the_gate_scores_as_it_runs(
    family, format_name, window, tmp_path
):
    drafter = family.load("eagle3")
    exported = export_drafter(drafter, tmp_path, format_name)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["sliding_window"] or 0) == window
    assert any("no window" in note for note in exported.notes) == (not window)
    assert ("--disable-hybrid-kv-cache-manager" in exported.command) == bool(window)
    slot = DrafterSlot.of_export(tmp_path, 3)
    new = Eagle3.settled(family.target, Eagle3.Config(**slot_options(slot, family.target)))
    assert Eagle3(family.target, new).lookback == as_in_slot(drafter, slot).lookback == window


def test_vllm_keeps_its_kv_groups_for_a_target_with_windows_of_its_own(tmp_path):
    target = tiny.load(tiny.write_target(tmp_path / "target", kind="mistral", sliding_window=32))
    drafter = Eagle3(target, Eagle3.settled(target, Eagle3.Config()))
    assert "--disable-hybrid" not in export_drafter(drafter, tmp_path / "out", "vllm").command


def new_eagle3(target, **options):
    drafter = Eagle3(target, Eagle3.settled(target, Eagle3.Config(**options)))
    with torch.no_grad():
        drafter.head.set_vocabulary(torch.from_numpy(drafter.vocabulary))
    return drafter


def slot_with(target, window, folder):
    export_drafter(new_eagle3(target, window=window), folder, "vllm")
    return DrafterSlot.of_export(folder, 3)


@pytest.mark.parametrize(("own", "servers"), [(0, 64), (64, 0), (32, 64)])
def test_a_version_made_for_other_servers_is_scored_with_the_window_of_these(
    target, own, servers, tmp_path
):
    earlier, slot = (
        slot_with(target, own, tmp_path / "a"),
        slot_with(target, servers, tmp_path / "b"),
    )
    assert as_in_slot(new_eagle3(target, **slot_options(earlier, target)), slot).lookback == servers


def test_a_version_made_for_vllm_can_be_exported_for_sglang(target, tmp_path):
    drafter = new_eagle3(target, **slot_options(slot_with(target, 64, tmp_path / "a"), target))
    export_drafter(drafter, tmp_path / "b", "sglang")
    assert (drafter.lookback, DrafterSlot.of_export(tmp_path / "b", 3).window) == (64, 0)


def test_an_import_with_no_window_is_stored_as_older_replicas_read_it(target, tmp_path):
    slot_with(target, 0, tmp_path / "export")
    save_drafter(import_drafter(str(tmp_path / "export"), target)[0], tmp_path)
    manifest = json.loads((tmp_path / "config.json").read_text())
    assert (manifest["draftloop_format"], manifest["options"]["feature_loss"]) == (1, 0)
