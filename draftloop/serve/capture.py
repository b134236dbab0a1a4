"""Write finished requests to disk, on a thread of its own. Serving never waits for it."""

import json
import queue
import random
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from numbers import Real
from typing import NamedTuple

from draftloop import storage
from draftloop.backends.answer import Answer
from draftloop.cluster.logs import FaultLog, log
from draftloop.cluster.threads import apart
from draftloop.config import CaptureConfig, Locations
from draftloop.data.activity import Heartbeat
from draftloop.data.retention import Policy, evict_routes, read_policy, write_policy
from draftloop.data.traces import Trace
from draftloop.data.traffic import Traffic
from draftloop.data.traffic_files import DAY, model_and_route, route_folders
from draftloop.drafters.base import MOST_ROUTES, Sample
from draftloop.models.source import Source
from draftloop.models.vision.prompts import first_tokens, images_of, lacks_images
from draftloop.pipelines.retention import folder_model

_BATCH = 32
_FINISHED = "stop", "length", "tool_calls"
# Routes that are not known get half of each of these three, between them.
_MOST_TRACES = 4096  # unwritten, as on a full disk. Beyond these, new ones are dropped
_MOST_SAMPLE_BYTES = 256 << 20  # unwritten. Beyond these, samples are left to be rebuilt
_MOST_IMAGE_BYTES = 256 << 20  # unwritten. Beyond these, new traces with images are dropped

Key = tuple[str, tuple[int, ...]]  # of a batch: its route, and its samples' taps


class Offer(NamedTuple):
    answer: Answer
    arm: str | None  # in a trial. None if the answer is no evidence about a drafter
    taps: tuple[int, ...] = ()
    sample: Callable[[], Sample] | None = None  # from a back end that kept those hidden states


class Captured(NamedTuple):
    trace: Trace
    sample: Sample | None

    @property
    def sample_bytes(self) -> int:
        if not (sample := self.sample):
            return 0
        return sum(x.nbytes for x in (sample.taps, sample.hidden, *(sample.branches or ())))


