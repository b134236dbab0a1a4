"""draftloop beside llama.cpp and transformers, on the same weights, prompts and cores.

    python benchmarks/peers.py --target MODEL --data FOLDER --work DIR \\
        [--small MODEL] [--math DRAFTER] [--sql DRAFTER] [--quantization int8] [--only SECTION...]

FOLDER holds `math.jsonl`, `sql.jsonl` and their `_test` files. llama.cpp's settings are chosen on
the former, and all is measured on the latter. With `--small`, the peers also try that draft model.
llama.cpp also tries our drafter, exported, and an n-gram cache of the answers in `--home`.
DIR keeps the build, the converted weights and the chosen settings. Each result is a line of JSON.
A line with `best` names llama.cpp's fastest mode in f16 or bf16, or in q8_0 if ours is quantized.
"""

import argparse
import json
import shlex
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peer_llama_cpp as llama
from bandwidth import Bandwidth
from endpoint import serving

from draftloop.bench.interleave import Answer, BatchResult, Case, System, run_interleaved
from draftloop.bench.local import Local
from draftloop.bench.remote import Remote
from draftloop.bench.rows import Row, summarise
from draftloop.chat.prompt import encode_chat
from draftloop.config import given, load_config
from draftloop.data.prompts import Prompt, read_prompts
from draftloop.data.recorder import answer
from draftloop.data.traces import read_traces
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.timing import pass_seconds
from draftloop.models.source import Source
from draftloop.registry.portable import export_drafter
from draftloop.registry.resolve import find_drafter, open_target, resolve_drafter

# After draftloop, so that OpenMP is set up as it is in the product.
import torch  # isort: skip
from peer_transformers import Transformers, process  # isort: skip

SECTIONS = "plain", "rows", "prefill", "math", "sql", "streams", "transformers", "samples"
KINDS = "f16", "bf16", "q8_0"  # of llama.cpp's weights. The last changes texts
STREAMS, PREFILL, SAMPLES = 16, 512, 32


def report(section: str, **figures: Any) -> None:
    rounded = {k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}
    print(json.dumps({"section": section} | rounded), flush=True)


def race(
    section: str, field: Mapping[str, System], cases: Sequence[Case], streams: int = 1
) -> list[Row]:
    """Ours is the first contestant. `by_turn` is its worst and best ratio on one batch."""
    turns = run_interleaved(field, cases, streams)
    rows = summarise(turns)
    for row in rows:
        pairs = zip(turns[rows[0].name], turns[row.name], strict=True)
        each = [summarise({"it": [it], "ours": [ours]})[1].speedup for ours, it in pairs]
        comparable = len({type(turns[x.name][0].answers[0].text) for x in (row, rows[0])}) == 1
        whole = row.end_to_end_tokens_per_second
        report(
            section,
            name=row.name,
            tokens_per_second=row.tokens_per_second,
            with_prefill=whole,
            ours_over_it=1 / row.speedup if row.speedup else None,
            by_turn=[round(min(each), 2), round(max(each), 2)],
            ours_over_it_with_prefill=rows[0].end_to_end_tokens_per_second / whole,
            tokens_per_step=row.tokens_per_step,
            identical=row.identical if comparable else None,
        )
    return rows


