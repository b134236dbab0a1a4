"""Deleting captured text in a bucket."""

import time
import uuid
from collections import Counter

import pytest

from draftloop import storage
from draftloop.config import load_config
from draftloop.data.retention import NotDeleted
from draftloop.data.traces import Trace
from draftloop.data.traffic import Selection, Traffic, forget
from draftloop.registry.lineage import Lineage, Lineages, TraceMark
from draftloop.rollout.taint import taint
from tests.cluster import servers
from tests.data.sweeps import sweep

pytestmark = pytest.mark.cluster


def in_bucket(home, name="draftloop"):
    uri = f"s3://{name}/{uuid.uuid4().hex[:8]}"
    config = load_config([], {"home": home, "storage.uri": uri, "storage.endpoint": servers.S3})
    return config, storage.root(config.locations)


def add(root, count, days=0):
    store, created = Traffic(root, "m.default"), time.time() - days * 86400
    for at in range(count):
        store.add("f", [Trace([1, 2], 1, "{}", "", 1, [0], created, str(at))], [], (), 86400)
    return store


def intercept(monkeypatch, root, reply):
    """`reply` sees each request's name and arguments, and may answer in the store's place."""
    real = type(root.fs)._call_s3

    async def call(self, method, *arguments, **options):
        return reply(method, options) or await real(self, method, *arguments, **options)

    monkeypatch.setattr(type(root.fs), "_call_s3", call)
    monkeypatch.setattr(root.fs, "call_s3", lambda *a, **k: _sync(root.fs, call, *a, **k))


def _sync(filesystem, call, *arguments, **options):
    from fsspec.asyn import sync

    return sync(filesystem.loop, call, filesystem, *arguments, **options)


def test_a_deletion_that_the_store_refuses_is_never_reported_as_done(bucket, tmp_path, monkeypatch):
    def refusing(method, options):
        if method == "delete_objects":  # S3 answers 200, and lists the keys that it kept
            return {"Errors": [x | {"Code": "AccessDenied"} for x in options["Delete"]["Objects"]]}
        if method == "delete_object":
            raise PermissionError("Access Denied")

    config, root = in_bucket(tmp_path)
    store = add(root, 1, days=2)
    intercept(monkeypatch, root, refusing)
    with pytest.raises(NotDeleted, match="PermissionError"):
        forget(root, Selection(0, time.time()))
    with pytest.raises(NotDeleted, match="PermissionError"):
        sweep(config)
    with pytest.raises(PermissionError):
        storage.delete_folder(store.folder)


def test_a_versioned_bucket_keeps_no_hidden_copy(bucket, tmp_path):
    bucket.mkdir("versioned")
    bucket.make_bucket_versioned("versioned")
    root = in_bucket(tmp_path, "versioned")[1]
    add(root, 2)
    assert forget(root, Selection(0, time.time())) == {"0", "1"}
    versions = bucket.call_s3("list_object_versions", Bucket="versioned")["Versions"]
    assert not [entry["Key"] for entry in versions if entry["Key"].endswith(".parquet")]


@pytest.mark.parametrize("action", ["forget", "retention"])
def test_requests_are_linear_in_files(bucket, tmp_path, monkeypatch, action):
    def requests(count):
        (config, root), made = in_bucket(tmp_path), Counter()
        store = add(root, count, days=2)
        with monkeypatch.context() as patch:
            intercept(patch, root, lambda method, _: made.update([method]))
            sweep(config) if action == "retention" else forget(root, Selection(0, time.time()))
        assert not list(store.traces())
        return made.total()

    few, more, most = map(requests, (2, 12, 22))
    assert 10 <= most - more == more - few <= 50


def test_retention_removes_an_empty_route_and_a_killed_retrains_samples(bucket, tmp_path):
    config, root = in_bucket(tmp_path)
    add(root, 1, days=2)
    (work := tmp_path / "work" / "m.default" / "retrain").mkdir(parents=True)
    (work / "f-1-a-2.safetensors").touch()
    sweep(config)
    assert not storage.names(root / "traffic" / "m.default") and not work.exists()


def test_lineage_is_kept_and_tainted_in_a_bucket(bucket, tmp_path):
    records = Lineages(in_bucket(tmp_path)[1])
    records.write("a", Lineage("m.default", 5, None, {"x": TraceMark(5, [])}))
    records.write("b", Lineage("m.default", 9, "a"))
    with records.lock():
        assert taint(records, Selection(6, 9), set()) == set()
        assert not records.tainted("b")
        assert taint(records, Selection(0, 9), set()) == {"a", "b"}
    assert records.tainted("b")
