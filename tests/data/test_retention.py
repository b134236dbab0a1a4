"""Captured text goes when we say so: by age, by size and by `forget`, in time linear in files."""

import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from draftloop.config import load_config
from draftloop.data import traffic
from draftloop.data.retention import Failures, NotDeleted, Policy, surplus, write_policy
from draftloop.data.traces import Trace
from draftloop.data.traffic import Selection, Traffic, delete_selected
from draftloop.data.traffic_files import DAY, samples_file, traces_name
from draftloop.errors import UserError
from draftloop.pipelines.forget import forget
from draftloop.pipelines.retention import expire
from tests.data.sweeps import sweep

FIXTURES = Path(__file__).parents[1] / "fixtures"


def settings(home, target=None, **capture):
    values = {f"capture.{key}": value for key, value in capture.items()}
    return load_config([], {"home": home, "target": target} | values)


def plant(home, name="m.default", days=0.0, size=100, retention_days=None):
    """A file that is named as traces are. Retention never opens one."""
    kept = retention_days and retention_days * DAY
    file = home / "traffic" / name / traces_name("f", time.time() - days * DAY, kept)
    file.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(FIXTURES / "traces-3.parquet", file)
    os.truncate(file, size)
    return file


def add(home, *users, name="m.default"):
    store = Traffic(home, name)
    before = set(store.folder.glob("*.parquet"))
    store.add("f", [Trace([1, 2, 3], 1, "{}", "", 1, [0], id=x, user=x) for x in users], [], ())
    [file] = set(store.folder.glob("*.parquet")) - before
    samples_file(file, (2,)).touch()
    return file


def refuse(monkeypatch, method, victim):
    real = getattr(Path, method)

    def call(path, *arguments, **options):
        if path == victim:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, method, call)


