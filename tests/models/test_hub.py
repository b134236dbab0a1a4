"""Models by name, from the real hub client and a mock hub on loopback."""

import errno
import hashlib
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, file_download

from draftloop.errors import UserError
from draftloop.models.hub import resolve_revision
from draftloop.models.source import Source
from tests import tiny
from tests.models.test_checkpoints import store, take_tensors
from tests.quantized import LAYERS, OUTER, quantized_copy

NAME, FIRST, SECOND = "harbour/tides", "1" * 40, "2" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path).removeprefix("/api/models")
        if not path.startswith(f"/{NAME}/"):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        action, revision, *file = path.removeprefix(f"/{NAME}/").split("/")
        hub.asked.append("/".join(file) or action)
        if refusal := hub.refusals.get(action):
            return self.reply(*refusal)
        if (commit := hub.refs.get(revision, revision)) not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        folder = hub.commits[commit]
        files = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*.*")}
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if action == "resolve":
            name = "/".join(file)
            return self.reply(200, {"X-Repo-Commit": commit, "ETag": tags[name]}, files[name])
        tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": tags[x]} for x in files]
        answer = tree if action == "tree" else {"id": NAME, "sha": commit}
        return self.reply(200, {}, json.dumps(answer).encode())

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(target_folder, other_target, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits = {FIRST: target_folder, SECOND: other_target.source.folder}
        server.refs, server.refusals, server.asked = {"main": FIRST, "v2": SECOND}, {}, []
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        template = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(
            "huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": id})
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def weights_fetched(hub):
    return {name for name in hub.asked if name.endswith((".safetensors", ".bin"))}


@pytest.mark.parametrize(
    ("files", "fetched"),
    [
        ("one file", {"model.safetensors"}),
        ("one file, and an old index", {"model.safetensors"}),
        ("shards, and old ones", {f"model-0000{x}-of-00002.safetensors" for x in (1, 2)}),
        ("shards in a subfolder", {f"parts/weights[{x}].safetensors" for x in (1, 2)}),
        ("a file that the config names", {"tuned.safetensors"}),
        ("a pickle", {"pytorch_model.bin"}),
    ],
)
def test_only_the_weights_that_run_are_downloaded(hub, target, tmp_path, files, fetched):
    folder = hub.commits[FIRST] = shutil.copytree(target.source.folder, tmp_path / "repository")
    store(folder, files, take_tensors(folder))
    assert Source(NAME).fingerprint == target.source.fingerprint
    assert weights_fetched(hub) == fetched


def test_the_layers_of_a_quantized_model_are_downloaded_only_to_run_them(hub, target, tmp_path):
    folder = hub.commits[FIRST] = quantized_copy(target.source.folder, tmp_path / "repository")
    assert Source(NAME).fingerprint == Source(str(folder)).fingerprint
    assert weights_fetched(hub) == {OUTER}
    tiny.load(NAME).load()
    assert weights_fetched(hub) == {OUTER, LAYERS}


def test_a_resolved_name_stays_on_its_commit_when_the_branch_moves(hub, target, other_target):
    pinned = resolve_revision(NAME)
    assert (pinned, weights_fetched(hub)) == (FIRST, set())
    hub.refs["main"] = SECOND
    old, new, tagged = Source(NAME, pinned), Source(NAME), Source(NAME, "v2")
    assert (old.revision, old.fingerprint) == (FIRST, target.source.fingerprint)
    assert (new.revision, new.fingerprint) == (SECOND, other_target.source.fingerprint)
    assert tagged.revision == SECOND


def test_a_mirror_that_serves_files_but_no_revisions_is_enough(hub):
    hub.refusals = {"revision": (404, {})}
    assert Source(NAME).revision == FIRST


def test_a_cached_model_needs_no_hub(hub, monkeypatch):
    Source(NAME)
    hub.asked.clear()
    assert Source(NAME, FIRST).revision == FIRST
    assert hub.asked == []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Source(NAME).revision == resolve_revision(NAME) == FIRST


def test_a_cache_with_no_listing_of_the_repository_is_read_offline(hub, tmp_path, monkeypatch):
    repository = tmp_path / "cache" / "models--harbour--tides"
    shutil.copytree(hub.commits[FIRST], repository / "snapshots" / FIRST)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Source(NAME, FIRST).revision == FIRST


@pytest.mark.parametrize(
    ("name", "revision", "refusals", "cause"),
    [
        (NAME, None, {"resolve": (401, {"X-Error-Code": "GatedRepo"})}, "gated.*log in"),
        (NAME, FIRST, {"resolve": (403, {"X-Error-Code": "GatedRepo"})}, "gated.*log in"),
        (NAME, None, {"resolve": (403, {"X-Error-Message": "Expired"})}, "Expired.*log in"),
        (NAME, None, {"resolve": (503, {})}, "answered with an error.*503"),
        (NAME, "v3", {}, "no revision 'v3'"),
        (NAME, "3" * 40, {}, "no revision '333"),
        ("harbour/tids", None, {}, "not found on the hub.*private"),
        ("./no/such/model", None, {}, "not a folder, and not a hub name"),
    ],
)
def test_a_hub_error_keeps_its_cause(hub, name, revision, refusals, cause):
    hub.refusals = refusals
    with pytest.raises(UserError, match=cause):
        Source(name, revision)


def test_a_model_that_is_not_cached_says_why_it_was_not_fetched(hub, monkeypatch):
    monkeypatch.setattr(Handler, "do_HEAD", lambda _: None)  # it hangs up
    with pytest.raises(UserError, match=r"not cached\. The hub cannot be reached"):
        Source(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"revision v2 is not cached\. HF_HUB_OFFLINE is set"):
        Source(NAME, "v2")


def test_a_full_disk_is_named(hub, monkeypatch):
    def fill(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_download, "http_get", fill)
    with pytest.raises(UserError, match=r"hub cache.*No space left"):
        Source(NAME)


def test_a_folder_has_no_revision(target_folder):
    assert Source(str(target_folder)).revision is resolve_revision(str(target_folder)) is None
    with pytest.raises(UserError, match=r"is a folder.*--revision"):
        Source(str(target_folder), "main")
