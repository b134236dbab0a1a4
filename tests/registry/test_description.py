import pytest

from draftloop.registry.description import describe
from tests.stores import register


def test_a_version_is_described_and_its_experiment_links_to_the_model(route, useless):
    facts = {"data": "9 new and 2 older requests", "data_until": 1, "trigger": "volume"}
    facts |= {"parent": 4, "parent_route": "default", "tokens_per_step": 2.345678}
    version, mlflow = register(route, useless, decision="passed: good", **facts), route.store.client
    assert mlflow.get_model_version(route.name, version).description == (
        "Makes 2.35 tokens per step on held-out answers. A drafter of kind eagle3, retrained from "
        "version 4 on 9 new and 2 older requests, because enough new traffic had come. "
        "Decision: passed: good."
    )
    experiment, note = route.experiment(), "mlflow.note.content"
    assert f"(#/models/{route.name})" in mlflow.get_experiment(experiment).tags[note]
    mlflow.set_experiment_tag(experiment, note, "An operator's own words.")
    assert mlflow.get_experiment(route.experiment()).tags[note] == "An operator's own words."


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"data": "a.jsonl", "data_digest": "0"}, "distilled from the prompts in a.jsonl"),
        ({"data": "acme/eagle", "decision": "imported"}, "imported from acme/eagle"),
        ({"data_until": 1, "parent": None}, "A drafter, trained on captured requests"),
        ({"data_until": 1, "parent": 2, "parent_route": "default"}, "2 of route default"),
    ],
)
def test_a_description_says_where_the_version_came_from(facts, words):
    assert words in describe(facts | {"route": "sql"})
