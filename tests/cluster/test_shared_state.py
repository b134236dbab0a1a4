"""The bucket's locks, the MLflow server, and wrong settings for either."""

import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from filelock import Timeout

from draftloop import ingest, storage
from draftloop.data.prompts import read_prompts
from draftloop.data.traces import Trace
from draftloop.data.traffic import Selection, Traffic, forget
from draftloop.errors import UserError
from draftloop.registry.store import Store
from draftloop.registry.versions import Route
from draftloop.storage import lease
from draftloop.storage.bucket import put_if
from draftloop.storage.lease import confirm_all, leased
from tests.cluster import manifests, servers
from tests.data import logs
from tests.data.sweeps import trim
from tests.processes import DRAFTLOOP, started

pytestmark = pytest.mark.cluster
OPENING = """
import sys, time
from pathlib import Path
from draftloop import storage
from draftloop.config import load_config
config = load_config([sys.argv[1]], {"home": sys.argv[2]})
"""


def test_one_holds_the_lock_at_a_time(shared):
    root = storage.root(shared()[1].locations)
    (root / "count").write_text("0")

    def add(_):
        with storage.locked(root / "lock"):
            (root / "count").write_text(str(int((root / "count").read_text()) + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(40)))
    assert (root / "count").read_text() == "40"


def test_a_lock_outlasts_its_term_while_its_holder_lives_and_then_expires(shared, tmp_path):
    file, config = shared()
    hold = "with storage.leased(storage.root(config.locations) / 'lock', 0, 3):\n"
    hold += "    print(flush=True), time.sleep(99)"
    with started(sys.executable, "-c", OPENING + hold, file, tmp_path) as holder:
        holder.process.stdout.readline()
        with pytest.raises(Timeout), leased(storage.root(config.locations) / "lock", 7):
            pass
        holder.process.kill()
        with leased(storage.root(config.locations) / "lock", 7):
            confirm_all()


def test_a_holder_whose_lock_was_taken_finds_out_and_leaves_it_alone(shared):
    lock = storage.root(shared()[1].locations) / "lock"
    with leased(lock, 0, 1):
        lock.write_text("another's")
        time.sleep(0.6)
        with pytest.raises(UserError, match="could not be renewed"):
            confirm_all()
    assert lock.read_text() == "another's"


def test_a_renewal_whose_reply_was_lost_does_not_cost_the_lock(shared, monkeypatch):
    with leased(storage.root(shared()[1].locations) / "lock", 0, 1):
        monkeypatch.setattr(
            lease, "put_if", lambda *a, **k: (put_if(*a, **k), monkeypatch.undo())[1]
        )
        time.sleep(1.5)
        confirm_all()


def test_a_listing_that_fails_does_not_pass_for_no_traffic(shared):
    root = storage.root(shared({"storage.endpoint": "http://127.0.0.1:9"})[1].locations)
    with pytest.raises(Exception, match="Could not connect"):
        Traffic.all(root)


def test_25_eight_processes_with_their_own_homes_register_eight_versions(shared, useless, tmp_path):
    file, config = shared()
    work = f"""
from draftloop.registry.runs import open_run
from draftloop.registry.versions import Route, Store
route = Route(Store(config.locations), config.target, config.route)
with open_run(route, "test", {{}}, config.home / "marker") as run:
    route.promote(route.register(Path("{useless}"), run.id, {{}}))
"""
    with ExitStack() as stack:
        commands = [
            (sys.executable, "-c", OPENING + work, file, tmp_path / str(n)) for n in range(8)
        ]
        for process in [stack.enter_context(started(*command)) for command in commands]:
            process.finish()
    route = Route(Store(config.locations), config.target, config.route)
    assert sorted(route.champions()) == [x.version for x in route.versions()] == [*range(1, 9)]


def test_26_mlflow_takes_the_manifests_host_and_another_is_explained(shared, tmp_path):
    manifests.mount("cpu", tmp_path)
    host = (tmp_path / "draftloop.yaml").read_text().partition("http://")[2].split()[0]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    search = f"{servers.MLFLOW}/api/2.0/mlflow/registered-models/search"
    assert direct.open(urllib.request.Request(search, headers={"Host": host})).status == 200
    with pytest.raises(UserError, match=r"add 127\.0\.0\.1:5000 to the server's --allowed-hosts"):
        _ = Store(shared({"registry.uri": "http://127.0.0.1:5000"})[1].locations).client


def test_traffic_in_a_bucket_is_read_set_aside_forgotten_and_trimmed(shared):
    config = shared({"capture.retention_days": 1})[1]
    root, now = storage.root(config.locations), time.time()
    traffic = Traffic(root, "model.default")
    assert (Traffic.all(root), traffic.entries("f")) == ([], [])
    for created, users in (now, "ab"), (now - 2 * 86400, "c"):
        traces = [Trace([1, 2, 3], 1, "{}", "default", 1, [0], created, x, x) for x in users]
        traffic.add("f", traces, [], ())
    (traffic.folder / f"f-{int(now)}-half.parquet").write_bytes(b"PAR1")
    assert [entry.id for entry in traffic.entries("f")] == ["c", "a", "b"]
    assert len(list(traffic.folder.glob("*.damaged"))) == 1
    assert forget(root, Selection(0, now, "a")) == {"a"}
    trim(traffic, config.capture)
    assert [entry.id for entry in traffic.entries("f")] == ["b"]


def test_a_log_is_ingested_into_a_bucket_once_whichever_node_reads_it(
    bucket, target_folder, tmp_path
):
    log = logs.write(tmp_path / "log.jsonl", [logs.pair()])
    settings = {"storage.uri": "s3://draftloop/ingested", "storage.endpoint": servers.S3}
    added = [ingest(log, target_folder, home=tmp_path / x, settings=settings).traces for x in "ab"]
    assert added == [1, 0]


def test_prompts_are_read_from_a_bucket(bucket):
    bucket.pipe({"draftloop/in/a.txt": b"one\n", "draftloop/in/b.jsonl": b'{"prompt": "two"}\n{'})
    found = read_prompts("s3://draftloop/in", endpoint=servers.S3)
    assert [next(found).origin for _ in "ab"] == [
        "s3://draftloop/in/a.txt, line 1",
        "s3://draftloop/in/b.jsonl, line 1",
    ]
    with pytest.raises(UserError, match=r"^s3://draftloop/in/b\.jsonl, line 2"):
        next(found)


@pytest.mark.parametrize(
    ("settings", "env", "cause"),
    [
        ({"storage.endpoint": "http://127.0.0.1:9"}, {}, "storage.endpoint: cannot reach"),
        ({"storage.uri": "s3://absent/x"}, {}, "storage.uri: the bucket"),
        ({}, {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, "Check AWS_ACCESS_KEY_ID"),
        ({}, dict.fromkeys(servers.KEYS, ""), "there are no credentials"),
        ({"registry.uri": "http://me:a-secret@127.0.0.1:9"}, {}, "registry.uri: cannot open"),
        ({"registry.uri": None}, {}, "registry.uri: with storage.uri"),
    ],
)
def test_a_wrong_store_is_named_soon_and_no_secret_is(shared, tmp_path, settings, env, cause):
    flags = "--config", shared(settings)[0], "--home", tmp_path
    with started(*DRAFTLOOP, "promote", 1, *flags, env=env) as command:
        command.process.wait(60)
        command.finish(2)
        assert cause in command.stderr
        assert "-secret" not in command.stderr
