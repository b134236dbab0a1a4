import pytest

from draftloop.config import Config
from draftloop.errors import UserError
from draftloop.registry.checkpoint import load_drafter
from draftloop.registry.resolve import resolve_drafter
from draftloop.registry.store import Store, model_name
from draftloop.registry.versions import Route, find_routes
from tests import tiny
from tests.quantized import quantized_copy
from tests.stores import DAMAGE, damaged, register


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_checkpoint_is_refused_with_the_cause(target, checkpoint, tmp_path, fault):
    with pytest.raises(UserError, match=f"(?s)is refused: .*{fault}"):
        load_drafter(damaged(checkpoint, tmp_path, fault), target)


def test_a_drafter_fits_other_weights_and_a_quantized_copy(other_target, checkpoint, tmp_path):
    copy = tiny.load(quantized_copy(other_target.source.folder, tmp_path / "awq", "awq"))
    assert [load_drafter(checkpoint, x).target for x in (other_target, copy)] == [
        other_target,
        copy,
    ]


@pytest.mark.parametrize("change", [{"num_hidden_layers": 8}, {"num_key_value_heads": 4}])
def test_a_drafter_is_refused_by_a_target_of_another_shape(checkpoint, tmp_path, change):
    with pytest.raises(UserError, match=r"another target.*tokenizer or shape"):
        load_drafter(checkpoint, tiny.load(tiny.write_target(tmp_path, **change)))


def test_rollback_walks_back_through_the_champions(route, checkpoint):
    assert [register(route, checkpoint) for _ in range(3)] == [1, 2, 3]
    for version in (1, 3, 3, 2):
        route.promote(version)
    assert [entry.aliases for entry in route.versions()] == [[], ["champion"], []]
    assert (route.rollback(), route.champion()) == (3, 3)
    assert (route.rollback(), route.champion()) == (1, 1)
    with pytest.raises(UserError, match="no earlier champion"):
        route.rollback()
    assert route.champion() == 1


def test_rollback_undoes_a_move_made_in_mlflow_and_skips_deleted_versions(route, checkpoint):
    for _ in range(3):
        route.promote(register(route, checkpoint))
    register(route, checkpoint)
    route.store.client.set_registered_model_alias(route.name, "champion", "4")
    assert route.rollback() == 3
    route.store.client.delete_model_version(route.name, "2")
    assert route.rollback() == 1


def test_routes_and_targets_keep_their_own_versions(route, checkpoint):
    others = Route(route.store, route.target, "sql"), Route(route.store, "acme/model", "default")
    assert [register(each, checkpoint) for each in (route, *others)] == [1, 1, 1]
    route.promote(1)
    assert [other.champion() for other in others] == [None, None]
    assert len(find_routes(route.store)) == 3
    assert [found.name for found in find_routes(route.store, route.target, "sql")] == [
        others[0].name
    ]
    assert model_name("/a/model", "default") != model_name("/b/model", "default")


def test_every_way_of_naming_a_drafter(route, target, checkpoint):
    def resolved(name):
        drafter = resolve_drafter(name, target, route)
        return drafter and (drafter.kind, drafter.version)

    assert resolved("champion") == resolved("lookup") == ("lookup", None)
    route.promote(register(route, checkpoint))
    assert resolved("champion") == resolved("1") == ("eagle3", 1)
    assert resolved(str(checkpoint)) == ("eagle3", None)
    assert resolved("none") is None
    for name, cause in {"2": "no version 2", "eagle3": "trained first", "x": "not a"}.items():
        with pytest.raises(UserError, match=cause):
            resolved(name)


def test_looking_at_an_empty_home_creates_nothing(tmp_path):
    store = Store(Config(home=tmp_path / "home").locations)
    assert find_routes(store) == []
    assert Route(store, "acme/model", "default").champion() is None
    assert not store.home.exists()


def test_a_home_may_have_any_name(empty_store, checkpoint, tmp_path):
    home = empty_store.copy_to(tmp_path / "my höme #1 100%")
    route = Route(Store(Config(home=home).locations), "acme/model", "default")
    with route.download(register(route, checkpoint)) as folder:
        assert (folder / "config.json").read_text() == (checkpoint / "config.json").read_text()
    assert list(tmp_path.iterdir()) == [home]


def test_a_damaged_database_is_named(tmp_path):
    (tmp_path / "mlflow.db").write_text("not a database" * 100)
    with pytest.raises(UserError, match=r"mlflow\.db: cannot open"):
        find_routes(Store(Config(home=tmp_path).locations))


def test_an_operators_own_tags_are_not_taken_for_ours(route, checkpoint):
    version = register(route, checkpoint, stage="rejected")
    for name in "stage", "tainted":
        route.store.client.set_model_version_tag(route.name, str(version), name, "theirs")
    assert route.facts(version)["stage"] == "rejected"
    assert "tainted" not in route.facts(version)
