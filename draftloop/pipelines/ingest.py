"""Turn request logs into captured traffic. It needs the target's tokenizer, and runs no layer.

Every record is read and checked before the first trace is stored.
"""

import logging
import math
import sqlite3
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from draftloop import storage
from draftloop.config import CaptureConfig, Config, ReadingConfig
from draftloop.data.prompt_files.records import BadRecord, BadRecords, Record
from draftloop.data.prompt_files.sources import records
from draftloop.data.prompts import usual_variables
from draftloop.data.request_logs import ledger as ledgers
from draftloop.data.request_logs.exchange import Exchange, Reason, Skip
from draftloop.data.request_logs.layouts import Logged
from draftloop.data.request_logs.ledger import Ledger
from draftloop.data.request_logs.staging import Staging
from draftloop.data.request_logs.tokens import tokens_of
from draftloop.data.retention import Policy, read_policy, write_policy
from draftloop.data.traces import Trace
from draftloop.data.traffic import Selection, Traffic, user_key
from draftloop.data.traffic_files import DAY
from draftloop.errors import UserError
from draftloop.models.source import Source
from draftloop.pipelines.progress import console
from draftloop.pipelines.retention import expire, folder_model
from draftloop.storage.home import make_home
from draftloop.storage.scratch import scratch_folder

log = logging.getLogger(__name__)

# A retrain rebuilds a whole file's hidden states at once, in memory.
_FILE_TOKENS, _FILE_TRACES = 1 << 15, 256
_LINE_SECONDS = 30


@dataclass(frozen=True)
class Ingested:
    target: str
    route: str
    traces: int
    skipped: int
    reasons: dict[str, int]  # how many were skipped for each
    retention_days: float


def ingest(config: Config, logs: Sequence[str], models: Collection[str] = ()) -> Ingested:
    """Store the requests in `logs`. `models` are the target's names there, if it shares them."""
    if not logs:
        raise UserError("No log was named. Give a file, a folder or a glob.")
    storage.check(config.storage)
    source, root = Source(config.need_target(), config.revision), storage.root(config.locations)
    traffic = Traffic(root, f"{folder_model(source.name)}.{config.route}")
    found = chain.from_iterable(records(x, config.reading, config.storage.endpoint) for x in logs)
    try:
        with (
            scratch_folder(make_home(config.home)) as scratch,
            ledgers.opened(root, traffic, source.fingerprint, scratch) as ledger,
            closing(Staging(scratch / "staging.db")) as staging,
        ):
            choice = ModelChoice(source.name, models)
            reader = Reader(source, config.route, config.reading, choice, traffic, ledger, staging)
            skipped = reader.read(_with_progress(found))
            days = _record_policy(root, folder_model(source.name), config.route, config.capture)
            with ledger.writing(staging.ids(), reader.now):
                files = _store(staging.traces(), traffic, source.fingerprint, days, skipped)
    except (OSError, sqlite3.Error) as error:
        raise UserError(
            f"The traces cannot be stored: {getattr(error, 'strerror', None) or error}. "
            "Mend that and run this again, which adds only what is missing."
        ) from error

    expire(config)
    kept = sum(files.get(name, 0) for name in storage.names(traffic.folder))
    if lost := sum(files.values()) - kept:
        skipped[Reason.OVER_SIZE_BOUND] = lost
        log.warning("The %d oldest traces did not fit within capture.traces_gib.", lost)
    reasons = {str(reason): count for reason, count in skipped.most_common() if count}
    return Ingested(source.name, config.route, kept, skipped.total(), reasons, days)


class ModelChoice:
    """Which of a log's models is the target. A server may call it anything."""

    def __init__(self, target: str, given: Collection[str]) -> None:
        self._target, self._given = target, given
        self._wanted = set(map(_short, given or [target]))
        self._found, self._others = False, Counter[str]()

    def label(self, names: Sequence[str]) -> str:
        """Nothing for the target, or a name that may yet prove to be its. Others are skipped."""
        if not names or self._wanted.intersection(map(_short, names)):
            self._found |= bool(names)
            return ""
        self._others[name := _short(names[0])] += 1
        if self._given or self._found:
            raise Skip(Reason.OTHER_MODEL)
        return name

    def others(self) -> Collection[str]:
        """The labels that are not the target's, now that the whole log has been read."""
        names = ", ".join(name[:80] for name, _ in self._others.most_common(8))
        if self._found or not self._others:
            return self._others
        if self._given or len(self._others) > 1:
            missing = ", ".join(self._given or [self._target])
            raise UserError(
                f"No request is to {missing}. The log has {names}. "
                "Pass --model with the target's name there."
            )
        log.warning("The log's only model, %s, is taken to be %s.", names, self._target)
        return ()


