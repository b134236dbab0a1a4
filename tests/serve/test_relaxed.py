import json
from dataclasses import replace
from itertools import product

import pytest
import torch

from draftloop.bench.quality import gate
from draftloop.config import QualityConfig
from draftloop.data.request_logs.exchange import Skip
from draftloop.data.request_logs.layouts import Logged
from draftloop.data.traces import read_traces
from draftloop.engine.relaxed.learned import Head
from draftloop.errors import UserError
from draftloop.registry.gated import check_gates
from draftloop.registry.heads import HeadVersions, save_head
from tests.relaxed import saved_cut, write_questions
from tests.scripted import in_process
from tests.stores import register

RULE = "bild:fallback=0,rollback=99"
TURNS = [{"role": "user", "content": "red owl"}]
ASKED = {
    "/v1/chat/completions": {"messages": TURNS, "max_tokens": 12},
    "/v1/completions": {"prompt": "red owl", "max_tokens": 12},
    "/v1/responses": {"input": "red owl", "max_output_tokens": 16},
    "/v1/messages": {"messages": TURNS, "max_tokens": 12},
}


@pytest.fixture
def passes(config, route, target, tmp_path):
    """Gives the route a champion, and returns what passes a rule through the gate."""
    route.promote(register(route, saved_cut(target, tmp_path / "first")))
    prompts = str(write_questions(tmp_path / "a.jsonl", target, 10))
    lax = {"check": "tests.relaxed:anything", "most_loss": 0.5, "max_tokens": 4, "timed": 1}
    settings = replace(config, quality=QualityConfig(prompts=prompts, **lax))
    return lambda rule: gate(settings, [rule])


def serving(config, rule, **settings):
    own = {"drafter": "champion", "engine.acceptance": rule, "serve.poll_seconds": 3600}
    return in_process(config.target, config.home, **own | settings)


def ask(client, headers=None, **options):
    body = ASKED["/v1/completions"] | {"temperature": 0} | options
    return client.post("/v1/completions", json=body, headers=headers).raise_for_status().json()


def test_every_response_says_if_it_is_exact_and_ingest_skips_those_that_are_not(config, passes):
    passes(RULE)
    with serving(config, RULE) as client:
        for path, asked in ASKED.items():
            for demand, stream in product([True, "exact"], [False, True]):
                body = asked | {"temperature": 0, "stream": stream, "speculation": demand}
                text = client.post(path, json=body).raise_for_status().text
                assert f'"exact":{json.dumps(demand == "exact")}' in text.replace(" ", "")
                logged = Logged({"request": body, "response": text})
                if demand == "exact":
                    assert logged.exchanges()
                    continue
                with pytest.raises(Skip) as skip:
                    logged.exchanges()
                assert skip.value.reason == "inexact"


def test_only_its_routes_gated_requests_are_inexact_and_none_of_them_is_captured(config, passes):
    passes(RULE)
    with serving(config, RULE, **{"serve.capture": True}) as client:
        relaxed, twice = ask(client), ask(client, n=2)
        exact = [
            ask(client, speculation=False),
            ask(client, speculation="exact"),
            ask(client, {"X-Draftloop-Route": "support"}),
            ask(client, temperature=0.7),
            ask(client, presence_penalty=1),
        ]
    assert twice["speculation"]["relaxed"] == 2 * relaxed["speculation"]["relaxed"] > 0
    assert all(reply["speculation"]["exact"] for reply in exact)
    assert exact[0]["choices"] == exact[1]["choices"] == exact[2]["choices"]
    assert exact[1]["speculation"]["drafted"] and relaxed["choices"][0] != exact[0]["choices"][0]
    files = (config.home / "traffic").rglob("*.parquet")
    assert sum(len(read_traces(file)) for file in files) == len(exact)


def test_after_a_swap_answers_are_exact_until_the_new_drafter_has_passed(
    config, route, passes, target, tmp_path, caplog
):
    passes(RULE)
    with serving(config, RULE) as client:
        endpoint = client.endpoint
        assert not ask(client)["speculation"]["exact"] and not endpoint.status(None)["exact"]
        route.promote(register(route, saved_cut(target, tmp_path / "second", layers=2)))
        endpoint.watcher.poll()  # the rules have not yet been read again
        told = ask(client)["speculation"]
        assert (told["version"], told["exact"]) == (2, True)
        endpoint.rules.poll()
        status = endpoint.status(None)["acceptance"]["default"]
        assert status["serving"] == [] and "draftloop bench" in status["error"]
        assert (
            status["error"] in caplog.text and endpoint.status("support").get("acceptance") is None
        )
        passes(RULE)
        endpoint.rules.poll()
        told = ask(client)["speculation"]
        assert (told["version"], told["exact"]) == (2, False)


def test_a_new_judge_is_swapped_in_once_it_has_passed(config, route, passes, target, tmp_path):
    def add_head(bias):
        save_head(Head(torch.zeros(target.shape.hidden), bias), target.source, tmp_path / "head")
        register(HeadVersions(route, "judge"), tmp_path / "head", labels=0)

    def served():
        client.endpoint.rules.poll()
        told = ask(client)["speculation"]
        return told["rule"].rpartition("version=")[2], told["relaxed"] > 0

    add_head(bias=9.0)
    passes("judge")
    with serving(config, "judge") as client:
        add_head(bias=-9.0)
        assert served() == ("1", False)
        passes("judge")
        assert served() == ("2", True)
        assert list(client.endpoint.status(None)["routes"]) == ["default"]


def test_ingest_skips_an_inexact_answer_however_it_was_logged(config, passes):
    passes(RULE)
    body = ASKED["/v1/completions"] | {"temperature": 0}
    with serving(config, RULE) as client:
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        *answer, usage, _ = client.post("/v1/completions", json=streamed).text.strip().split("\n\n")
        told = ask(client)["speculation"]
    assert '"prompt_tokens"' in usage
    for record in (
        {"request": body, "response": "\n\n".join(answer)},
        {"prompt": "red owl", "completion": "a cat", "speculation": told},
        {"prompt": "red owl", "response": "a cat", "speculation": json.dumps(told)},
    ):
        with pytest.raises(Skip) as skip:
            Logged(record).exchanges()
        assert skip.value.reason == "inexact"


def test_no_command_is_given_that_would_gate_another_routes_version(config, route, target, passes):
    def refusal(ruled):
        engine = replace(config.engine, acceptance={ruled: RULE})
        with pytest.raises(UserError) as refused:
            check_gates(replace(config, drafter="1", engine=engine), target, route)
        return str(refused.value)

    assert f"--home {config.home} --route default --drafter 1 --acceptance" in refusal("default")
    cause, _, command = refusal("support").partition("Run: ")
    assert "version of route default" in cause and "--route support --drafter champion" in command