class Capture:
    def __init__(
        self,
        locations: Locations,
        settings: CaptureConfig,
        source: Source,
        on_drop: Callable[[int], None],
        known: Collection[str],
        busy: Callable[[], bool] = lambda: False,
    ) -> None:
        """`known` has the routes whose traffic no other's may displace. It can change.

        Training gives way while the back end is `busy`.
        """
        self._known = known
        self._warned: set[str] = set()
        self._on_drop = on_drop
        self.fault_log = FaultLog()
        self._home, self._settings, self._busy = locations.home, settings, busy
        self._root, self._recorded = storage.root(locations), False
        self._keeps_samples = settings.lessons_gib > 0 and not locations.storage.uri
        self._fingerprint, self._model = source.fingerprint, folder_model(source.name)
        self._inbox: queue.Queue[Offer] = queue.Queue(_MOST_TRACES)
        self._batches: dict[Key, list[Captured]] = defaultdict(list)
        self._unwritten = self._sample_bytes = 0  # in the batches
        self._placeholder = source.image_token
        self._image_bytes, self._counting = 0, threading.Lock()  # also in the inbox
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="capture", daemon=True)
        self._thread.start()

    def draws(self, prompts: Sequence[list[int]] = ()) -> bool:
        """Whether a new request is to be captured."""
        if not self._settings.images and any(map(images_of, prompts)):
            self._drop(0, "they have images, and capture.images is false")
            return False
        return random.random() < self._settings.rate

    def takes_sample(self, size: int) -> bool:
        """Whether the hidden states of a new request, which are that many bytes, would be kept."""
        keeping_up = self._inbox.qsize() < 4 * _BATCH
        return self._keeps_samples and keeping_up and size < _MOST_SAMPLE_BYTES

    def offer(self, offer: Offer) -> None:
        answer, share = offer.answer, self._share(offer.answer.origin.route)
        if not answer.text or answer.finish_reason not in _FINISHED:
            return
        if lacks_images(first_tokens(answer.text, answer.prompt_length), self._placeholder):
            return self._drop(1, "they have an image's placeholder tokens, and not its pixels")
        room = not images_of(answer.text) or self._image_bytes < _MOST_IMAGE_BYTES * share
        with suppress(queue.Full):
            if room and self._inbox.qsize() < _MOST_TRACES * share:
                self._inbox.put_nowait(offer)
                return self._count_images(answer.text, 1)
        self._drop(1, "they come faster than they are written")

    def _count_images(self, text: list[int] | None, sign: int) -> None:
        with self._counting:
            self._image_bytes += sign * sum(len(image.file) for image in images_of(text or ()))

    def close(self) -> None:
        """Write the traces that are still waiting, and stop."""
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        heartbeat, flushed, closing = Heartbeat(self._home), time.monotonic(), False
        with self.fault_log.survived("Listing the routes"):
            self._record_policy()
        while not closing:
            closing, now = self._closed.wait(0.25), time.monotonic()
            if self._busy():
                heartbeat.beat()
            for _ in range(self._inbox.qsize()):  # no more, or a flood would put off the writing
                with self.fault_log.survived("Capturing"):
                    self._take(self._inbox.get())
            if overdue := closing or now - flushed >= self._settings.flush_seconds:
                flushed = now
            least = 1 if overdue else float("inf") if self.fault_log.faults else _BATCH
            if due := [key for key, batch in self._batches.items() if len(batch) >= least]:
                self._flush(due)
            elif overdue and "Listing the routes" in self.fault_log.faults:
                self._flush([])
            if overdue:
                self._drop_expired()

    def _share(self, route: str) -> float:
        """How full the queues may be, for a request on this route to join them."""
        return 1.0 if route in self._known else 0.5

    def _take(self, offer: Offer) -> None:
        answer, origin = offer.answer, offer.answer.origin
        share = self._share(origin.route)
        self._count_images(answer.text, -1)
        if self._unwritten >= _MOST_TRACES * share:
            self._drop(1, "too many are unwritten")
            return
        sample = None
        if offer.sample and self._sample_bytes < _MOST_SAMPLE_BYTES * share:
            sample = apart(offer.sample)
        # Numbers alone: any other option, such as a stop string, can spell a user's text.
        options = {k: v for k, v in answer.sampling.items() if v and isinstance(v, Real)}
        assert answer.text
        trace = Trace(
            text=answer.text,
            prompt_length=answer.prompt_length,
            sampling=json.dumps(options),
            route=origin.route,
            drafter_version=answer.version,
            accepted=answer.accepted or [],
            created=origin.created,
            id=uuid.uuid4().hex,
            user=origin.user,
            arm=offer.arm,
            passes=answer.passes,
            safety_identifier=origin.safety_identifier,
            drafted_steps=answer.drafted_steps,
            concurrency=answer.concurrency,
        )
        self._batches[origin.route, offer.taps].append(captured := Captured(trace, sample))
        self._unwritten += 1
        self._count_images(trace.text, 1)
        self._sample_bytes += captured.sample_bytes

    def _flush(self, due: list[Key]) -> None:
        """Write the due batches: known routes first, and others once they are admitted."""
        for key in [key for key in due if key[0] in self._known]:
            self._write(key)
        others = [key for key in due if key[0] not in self._known]
        with self.fault_log.survived("Listing the routes"):
            protected = self._record_policy()
            admitted = self._admit(others, protected) if others else set()
            for key in others:
                if key[0] in admitted:
                    self._write(key)
                else:
                    self._discard(key, len(self._batches[key]), "too many routes are new at once")

    def _admit(self, keys: list[Key], protected: Collection[str]) -> set[str]:
        """The routes that may be written. The busiest new ones displace the least used old ones."""
        named = {model_and_route(folder.name): folder for folder in route_folders(self._root)}
        stored = {route: path for (model, route), path in named.items() if model == self._model}
        waiting = Counter[str]()
        for key in keys:
            waiting[key[0]] += len(self._batches[key])
        new = [route for route, _ in waiting.most_common() if route not in stored]
        rivals = [path for route, path in stored.items() if route not in protected]
        # So few at a time, that a burst of made-up routes cannot push out all the routes in use.
        new = new[: max(MOST_ROUTES - len(rivals), MOST_ROUTES // 8)]
        if new and (excess := len(rivals) + len(new) - MOST_ROUTES) > 0:
            self._drop(0, f"over {MOST_ROUTES} routes have traffic, so the least used give way")
            with self.fault_log.survived("Deleting the least used routes"):
                evicted = evict_routes(self._root, rivals, excess)
                return {route for route, path in stored.items() if path not in evicted} | {*new}
            return set(stored)
        return {*stored, *new}

    def _record_policy(self) -> Collection[str]:
        """Tell other processes what to keep. Returns the routes that any server knows."""
        found = read_policy(self._root, self._model)
        policy = Policy.of(self._settings, {*self._known, *(found.routes if found else ())})
        if policy != found and not (self._recorded and found and found.routes == policy.routes):
            write_policy(self._root, self._model, policy)
        self._recorded = True
        return policy.routes

    def _write(self, key: Key) -> None:
        """Write a route's batch. One that cannot be written stays for the next try."""
        (route, taps), retention = key, self._settings.retention_days * DAY
        traffic = Traffic(self._root, f"{self._model}.{route}")
        with self.fault_log.survived(_writing(route)):
            while key in self._batches:
                traces, samples = zip(*self._batches[key][:_BATCH], strict=True)
                traffic.add(self._fingerprint, traces, [x for x in samples if x], taps, retention)
                self._remove(key, len(traces))

    def _drop_expired(self) -> None:
        """Drop unwritten traces that are past the retention time."""
        oldest = time.time() - self._settings.retention_days * DAY
        for key, batch in list(self._batches.items()):
            if count := sum(captured.trace.created < oldest for captured in batch):
                batch.sort(key=lambda captured: captured.trace.created)
                self._discard(key, count, "they were not written within the retention time")

    def _discard(self, key: Key, count: int, reason: str) -> None:
        self._remove(key, count)
        self.fault_log.faults.pop(_writing(key[0]), None)
        self._drop(count, reason)

    def _remove(self, key: Key, count: int) -> None:
        batch = self._batches[key]
        self._unwritten -= count
        self._sample_bytes -= sum(captured.sample_bytes for captured in batch[:count])
        for captured in batch[:count]:
            self._count_images(captured.trace.text, -1)
        del batch[:count]
        if not batch:
            del self._batches[key]

    def _drop(self, count: int, reason: str) -> None:
        if reason not in self._warned:
            log.warning("Traces are being dropped: %s.", reason)
        self._warned.add(reason)
        self._on_drop(count)


def _writing(route: str) -> str:
    return f"Writing traces of route {route}"
