import json
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from draftloop.serve.ports import free_port
from tests import tiny
from tests.serve.running import running

RELEASED = {"name", "tokens_per_step", "identical", "speedup"}
RELEASED |= {"tokens_per_second", "end_to_end_tokens_per_second"}


@pytest.fixture
def asking(tmp_path):
    prompts = tiny.write_prompts(tmp_path / "prompts.jsonl", 9)
    return "--prompts", prompts, "--limit", 4, "--max-tokens", 40


def test_each_drafter_stands_beside_plain_decoding_at_each_load(cli, config, checkpoint, asking):
    flags = "--target", config.target, *asking, "--concurrency", 1, "--concurrency", 4
    drafters = "--drafter", "lookup", "--drafter", checkpoint, "--budget", 5
    rows = json.loads(cli("bench", *flags, *drafters, "--json"))
    names = "plain", "lookup", str(checkpoint)
    assert [(x["concurrency"], x["name"]) for x in rows] == [(n, x) for n in (1, 4) for x in names]
    for plain, lookup, trained in rows[:3], rows[3:]:
        assert plain["speedup"] == plain["tokens_per_step"] == 1
        assert 1 < lookup["tokens_per_step"] < trained["tokens_per_step"]
        assert plain["step_shares"]["drafting"] == 0 < trained["step_shares"]["drafting"]
        assert trained["acceptance_by_position"][0] > 0.5
    for row in rows:
        assert set(row) > RELEASED
        assert row["identical"]
        assert len(row["repeats"]) == 2
        assert min(row["step_shares"].values()) >= 0
        assert sum(row["step_shares"].values()) == pytest.approx(1)


def test_a_repeat_gives_a_drafter_no_memory_of_the_answers(cli, config, asking):
    flags = "--target", config.target, *asking, "--drafter", "suffix", "--budget", 5
    first, second = json.loads(cli("bench", *flags, "--json"))[1]["repeats"]
    assert first["tokens_per_step"] == second["tokens_per_step"]


def test_sampled_answers_by_category_are_printed_and_logged(cli, config, route, tmp_path):
    records = [{"prompt": f"Question {n}?", "category": f"kind: {n % 2}"} for n in range(4)]
    (prompts := tmp_path / "sorted.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = "--target", config.target, "--prompts", prompts, "--max-tokens", 12, "--by-category"
    printed = cli("bench", *flags, "--temperature", 0.7, "--mlflow")
    assert all(word in printed for word in ("Speed-up", "First token", "Drafting", "kind: 1"))
    assert "NO" not in printed
    client = route.store.client
    runs = client.search_runs([client.get_experiment_by_name(route.name).experiment_id])
    logged = {run.data.params["contestant"]: run.data.metrics for run in runs}
    assert set(logged) == {"plain", "champion"}
    assert logged["plain"]["speedup.kind__1"] == logged["champion"]["identical"] == 1


def test_our_own_server_is_measured_beside_its_plain_decoding(cli, config, checkpoint, asking):
    fixed = replace(config, drafter=str(checkpoint), engine=replace(config.engine, budget=5))
    with running(fixed) as server:
        url = f"http://127.0.0.1:{server.port}"
        plain, served = json.loads(
            cli("bench", *asking, "--url", url, "--concurrency", 2, "--json")
        )
    assert (plain["name"], served["name"], served["identical"]) == ("plain", url, True)
    assert plain["tokens_per_step"] == 1 < served["tokens_per_step"]
    assert served["prompt_reused"] > 0  # on the second repeat


@contextmanager
def other_server(*chunks):
    """Yields its URL, and the requests that it has had."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply("application/json", json.dumps({"data": [{"id": "theirs"}]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append((self.headers["Authorization"], body))
            events = [*map(json.dumps, chunks), "[DONE]"]
            self.reply("text/event-stream", "".join(f"data: {event}\n\n" for event in events))

        def reply(self, kind, text):
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", seen
        finally:
            server.shutdown()


WORDS = [{"choices": [{"delta": {"content": word}}]} for word in ("one", " two")]
USAGE = {"choices": [], "usage": {"completion_tokens": 2}}


def test_another_server_gets_standard_fields_and_only_its_own_key(cli, asking, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-host")
    with other_server(*WORDS, USAGE) as (url, seen):
        [row] = json.loads(cli("bench", *asking, "--url", url, "--json"))
        assert url in cli("bench", *asking, "--url", url, "--api-key", "given")
    assert (row["tokens_per_step"], row["step_shares"]) == (None, {})
    assert {key for key, _ in seen} == {None, "Bearer given"}
    standard = {"model", "messages", "temperature", "max_tokens", "stream", "stream_options"}
    assert all(set(body) == standard and body["model"] == "theirs" for _, body in seen)


@pytest.mark.parametrize(
    ("ending", "cause"), [({}, "no count of tokens"), ({"error": "out of slots"}, "out of slots")]
)
def test_a_stream_that_cannot_be_measured_is_refused_with_the_cause(cli, asking, ending, cause):
    with other_server(*WORDS, ending) as (url, _):
        assert cause in cli("bench", *asking, "--url", url, status=2)


@pytest.mark.parametrize("key", ["secret\r", "secret\n", "secret ", "secreté"])
def test_a_key_that_cannot_be_sent_is_refused_and_not_shown(cli, asking, key):
    with other_server(*WORDS, USAGE) as (url, _):
        printed = cli("bench", *asking, "--url", url, "--api-key", key, status=2)
    assert "--api-key" in printed
    assert "secret" not in printed


def test_a_registry_that_cannot_be_opened_is_found_before_anything_is_measured(cli, asking):
    flags = "--mlflow", "--set", "registry.uri=nonsense://"
    with other_server(*WORDS, USAGE) as (url, seen):
        assert "registry.uri" in cli("bench", *asking, "--url", url, *flags, status=2)
    assert not seen


def test_a_turn_that_is_not_asked_needs_no_room(cli, config, tmp_path):
    (prompts := tmp_path / "turns.jsonl").write_text(json.dumps({"turns": ["Hi", "Why? " * 5000]}))
    flags = "--target", config.target, "--prompts", prompts, "--drafter", "lookup"
    assert json.loads(cli("bench", *flags, "--max-tokens", 4, "--json"))[1]["identical"]


def test_a_server_that_is_down_is_named(cli, asking):
    url = f"http://127.0.0.1:{free_port()}"
    assert url in cli("bench", *asking, "--url", url, status=2)
