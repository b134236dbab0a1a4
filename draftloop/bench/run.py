"""Plain decoding beside each drafter, or servers beside each other, on the same prompts."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial

from draftloop.bench.interleave import Case, System, batches, run_interleaved
from draftloop.bench.local import Local
from draftloop.bench.remote import Remote, address
from draftloop.bench.rows import Row, summarise
from draftloop.cluster.logs import log
from draftloop.cluster.remote import delegate
from draftloop.config import BenchConfig, Config, ReadingConfig
from draftloop.data.prompts import Prompt, read_as
from draftloop.engine.capacity import context_length
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.errors import UserError
from draftloop.pipelines.progress import progress
from draftloop.registry.resolve import open_target, resolve_drafter
from draftloop.registry.runs import open_run
from draftloop.registry.store import Store
from draftloop.registry.versions import Route
from draftloop.storage.scratch import scratch_folder

# Spec-Bench's file keeps MT-Bench's own categories, and its tables report them as one.
_MT_BENCH = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}
_SPEC_BENCH = _MT_BENCH | {"translation", "summarization", "qa", "math_reasoning", "rag"}


def bench(config: Config) -> list[Row]:
    settings = config.bench
    read = partial(read_cases, settings, config.reading, config.storage.endpoint)
    if settings.mlflow:
        _ = Store(config.locations).client  # so that one that is down is found before the measuring
    if settings.urls:
        if settings.api_key and len({address(url).netloc for url in settings.urls}) > 1:
            raise UserError(
                "--api-key: it would go to several servers. Measure them one at a time."
            )
        cases = read(lambda prompt: [], images=True)
        servers = {url: Remote.at(url, settings.model, settings.api_key) for url in settings.urls}
        name, rows = next(iter(servers.values())).model, _over_http(settings, cases, servers)
    else:
        target = open_target(config)[0]
        context = context_length(target, config.engine)

        def first_turn(prompt: Prompt) -> list[int]:
            alone = replace(prompt, follow_ups=[])
            return alone.encode(target.source, settings.max_tokens, context, target.processor)

        cases = read(first_turn, images=not target.processor.refusal)
        name, rows = target.source.name, delegate(config, "evaluate", _in_process, cases)
    if settings.mlflow:
        route = Route(Store(config.locations), name, config.route)
        for row in rows:
            _log(settings, route, row)
    return rows


def read_cases(
    settings: BenchConfig,
    reading: ReadingConfig,
    endpoint: str | None,
    encode: Callable[[Prompt], list[int]],
    images: bool = False,
) -> list[Case]:
    """Read the prompts. Each gets a seed, so that sampled answers can be compared too."""
    sampling = Sampling(max_tokens=settings.max_tokens, temperature=settings.temperature)
    cases: Iterable[Case] = read_as(
        lambda prompt: Case(prompt, encode(prompt), sampling),
        settings.prompts,
        None if settings.by_category else settings.limit,
        reading,
        endpoint=endpoint,
        images=images,
    )
    if settings.by_category:
        cases = _from_each_category(list(cases), settings.limit)
    return [replace(case, sampling=replace(sampling, seed=at)) for at, case in enumerate(cases)]


def _from_each_category(cases: list[Case], limit: int) -> list[Case]:
    """Take `limit` evenly spaced cases of each category, since a file is often sorted."""
    merged = {case.prompt.category for case in cases} == _SPEC_BENCH
    groups = defaultdict(list)
    for case in cases:
        if (name := case.prompt.category) is None:
            raise UserError(f"{case.prompt.origin}: --by-category needs a field named category.")
        name = "mt_bench" if merged and name in _MT_BENCH else name
        groups[name].append(replace(case, category=name))
    counts = [(own, min(limit, len(own))) for own in groups.values()]
    return [own[at * len(own) // count] for own, count in counts for at in range(count)]


def _in_process(config: Config, cases: list[Case]) -> list[Row]:
    settings, (target, route) = config.bench, open_target(config)
    drafters = {"plain": None} | {n: resolve_drafter(n, target, route) for n in settings.drafters}
    engine = Engine(target, replace(config.engine, max_requests=max(settings.concurrencies)))
    return _sweep(settings, cases, lambda: {name: Local(engine, x) for name, x in drafters.items()})


def _over_http(settings: BenchConfig, cases: list[Case], servers: dict[str, Remote]) -> list[Row]:
    first = next(iter(servers.values()))
    systems = ({"plain": first.plain()} if first.ours else {}) | servers
    greeting = replace(cases[0].prompt, messages=[{"role": "user", "content": "Hello."}], tools=[])
    for system in systems.values():  # a server's first answer is often slow
        system([Case(greeting, [], replace(cases[0].sampling, max_tokens=4))], 0)
    return _sweep(settings, cases, lambda: systems)


def _sweep(
    settings: BenchConfig, cases: list[Case], systems: Callable[[], Mapping[str, System]]
) -> list[Row]:
    rows, done = [], 0
    total = len(cases) * settings.repeats * len(settings.concurrencies)
    with progress("Measuring", total) as update:

        def on_done(count: int) -> None:
            nonlocal done
            update(done := done + count)

        for concurrency in settings.concurrencies:
            if any(len(batch) < concurrency for batch in batches(cases, concurrency)):
                log.warning("Not every batch is of %d. Make --limit a multiple of it.", concurrency)
            results = run_interleaved(systems(), cases, concurrency, settings.repeats, on_done)
            rows += summarise(results)
    return rows


def _log(settings: BenchConfig, route: Route, row: Row) -> None:
    """Log a row as its own MLflow run, so that MLflow can show the rows side by side."""
    keys = "prompts", "limit", "max_tokens", "temperature", "repeats", "by_category"
    parameters = {f"bench.{key}": getattr(settings, key) for key in keys}
    parameters |= {"contestant": row.name, "concurrency": row.concurrency}
    figures = {k: v for k, v in asdict(row).items() if isinstance(v, int | float)}
    for group in ("first_token_ms", "per_token_ms", "step_shares"):
        figures |= {f"{group}.{key}": value for key, value in getattr(row, group).items()}
    for category, own in row.categories.items():
        figures[f"speedup.{re.sub(r'[^A-Za-z0-9_-]', '_', category)[:200]}"] = own.speedup
    with (
        scratch_folder() as scratch,
        open_run(route, f"bench-{row.name}", parameters, scratch / "run_id") as run,
    ):
        run.log({key: float(value) for key, value in figures.items()})
        for position, rate in enumerate(row.acceptance_by_position, 1):
            run.log({"acceptance_by_position": rate}, position)
        for repeat, own in enumerate(row.repeats, 1):
            run.log({"speedup_by_repeat": own.speedup}, repeat)