def test_a_command_needs_no_torch_and_creates_nothing(tmp_path):
    code = f"""
import sys
from draftloop.config import load_config
from draftloop.pipelines.retention import expire
expire(load_config([], {{"home": "{tmp_path / "home"}"}}))
assert not {{"torch", "mlflow", "pyarrow"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not list(tmp_path.iterdir())


def test_every_kind_of_file_goes_and_then_the_folders(tmp_path):
    old = plant(tmp_path, "gone.sql", days=2, retention_days=1)
    samples_file(old, (2, 3)).touch()
    shutil.copy(old, old.with_name("f-1-a.damaged"))
    for name in (".tmpKilled", ".f.parquet.7.partial", "f-1-orphan-2.safetensors"):
        old.with_name(name).touch()
    (killed := tmp_path / "work" / "gone.sql" / "retrain" / "drafter").mkdir(parents=True)
    (killed / "model.safetensors").touch()
    sweep(settings(tmp_path))
    assert not [*tmp_path.glob("traffic/*/"), *tmp_path.glob("work/*")]


def test_each_file_is_kept_for_the_time_that_its_server_was_given(tmp_path):
    files = [plant(tmp_path, days=10, retention_days=30), plant(tmp_path, days=2, retention_days=1)]
    for run in expire, sweep, lambda _: sweep(settings(tmp_path, retention_days=90)):
        run(settings(tmp_path))
        assert [file.exists() for file in files] == [True, False]
    expire(settings(tmp_path, target="another/model", retention_days=5))
    assert files[0].exists()
    expire(settings(tmp_path, target="m", retention_days=5))
    assert not files[0].exists()


def test_a_file_that_forget_rewrites_keeps_its_time(tmp_path):
    traces = [Trace([1], 1, "{}", "", created=time.time() - 10 * DAY, user=x) for x in "ab"]
    Traffic(tmp_path, "m.default").add("f", traces, [], (), 30 * DAY)
    traffic.forget(tmp_path, Selection(0, time.time(), "a"))
    sweep(settings(tmp_path))
    assert [trace.user for trace in Traffic(tmp_path, "m.default").traces()] == ["b"]


@pytest.mark.parametrize("then", ["a week passes", "a server starts", "a patient server starts"])
def test_a_command_does_not_guess_how_long_an_earlier_release_meant_to_keep_traces(
    tmp_path, then, caplog, monkeypatch
):
    shutil.copy(FIXTURES / "traces-2.parquet", file := plant(tmp_path, days=10))
    expire(settings(tmp_path))
    expire(settings(tmp_path, target="another/model", retention_days=1, traces_gib=2))
    assert file.exists() and caplog.text.count("An earlier release") == 1
    if "server" in then:
        sweep(settings(tmp_path, retention_days=30 if "patient" in then else 7))
    later = time.time() + 8 * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    expire(settings(tmp_path))
    assert file.exists() == ("patient" in then)


def test_neither_a_lock_nor_a_bad_folder_holds_retention_up(tmp_path, monkeypatch, caplog):
    stuck, locked, last = (plant(tmp_path, f"{name}.default", 2, 9, 1) for name in "abc")
    refuse(monkeypatch, "unlink", stuck)
    store = Traffic(tmp_path, "b.default")
    with store.retraining(0), store.lock(), pytest.raises(NotDeleted, match=stuck.name):
        sweep(settings(tmp_path))
    assert not locked.exists() and not last.exists()
    expire(settings(tmp_path))
    assert "Permission denied" in caplog.text


def test_a_retrain_leaves_out_the_traces_that_are_about_to_expire(tmp_path):
    store, config = Traffic(tmp_path, "m.default"), settings(tmp_path).capture
    for name, age in ("old", 7 * DAY - 60), ("new", 6 * DAY):
        store.add("f", [Trace([1, 2], 1, "{}", "", 1, [0], time.time() - age, name)], [], ())
    assert [entry.id for entry in store.lasting(store.entries("f"), config)] == ["new"]


def test_the_home_has_one_bound_and_its_largest_route_gives_way_first(tmp_path):
    names = ["a.default"] * 8 + ["b.default"] * 5 + ["b.sql"]
    files = [plant(tmp_path, name, days=at / 100) for at, name in enumerate(names)]
    for file in files:
        samples_file(file, (2,)).write_bytes(bytes(10))
    sweep(settings(tmp_path, traces_gib=900 / 2**30, lessons_gib=50 / 2**30))
    assert [at for at, file in enumerate(files) if file.exists()] == [0, 1, 2, 3, 8, 9, 10, 11, 13]
    assert len(list(tmp_path.glob("traffic/*/*.safetensors"))) == 5


def test_default_settings_keep_to_a_servers_bound_be_it_larger_or_smaller(tmp_path):
    files = [plant(tmp_path, days=at / 100, size=2**29, retention_days=7) for at in range(5)]
    for gib, left in (2, 4), (0.5, 1):
        write_policy(tmp_path, "m", Policy(7, gib, 8))
        sweep(settings(tmp_path))
        assert sum(file.exists() for file in files) == left


def test_made_up_routes_take_at_most_half_of_the_bound_from_known_ones():
    queues = {Path(f"junk{n}"): [(str(at), 1) for at in range(10)] for n in range(50)}
    queues[own := Path("own")] = [(str(at), 1) for at in range(80)]
    going = surplus(queues, {own}, bound=100)
    assert going[own] == [str(at) for at in range(30)]
    assert sum(map(len, going.values())) == 480


def test_a_retrain_that_never_ends_does_not_lift_the_bound(tmp_path):
    config = settings(tmp_path, traces_gib=200 / 2**30)
    with Traffic(tmp_path, "m.default").retraining(0):
        for added, left in (4, 4), (1, 2):
            for _ in range(added):
                plant(tmp_path, retention_days=7)
            sweep(config)
            assert len(list(tmp_path.glob("traffic/*/*.parquet"))) == left


@pytest.mark.parametrize("action", ["retention", "forget", "add", "entries"])
def test_a_folder_is_listed_as_often_however_many_files_it_has(tmp_path, action, monkeypatch):
    def listings(count):
        store, listed = Traffic(home := tmp_path / str(count), "m.default"), []
        whole = add(home, "ann")
        for at in range(count):
            file = shutil.copy(whole, whole.with_name(f"f-{at + 1}-x.parquet"))
            samples_file(file, (2,)).touch()
            whole.with_name(f"f-{at + 1}-half.parquet").touch()
        with monkeypatch.context() as patch:
            for name in ("scandir", "listdir"):
                real = getattr(os, name)
                patch.setattr(os, name, lambda x, real=real: listed.append(x) or real(x))
            {
                "retention": lambda: sweep(settings(home)),
                "forget": lambda: traffic.forget(home, Selection(0, time.time())),
                "add": lambda: store.add("f", [Trace([1], 1, "{}", "")], [], ()),
                "entries": lambda: store.entries("f"),
            }[action]()
        return len(listed)

    assert listings(2) == listings(20)


@pytest.mark.parametrize(
    ("method", "samples"), [("unlink", False), ("unlink", True), ("read_bytes", False)]
)
def test_forget_reports_what_it_could_not_delete_and_deletes_the_rest(
    tmp_path, monkeypatch, method, samples
):
    files = [add(tmp_path, "ann", name=name) for name in ("a.default", "a.default", "b.default")]
    victim = samples_file(files[0], (2,)) if samples else files[0]
    with monkeypatch.context() as patch, pytest.raises(UserError, match=victim.name):
        refuse(patch, method, victim)
        forget(settings(tmp_path).locations, Selection(0, time.time(), "ann"))
    assert [file.exists() for file in (victim, *files[1:])] == [True, False, False]
    forget(settings(tmp_path).locations, Selection(0, time.time(), "ann"))
    assert not list(tmp_path.glob("traffic/*/f-*"))


def test_a_folder_that_cannot_be_read_does_not_pass_for_an_empty_one(tmp_path, monkeypatch):
    folder, real = add(tmp_path, "ann").parent, os.scandir

    def scandir(path):
        if Path(path) == folder:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(UserError, match="Permission denied"):
        forget(settings(tmp_path).locations, Selection(0, time.time()))


def test_forget_reaches_the_samples_of_a_running_retrain_and_of_a_killed_one(tmp_path):
    (work := tmp_path / "work" / "m.default" / "retrain").mkdir(parents=True)
    samples = [work / samples_file(add(tmp_path, user), (2,)).name for user in ("ann", "bob")]
    for file in samples:
        file.touch()
    with Traffic(tmp_path, "m.default").retraining(0):
        forget(settings(tmp_path).locations, Selection(0, time.time(), "ann"))
    assert [file.exists() for file in samples] == [False, True]
    forget(settings(tmp_path).locations, Selection(0, time.time(), "nobody"))
    assert not work.exists()


def test_a_full_disk_does_not_hide_an_earlier_failure_to_delete(tmp_path, monkeypatch):
    failures, attempts = Failures(), iter([OSError(28, "No space left on device"), None])
    failures.found.append("a file in the bucket")

    def bar(*_):
        if error := next(attempts):
            raise error

    monkeypatch.setattr("draftloop.data.traffic._bar", bar)
    delete_selected(tmp_path, Selection(0, 1), set(), failures)
    assert failures.found == ["a file in the bucket"]
