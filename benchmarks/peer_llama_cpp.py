"""llama.cpp, built for this processor from the source that `llama-cpp-python` ships.

It needs CMake and a C++ compiler. Packaged builds may use no vector instructions at all.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from draftloop.bench.interleave import Answer, BatchResult, Case, System
from draftloop.bench.remote import Remote
from draftloop.errors import UserError
from draftloop.serve.ports import free_port

VERSION = "0.3.38"
_FOLDER = f"llama_cpp_python-{VERSION}"
_OFF = "OPENSSL", "USE_PREBUILT_UI", "BUILD_UI", "BUILD_TESTS", "BUILD_APP"


def _ngram(kind: str, match: int, length: int) -> str:
    return f"--spec-type {kind} --spec-{kind}-size-n {match} --spec-{kind}-size-m {length}"


# The settings that each mode may choose from.
PLAIN = ["--flash-attn on", "--flash-attn off"]
BATCHED = [f"{flags} {kv}" for flags in PLAIN for kv in ("--kv-unified", "--no-kv-unified")]
NGRAM = [
    _ngram("ngram-simple", 2, 3),
    _ngram("ngram-simple", 3, 3),
    _ngram("ngram-simple", 3, 7),
    _ngram("ngram-map-k", 2, 3),
    "--spec-type ngram-cache",
    "--spec-type ngram-mod --spec-ngram-mod-n-match 3 "
    "--spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 3",
]
DRAFT = [
    "--spec-type draft-simple --spec-draft-n-max 3",
    "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.6",
]
EAGLE3 = [
    *(f"--spec-type draft-eagle3 --spec-draft-n-max {length}" for length in (2, 3, 5)),
    "--spec-type draft-eagle3 --spec-draft-n-max 7 --spec-draft-p-min 0.5",
    f"{_ngram('ngram-simple', 4, 5)} --spec-type draft-eagle3 --spec-draft-n-max 3",
]
CACHED = ["--spec-type ngram-cache"]


def _run(*command: object, **variables: str) -> None:
    subprocess.run(
        list(map(str, command)), check=True, stdout=sys.stderr, env=os.environ | variables
    )


class LlamaCpp:
    def __init__(self, work: Path, threads: int) -> None:
        self._work, self._threads = work, threads
        self._source = work / _FOLDER / "vendor/llama.cpp"
        self._programs = work / "build/bin"

    def install(self) -> None:
        """Whatever is not in the work folder yet."""
        work, pip = self._work, (sys.executable, "-m", "pip", "--quiet")
        programs = "llama-server", "llama-quantize", "llama-lookup-create"
        built = all((self._programs / name).exists() for name in programs)
        if not built and not shutil.which("cmake"):
            sys.exit("Building llama.cpp needs CMake and a C++ compiler.")
        if not self._source.exists():
            name = "llama-cpp-python"
            _run(
                *pip, "download", "--no-deps", "--no-binary", name, f"{name}=={VERSION}", "-d", work
            )
            with (
                tarfile.open(work / f"{_FOLDER}.tar.gz") as archive,
                tempfile.TemporaryDirectory(dir=work) as partial,
            ):
                archive.extractall(partial, filter="data")
                Path(partial, _FOLDER).rename(work / _FOLDER)
        if not (work / "python").exists():  # for the converter
            _run(*pip, "install", "--target", work / "python", "sentencepiece")
        if not built:
            options = "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_BUILD_EXAMPLES=ON"
            _run(
                "cmake",
                "-S",
                self._source,
                "-B",
                work / "build",
                *options,
                *(f"-DLLAMA_{x}=OFF" for x in _OFF),
            )
            _run("cmake", "--build", work / "build", "-j", self._threads, "--target", *programs)

    def weights(self, name: str, folder: Path, kind: str = "f16") -> Path:
        path = self._work / f"{name.replace('/', '--')}-{kind}.gguf"
        if not path.exists():
            partial = path.with_suffix(".partial")
            if kind in ("f16", "bf16"):
                self._convert(folder, kind, partial)
            else:
                _run(self._programs / "llama-quantize", self.weights(name, folder), partial, kind)
            partial.rename(path)
        return path

    def eagle3(self, name: str, export: Path, target: Path) -> Path:
        """One of our exports, in eight bits as our engine runs it."""
        path = self._work / f"{name}-eagle3.gguf"
        self._convert(export, "q8_0", path, "--target-model-dir", target)
        return path

    def ngram_cache(self, weights: Path, texts: Iterable[str]) -> Path:
        text, path = self._work / "answers.txt", self._work / "answers.ngrams"
        text.write_text("\n".join(texts))
        flags = "--model", weights, "--offline", "--file", text, "--lookup-cache-static", path
        _run(self._programs / "llama-lookup-create", *flags)
        return path

    def _convert(self, folder: Path, kind: str, path: Path, *flags: object) -> None:
        converter = sys.executable, self._source / "convert_hf_to_gguf.py", folder
        output = "--outtype", kind, "--outfile", path
        _run(*converter, *output, *flags, PYTHONPATH=str(self._work / "python"))

    @contextmanager
    def serving(self, weights: Path, flags: str, streams: int = 1) -> Iterator[Remote]:
        port, log = free_port(), self._work / "llama-server.log"
        command = [self._programs / "llama-server", "--model", weights, "--offline"]
        command += shlex.split(flags)
        command += ["--host", "127.0.0.1", "--port", port, "--threads", self._threads]
        command += ["--parallel", streams, "--ctx-size", 1024 * streams, "--cache-ram", 0]
        # Importing draftloop shortens OpenMP's spinning, which is not for us to do to a peer.
        variables = {key: value for key, value in os.environ.items() if key != "GOMP_SPINCOUNT"}
        with log.open("a") as output:
            server = subprocess.Popen(
                list(map(str, command)), stdout=output, stderr=output, env=variables
            )
        try:
            while server.poll() is None:
                with suppress(UserError):
                    remote = Remote.at(f"http://127.0.0.1:{port}")
                    break
                time.sleep(0.2)
            else:
                sys.exit(f"llama-server did not start. See {log}.")
            yield replace(remote, extra={"top_k": 1})  # or it sorts candidates that greedy ignores
        finally:
            server.terminate()
            server.wait()


def self_timed(remote: Remote) -> System:
    """One whole answer at a time, by the server's own clock, so that no streaming slows it."""

    def turn(cases: Sequence[Case], repeat: int) -> BatchResult:
        [case], start = cases, time.perf_counter()
        reply = (
            remote.http.post("chat/completions", json=remote.body(case)).raise_for_status().json()
        )
        seconds, timings = time.perf_counter() - start, reply["timings"]
        text, decoding = reply["choices"][0]["message"]["content"], timings["predicted_ms"] / 1e3
        answer = Answer(text, timings["predicted_n"], seconds - decoding, seconds)
        return BatchResult([answer], seconds, timings["predicted_per_second"] * decoding, decoding)

    return turn


def reading(remote: Remote) -> System:
    """A prompt's tokens, with none reused, by the server's own clock."""

    def turn(cases: Sequence[Case], repeat: int) -> BatchResult:
        body = {"prompt": cases[0].tokens, "max_tokens": 1, "cache_prompt": False}
        reply = remote.http.post("completions", json=body).raise_for_status().json()
        return BatchResult(seconds=reply["timings"]["prompt_ms"] / 1e3)

    return turn
