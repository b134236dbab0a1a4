import errno
import logging

import numba
import pytest
from numba.core import caching

from draftloop.kernels.cpu import compiling


def doubled(x):
    return 2 * x


def compilations():
    """Of a start that runs `doubled`."""
    kernel = compiling.compiled()(doubled)
    assert kernel(4) == 8
    return len(kernel.stats.cache_misses)


@pytest.fixture(autouse=True)
def cache_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(logging.getLogger("draftloop"), "propagate", True)
    compiling._warn_of_no_cache.cache_clear()


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept", [0, 40])
def test_a_damaged_cache_is_written_anew(tmp_path, suffix, kept):
    assert [compilations(), compilations()] == [1, 0]
    [file] = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:kept])
    assert [compilations(), compilations()] == [1, 0]


@pytest.mark.parametrize(
    "failing",
    [(caching._CacheLocator, "ensure_cache_path"), (caching.IndexDataCacheFile, "save")],
    ids=["no folder", "full disk"],
)
def test_kernels_run_where_they_cannot_be_kept(monkeypatch, caplog, failing):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(*failing, refuse)
    assert [compilations(), compilations()] == [1, 1]
    assert "NUMBA_CACHE_DIR" in caplog.text