def _short(model: str) -> str:
    """A model's name without its owner, folder or LiteLLM provider."""
    return model.rstrip("/").rpartition("/")[2].casefold()


class Reader:
    """Stages the requests that are to be stored, and counts the others."""

    def __init__(
        self,
        source: Source,
        route: str,
        reading: ReadingConfig,
        models: ModelChoice,
        traffic: Traffic,
        ledger: Ledger,
        staging: Staging,
    ) -> None:
        self.now = time.time()
        self._source, self._route, self._column = source, route, reading.column
        self._models, self._ledger, self._staging = models, ledger, staging
        self._barred, self._bad = traffic.barred(), BadRecords(reading.skip_bad)
        self._skipped, self._variables = Counter[Reason](), usual_variables(reading)

    def read(self, found: Iterable[Record]) -> Counter[Reason]:
        for record in found:
            self._read(record, whole=False)
        for record in self._staging.joined_halves():
            self._read(record, whole=True)
        self._skipped[Reason.OTHER_MODEL] += self._staging.drop_models(self._models.others())
        self._skipped[Reason.BAD] = self._bad.count
        return self._skipped

    def _read(self, record: Record, whole: bool) -> None:
        try:
            logged = Logged(record.value, self._column)
            if not whole and (key := logged.partner_key) is not None:
                return self._staging.add_half(key, record.origin, logged)
            for exchange in logged.exchanges():
                try:
                    self._stage(exchange)
                except Skip as skip:
                    self._skipped[skip.reason] += 1
        except Skip as skip:
            self._skipped[skip.reason] += 1
        except BadRecord as fault:
            self._bad.note(record.origin, fault)

    def _stage(self, exchange: Exchange) -> None:
        model, known = self._models.label(exchange.models), self._ledger.look_up(exchange.id)
        senders = [*map(user_key, exchange.senders)]
        facts = Trace(
            text=[],
            prompt_length=0,
            sampling=exchange.sampling,
            route=self._route,
            # `forget` reaches no time in the future, and an undated request keeps its first date.
            created=min(exchange.created or math.inf, known.seen or self.now),
            id=self._ledger.trace_id(exchange.id),
            user=senders[0] if senders else None,
            other_senders=senders[1:],
        )
        if any(_bars(selection, facts, exchange.created is None) for selection in self._barred):
            raise Skip(Reason.FORGOTTEN)
        if known.done or self._staging.has(exchange.id):
            raise Skip(Reason.ALREADY_INGESTED)
        tokens = tokens_of(exchange, self._source, self._variables)
        self._staging.add(exchange.id, model, facts, tokens)


def _bars(selection: Selection, trace: Trace, undated: bool) -> bool:
    """Whether a `forget` meant this request. An undated one of its user's may be from any time."""
    return selection.holds(trace) or (undated and selection.user in trace.senders)


def _with_progress(found: Iterable[Record]) -> Iterator[Record]:
    printed = time.monotonic()
    for record in found:
        if (now := time.monotonic()) - printed > _LINE_SECONDS:
            printed = now
            console.print(f"Reading {record.origin}")
        yield record


def _record_policy(root: Path, model: str, route: str, settings: CaptureConfig) -> float:
    """Tell other processes to keep this route's traffic. Returns the days that it is kept for.

    What a server has recorded holds, unless this command was given another value.
    """
    found, defaults = read_policy(root, model), CaptureConfig()
    policy = found or Policy.of(settings)
    policy = replace(policy, routes=tuple(sorted({route, *policy.routes})))
    if settings.traces_gib != defaults.traces_gib:
        policy = replace(policy, traces_gib=settings.traces_gib)
    if policy != found:
        write_policy(root, model, policy)
    given = settings.retention_days != defaults.retention_days
    return settings.retention_days if given else policy.retention_days


def _store(
    traces: Iterable[Trace],
    traffic: Traffic,
    fingerprint: str,
    days: float,
    skipped: Counter[Reason],
) -> dict[str, int]:
    """Write the traces, and return how many each file holds."""
    files = {}
    for batch in _batches(traces):
        now = time.time()  # of this file, so that it is new to a retrain that began meanwhile
        stamped = [replace(trace, ingested=now) for trace in batch]
        if file := traffic.add(fingerprint, stamped, (), (), days * DAY, patience=-1):
            files[file.name] = len(batch)
        else:
            skipped[Reason.FORGOTTEN] += len(batch)
    return files


def _batches(traces: Iterable[Trace]) -> Iterator[list[Trace]]:
    batch: list[Trace] = []
    tokens = 0
    for trace in traces:
        batch.append(trace)
        if (tokens := tokens + len(trace.text)) >= _FILE_TOKENS or len(batch) == _FILE_TRACES:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch
