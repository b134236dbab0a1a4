"""Write finished requests to disk, on a thread of its own. Serving never waits for it."""

import json
import queue
import random
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from numbers import Real
from typing import NamedTuple

from draftloop import storage
from draftloop.config import Config
from draftloop.data.activity import Heartbeat
from draftloop.data.recorder import lesson_of, recorded_boundaries
from draftloop.data.traces import Trace
from draftloop.data.traffic import Traffic
from draftloop.drafters.base import Drafter, Lesson
from draftloop.engine.engine import Engine
from draftloop.engine.request import Request
from draftloop.notices import Notices, log
from draftloop.registry.store import model_name
from draftloop.serve.threads import apart
from draftloop.train.trainer import first_taps

_BATCH = 32
_MOST_TRACES = 4096  # unwritten, as on a full disk. Beyond these, new ones are dropped
_MOST_LESSON_BYTES = 256 << 20  # unwritten. Beyond these, lessons are left to be rebuilt
_MOST_ROUTES = 64
_TRIM_SECONDS = 60


@dataclass(frozen=True)
class Ticket:
    """The decision to capture a request, made when it arrives."""

    arm: str | None
    taps: tuple[int, ...]
    record: tuple[int, ...]


class Captured(NamedTuple):
    trace: Trace
    lesson: Lesson | None

    @property
    def lesson_bytes(self) -> int:
        return self.lesson.taps.nbytes + self.lesson.hidden.nbytes if self.lesson else 0


class Capture:
    def __init__(self, config: Config, engine: Engine, on_drop: Callable[[int], None]) -> None:
        self._warned: set[str] = set()
        self._on_drop = on_drop
        self.notices = Notices()
        self._home, self._settings, self._engine = config.home, config.capture, engine
        self._root, self._routes = storage.root(config), set[str]()  # known to have traffic
        self._keeps_lessons = config.capture.lessons_gib > 0 and not config.storage.uri
        self._first_taps = first_taps(config.training, engine.target)
        source = engine.target.source
        self._fingerprint, self._target = source.fingerprint, source.name
        self._inbox: queue.Queue[tuple[Request, Ticket]] = queue.Queue(_MOST_TRACES)
        self._batches: dict[tuple[str, tuple[int, ...]], list[Captured]] = defaultdict(list)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="capture", daemon=True)
        self._thread.start()

    def samples(self) -> bool:
        return random.random() < self._settings.rate

    def ticket(self, champion: Drafter | None, arm: str | None, prompt_length: int) -> Ticket:
        taps = champion.taps if champion is not None and champion.trainable else self._first_taps
        keeping_up = self._keeps_lessons and self._inbox.qsize() < 4 * _BATCH
        size = 4 * prompt_length * (len(taps) + 1) * self._engine.target.shape.hidden
        record = (
            recorded_boundaries(self._engine.target, taps)
            if keeping_up and size < _MOST_LESSON_BYTES
            else ()
        )
        return Ticket(arm, taps, record)

    def offer(self, request: Request, ticket: Ticket) -> None:
        if request.finish_reason in ("stop", "length"):
            try:
                self._inbox.put_nowait((request, ticket))
            except queue.Full:
                self._drop(1, "they come faster than they are written")

    def close(self) -> None:
        """Writes what is left."""
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        heartbeat, flushed, trimmed = Heartbeat(self._home), time.monotonic(), -float("inf")
        closing = False
        while not closing:
            closing, now = self._closed.wait(0.25), time.monotonic()
            if self._engine.busy:
                heartbeat.beat()
            while not self._inbox.empty():
                with self.notices.survived("Capturing"):
                    self._take(*self._inbox.get())
            if overdue := closing or now - flushed >= self._settings.flush_seconds:
                flushed = now
            for key, batch in list(self._batches.items()):
                if overdue or (len(batch) >= _BATCH and not self.notices.faults):
                    with self.notices.survived(f"Writing traces of route {key[0]}"):
                        self._write(*key)
            if now - trimmed >= _TRIM_SECONDS:
                trimmed = now
                self._routes.clear()
                with self.notices.survived("Trimming traces"):
                    for traffic in self._folders():
                        traffic.trim(self._settings)

    def _take(self, request: Request, ticket: Ticket) -> None:
        waiting = [captured for batch in self._batches.values() for captured in batch]
        if len(waiting) >= _MOST_TRACES:
            self._drop(1, "too many are unwritten")
            return
        lesson = None
        if ticket.record and sum(x.lesson_bytes for x in waiting) < _MOST_LESSON_BYTES:
            lesson = apart(lesson_of, self._engine.target, request)
        # Numbers alone: any other option, such as a stop string, can spell a user's text.
        options = {k: v for k, v in asdict(request.sampling).items() if v and isinstance(v, Real)}
        trace = Trace(
            text=request.text,
            prompt_length=request.prompt_length,
            sampling=json.dumps(options),
            route=request.route,
            drafter_version=request.speculation()["version"],
            accepted=request.accepted,
            created=request.origin.created,
            id=uuid.uuid4().hex,
            user=request.origin.user,
            arm=ticket.arm,
            passes=request.steps + request.drafting_passes,
            safety_identifier=request.origin.safety_identifier,
            drafted_steps=request.drafted_steps,
        )
        self._batches[request.route, ticket.taps].append(Captured(trace, lesson))

    def _write(self, route: str, taps: tuple[int, ...]) -> None:
        """A batch that cannot be written stays, for the next try."""
        traffic = Traffic(self._root, model_name(self._target, route))
        new = route not in self._routes and traffic.empty
        if new and sum(not other.empty for other in self._folders()) >= _MOST_ROUTES:
            self._drop(len(self._batches.pop((route, taps))), f"{_MOST_ROUTES} routes have traffic")
            return
        batch = self._batches[route, taps]
        while batch:
            traces, lessons = zip(*batch[:_BATCH], strict=True)
            traffic.add(self._fingerprint, traces, [x for x in lessons if x], taps)
            del batch[:_BATCH]
        del self._batches[route, taps]
        self._routes.add(route)

    def _drop(self, count: int, reason: str) -> None:
        if reason not in self._warned:
            log.warning("Traces are being dropped: %s.", reason)
        self._warned.add(reason)
        self._on_drop(count)

    def _folders(self) -> list[Traffic]:
        prefix = model_name(self._target, "")
        return [
            t for t in Traffic.all(self._root) if t.folder.name.rpartition(".")[0] + "." == prefix
        ]
