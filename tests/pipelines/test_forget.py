"""Which versions a `forget` taints, whatever has happened to their lineage, and what follows."""

import json
import shutil
import time
from dataclasses import replace

import pytest

from draftloop.data.traces import Trace
from draftloop.data.traffic import Selection, Traffic, user_key
from draftloop.errors import UserError
from draftloop.pipelines.forget import forget
from draftloop.registry.standing import PINNED
from draftloop.rollout import controller, succession
from draftloop.rollout.succession import SUCCESSOR, Place, clean_versions, needs_successor
from tests.pipelines.lineages import learned
from tests.stores import register


def forgetting(config, user=None, **choices):
    selection = replace(Selection(0, time.time(), user and user_key(user)), **choices)
    return [(entry.route, entry.version) for entry in forget(config.locations, selection).versions]


def released(route, useless, ids):
    """A version as the first release stored it. With no ids, its run has been collected."""
    version, mlflow = register(route, useless, data_until=1000.0), route.store.client
    if ids is not None:
        run_id = mlflow.get_model_version(route.name, version).run_id
        mlflow.log_text(run_id, json.dumps({"draftloop_format": 1, "traces": ids}), "sources.json")
    return version


def test_descendants_are_found_after_their_traces_expired_and_their_ancestors_were_pruned(
    config, route, useless
):
    sql = route.sibling("sql")
    learned(route, useless, ["ann"])
    learned(route, useless, ["bob"], parent=(route, 1), until=2000.0)
    learned(sql, useless, ["eve"], parent=(route, 2), until=3000.0)
    learned(route, useless, ["bob"], until=4000.0)
    assert controller.prune(route, keep=1) == [1, 2]
    assert forgetting(config, "nobody") == forgetting(config, "ann", after=1001) == []
    assert forgetting(config, "ann", route="sql") == []
    assert forgetting(config, "ann") == [("sql", 1)]
    assert [str(place) for place in clean_versions(sql)] == ["default/3"]
    assert forgetting(config, after=3500) == [("default", 3)]


def test_a_forget_while_the_registry_is_down_taints_versions_of_both_formats(
    config, route, useless, monkeypatch
):
    trace = Trace([1, 2], 1, "{}", "default", id="x", user=user_key("ann"))
    Traffic(config.home, route.name).add("f", [trace], [], ())
    released(route, useless, ["y"])
    released(route, useless, ["y", "x"])
    learned(route, useless, ["ann"])
    with monkeypatch.context() as patch, pytest.raises(UserError, match="1 traces are deleted"):
        patch.setattr("draftloop.pipelines.forget.find_routes", lambda *_: 1 / 0)
        forgetting(config, "ann")
    assert [place.version for place in clean_versions(route)] == [1]
    assert forgetting(config, "ann") == [("default", 2), ("default", 3)]
    assert forgetting(config, "bob") == []


@pytest.mark.parametrize("loss", ["collected", "deleted", "damaged", "parent"])
def test_a_version_whose_lineage_is_lost_is_tainted_by_any_forget(config, route, useless, loss):
    if loss == "collected":
        released(route, useless, None)
    else:
        learned(route, useless, ["bob"])
        record = config.home / "lineage" / f"{route.facts(1)['lineage']}.json"
    if loss == "parent":
        learned(route, useless, ["bob"], parent=(route, 1))
        route.delete(1)
    if loss != "collected":
        record.write_text("{") if loss == "damaged" else record.unlink()
    [version] = route.all_facts()
    assert not Place(route, version).tainted
    assert forgetting(config, "ann") == [("default", version)]
    shutil.rmtree(config.home / "lineage")
    assert Place(route, version).tainted


def test_a_retrain_never_starts_from_a_version_that_was_found_worse(config, route, useless):
    route.promote(learned(route, useless, ["bob"], stage="rejected"))  # by an operator
    for stage in ("waiting", "rejected", "rolled back"):
        learned(route, useless, ["bob"], stage=stage)
    route.promote(learned(route, useless, ["ann"]))
    assert not needs_successor(route)
    forgetting(config, "ann")
    assert needs_successor(route)
    assert [place.version for place in clean_versions(route)] == [2, 1]
    assert [place.version for place in clean_versions(route, once_champions=True)] == [1]


@pytest.mark.parametrize(
    ("stage", "hold", "champion"),
    [
        (SUCCESSOR, None, 3),
        ("rejected", None, 1),
        (SUCCESSOR, "approval", 2),
        (SUCCESSOR, "pin", 2),
    ],
)
def test_the_better_clean_version_succeeds_unless_an_operator_holds_it_back(
    config, route, useless, stage, hold, champion
):
    for user in ("bob", "ann"):
        route.promote(learned(route, useless, [user]))
    forgetting(config, "ann")
    learned(route, useless, ["bob"], stage=stage, replaces="default/2", fallback=1)
    route.set_alias(PINNED, 2 if hold == "pin" else None)
    succession.advance(route, approval=hold == "approval")
    assert route.champion() == champion
    assert (2 in route.champions()) == bool(hold)
    assert not needs_successor(route)