class Peers:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.threads = args, torch.get_num_threads()
        flags = {"target": args.target, "home": args.home, "engine.quantization": args.quantization}
        self.config = load_config([], given(flags))
        self.target, self.route = open_target(self.config)
        self.small = Source(args.small) if args.small else None
        self.kinds = args.kinds or (["q8_0"] if args.quantization else KINDS)
        self.rivals = [x for x in self.kinds if (x == "q8_0") == bool(args.quantization)]
        if not self.rivals:
            sys.exit("--kinds needs q8_0 with --quantization, and f16 or bf16 without it.")

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.target, self.config.engine)

    def cases(self, name: str, limit: int) -> list[Case]:
        sampling = Sampling(max_tokens=self.args.max_tokens)
        encode = partial(encode_chat, self.target.source)
        prompts = read_prompts(str(self.args.data / f"{name}.jsonl"), limit)
        return [Case(prompt, encode(prompt.messages), sampling) for prompt in prompts]

    def local(self, drafter: str = "none") -> Local:
        return Local(self.engine, resolve_drafter(drafter, self.target, self.route))

    # llama.cpp

    @cached_property
    def llama(self) -> llama.LlamaCpp:
        built = llama.LlamaCpp(self.args.work, self.threads)
        built.install()
        return built

    def server(self, held: ExitStack, flags: str, kind: str, streams: int = 1) -> Remote:
        source = self.target.source
        if self.small and "draft-simple" in flags:
            small = self.llama.weights(self.small.name, self.small.folder, kind)
            flags += f" --model-draft {shlex.quote(str(small))}"
        weights = self.llama.weights(source.name, source.folder, kind)
        remote = held.enter_context(self.llama.serving(weights, flags, streams))
        return warmed(remote)

    def contestant(self, held: ExitStack, flags: str, kind: str, streams: int = 1) -> System:
        server = self.server(held, flags, kind, streams)
        return llama.self_timed(server) if streams == 1 else server

    def speeds(
        self, choices: list[str], kind: str, prompts: str = "math", streams: int = 1
    ) -> dict[str, float]:
        """The tokens per second of some settings, on training prompts."""
        args, file = self.args, self.args.work / "settings.json"
        small = args.small if "draft-simple" in choices[0] else None
        given_with = args.target, kind, small, args.max_tokens, args.tuning, self.threads
        known = json.loads(file.read_text()) if file.exists() else {}
        if (key := json.dumps([*given_with, prompts, streams, choices])) not in known:
            with ExitStack() as held:
                field = {flags: self.contestant(held, flags, kind, streams) for flags in choices}
                cases = self.cases(prompts, max(streams, self.args.tuning))
                rows = summarise(run_interleaved(field, cases, streams))
            known[key] = {row.name: row.tokens_per_second for row in rows}
            file.write_text(json.dumps(known, indent=2))
        return known[key]

    def best(self, choices: list[str], kind: str, prompts: str = "math", streams: int = 1) -> str:
        speeds = self.speeds(choices, kind, prompts, streams)
        return max(speeds, key=speeds.__getitem__)

    @cached_property
    def fastest_kind(self) -> str:
        """In plain decoding. Drafting and batching are tuned on this one, and used with all."""
        return max(self.rivals, key=lambda kind: max(self.speeds(llama.PLAIN, kind).values()))

    def modes(self, prompts: str) -> dict[str, str]:
        """The best settings of each way to decode. The fastest way to draft comes first."""
        kind = self.fastest_kind
        plain = self.best(llama.PLAIN, kind)
        drafting = {"n-gram": llama.NGRAM} | ({"draft": llama.DRAFT} if self.small else {})
        drafting["our eagle3"] = with_file(llama.EAGLE3, "--model-draft", self.eagle3(prompts))
        if cache := self.ngram_cache():
            drafting["n-gram cache"] = with_file(llama.CACHED, "--lookup-cache-static", cache)
        speeds = {
            mode: self.speeds([f"{plain} {flags}" for flags in choices], kind, prompts)
            for mode, choices in drafting.items()
        }
        fastest_first = sorted(speeds, key=lambda mode: -max(speeds[mode].values()))
        best = {mode: max(speeds[mode], key=speeds[mode].__getitem__) for mode in fastest_first}
        return best | {"plain": plain}

    def eagle3(self, prompts: str) -> Path:
        drafter = find_drafter(getattr(self.args, prompts), self.target, self.route)
        with TemporaryDirectory() as folder:
            export_drafter(drafter, Path(folder), "vllm")
            return self.llama.eagle3(prompts, Path(folder), self.target.source.folder)

    def ngram_cache(self) -> Path | None:
        """From the answers that `distill` has stored for this target, if there are any."""
        source, folder = self.target.source, self.config.home / "traces" / self.route.name
        traces = (trace for file in folder.glob("*.parquet") for trace in read_traces(file))
        texts = [source.decode(trace.text[trace.prompt_length :]) for trace in traces]
        weights = self.llama.weights(source.name, source.folder, self.fastest_kind)
        return self.llama.ngram_cache(weights, texts) if texts else None

    def race_llama(
        self, section: str, field: Mapping[str, System], cases: Sequence[Case], streams: int = 1
    ) -> None:
        ours, *others = race(section, field, cases, streams)
        rivals = [row for row in others if row.name.split()[1] in self.rivals]
        best = max(rivals, key=lambda row: row.tokens_per_second)
        report(
            section, best=best.name, ours_over_it=ours.tokens_per_second / best.tokens_per_second
        )

    # The sections

    def plain(self) -> None:
        settings = {kind: self.best(llama.PLAIN, kind) for kind in self.kinds}
        report("plain", settings=settings)
        ours, size, shares = self.local(), self.target.pass_bytes, []
        memory = Bandwidth(size, self.threads)

        def beside_memory(cases: Sequence[Case], repeat: int) -> BatchResult:
            before, turn, after = memory(), ours(cases, repeat), memory()
            shares.append(
                (size * turn.decoding_tokens / turn.decoding_seconds, (before + after) / 2)
            )
            return turn

        with ExitStack() as held:
            field: dict[str, System] = {"draftloop": beside_memory}
            for kind, flags in settings.items():
                field[f"llama.cpp {kind}"] = self.contestant(held, flags, kind)
            self.race_llama("plain", field, self.cases("math_test", self.args.limit))
        read, possible = map(statistics.mean, zip(*shares, strict=True))
        report(
            "plain", weights_gb_per_second=read / 1e9, memory=possible / 1e9, share=read / possible
        )

    def rows(self) -> None:
        rounds = [pass_seconds(self.target, (1, 4, 8, 12), context=150) for _ in range(10)]
        for rows in rounds[0]:
            ms = 1e3 * statistics.median(times[rows] for times in rounds)
            over_one = statistics.median(times[rows] / times[1] for times in rounds)
            report("rows", rows=rows, ms=ms, over_one=over_one)

    def prefill(self) -> None:
        """Time to the first token. Both are given the same tokens, and reuse none."""
        text = [token for case in self.cases("math_test", 100) for token in case.tokens]
        one, prompt = Sampling(max_tokens=1), Prompt(origin="")
        starts = range(0, min(len(text), 4 * PREFILL) - PREFILL + 1, PREFILL)
        cases = [Case(prompt, text[start : start + PREFILL], one) for start in starts]
        ours = self.local()

        field: dict[str, System] = {"draftloop": lambda cases, _: ours(cases, time.time_ns())}
        with ExitStack() as held:
            for kind, flags in product(self.kinds, llama.PLAIN):
                field[f"llama.cpp {kind} {flags}"] = llama.reading(self.server(held, flags, kind))
            turns = run_interleaved(field, cases)
        for name, own in turns.items():
            report(
                "prefill",
                name=name,
                tokens_per_second=PREFILL * len(own) / sum(x.seconds for x in own),
            )

    def over_http(self, prompts: str, drafter: str) -> None:
        modes = self.modes(prompts)
        report(prompts, settings=modes)
        elsewhere = dict.fromkeys([next(iter(modes)), "n-gram", "plain"])
        with ExitStack() as held:
            field = {"draftloop": self.endpoint(held, drafter)}
            for kind in self.kinds:
                for mode in modes if kind == self.fastest_kind else elsewhere:
                    field[f"llama.cpp {kind} {mode}"] = self.contestant(held, modes[mode], kind)
            self.race_llama(prompts, field, self.cases(f"{prompts}_test", self.args.limit))

    def endpoint(self, held: ExitStack, drafter: str) -> System:
        flags = ["--drafter", drafter]
        flags += ["--quantization", self.args.quantization] if self.args.quantization else []
        client = held.enter_context(serving(self.args.target, self.config.home, *flags))
        return warmed(Remote.at(str(client.api.base_url)))

    def math(self) -> None:
        self.over_http("math", self.args.math)

    def sql(self) -> None:
        self.over_http("sql", self.args.sql)

    def streams(self) -> None:
        flags = self.best(llama.BATCHED, self.fastest_kind, streams=STREAMS)
        report("streams", settings=flags)
        with ExitStack() as held:
            field = {"draftloop": self.endpoint(held, self.args.math)}
            for kind in self.kinds:
                field[f"llama.cpp {kind}"] = self.server(held, flags, kind, STREAMS)
            self.race_llama("streams", field, self.cases("math_test", 2 * STREAMS), STREAMS)

    def transformers(self) -> None:
        folder, field = str(self.target.source.folder), {"draftloop": self.local(self.args.math)}
        modes: dict[str, dict[str, Any]] = {
            "plain": {},
            "lookup": {"prompt_lookup_num_tokens": 4, "max_matching_ngram_size": 3},
            "longer lookup": {"prompt_lookup_num_tokens": 10, "max_matching_ngram_size": 2},
        }
        if self.small:
            modes["assisted"] = {"assistant_model": str(self.small.folder)}
        with process() as pool:
            theirs = {
                f"transformers {dtype} {mode}": Transformers(pool, folder, dtype, **options)
                for dtype in ("float32", "bfloat16")
                for mode, options in modes.items()
            }
            race(
                "transformers",
                {**field, **theirs},
                self.cases("math_test", self.args.limit // 3 or 1),
            )

    def samples(self) -> None:
        """As `distill` makes them. Transformers only writes the answers, and keeps no states."""
        taps, folder = (0, 1, self.target.shape.layers - 1), str(self.target.source.folder)

        def ours(cases: Sequence[Case], repeat: int) -> BatchResult:
            start, prompts = time.perf_counter(), [case.tokens for case in cases]
            made = sorted(answer(self.engine, prompts, cases[0].sampling, taps), key=lambda x: x[0])
            seconds = time.perf_counter() - start
            texts = [tuple(sample.text[sample.prompt_length :]) for _, sample in made]
            return BatchResult([Answer(text, len(text), 0, seconds) for text in texts], seconds)

        with process() as pool:
            theirs = {
                f"transformers {x}": Transformers(pool, folder, x) for x in ("float32", "bfloat16")
            }
            turns = run_interleaved(
                {"draftloop": ours, **theirs}, self.cases("math_test", SAMPLES), SAMPLES
            )
        for row in summarise(turns):
            report("samples", name=row.name, with_prefill=row.end_to_end_tokens_per_second)


def with_file(choices: list[str], flag: str, path: Path) -> list[str]:
    return [f"{flags} {flag} {shlex.quote(str(path))}" for flags in choices]


def warmed(remote: Remote) -> Remote:
    greeting = Prompt(messages=[{"role": "user", "content": "Hello."}], origin="")
    remote([Case(greeting, [], Sampling(max_tokens=8))], 0)
    return remote


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--small", help="a draft model for the peers")
    parser.add_argument("--quantization", choices=["int8"], help="ours, which then meets q8_0")
    parser.add_argument(
        "--kinds", nargs="+", choices=KINDS, help="llama.cpp's, all in memory at once"
    )
    for name in "--data", "--work":
        parser.add_argument(name, type=Path, required=True)
    for name in "--math", "--sql":
        parser.add_argument(name, default="champion", help="a drafter")
    parser.add_argument("--home")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--limit", type=int, default=10, help="prompts; transformers gets a third")
    parser.add_argument("--tuning", type=int, default=2, help="prompts for choosing settings")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    peers = Peers(args)
    for section in args.only:
        getattr(peers, section)()


if __name__ == "__main__":
    main()
