"""A retrain's progress: on stderr, in the log, and in the record that `status` reads."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from draftloop.data.status_records import Publisher, RetrainRecord
from draftloop.pipelines.progress import progress
from draftloop.registry.versions import Route

log = logging.getLogger(__name__)


class Stages:
    def __init__(self, route: Route) -> None:
        self._route = route
        self.record = RetrainRecord(route.target, route.route, "", 0.0, "")

    @contextmanager
    def published(self, trigger: str) -> Iterator[None]:
        """Show a retrain in `status` for the length of the block."""
        route = self._route
        log.info("A retrain of %s begins (trigger: %s).", route, trigger)
        self.record = RetrainRecord(route.target, route.route, trigger, time.time(), "preparing")
        with closing(Publisher(route.store.root, lambda: self.record)):
            yield

    def begin(self, stage: str, total: int = 0) -> None:
        log.info("Learning for %s: %s.", self._route, stage)
        self.record = replace(self.record, stage=stage, done=0, total=total, seconds_left=None)

    @contextmanager
    def counted(self, stage: str, total: int) -> Iterator[Callable[[int], None]]:
        """Begin a stage, and yield a function that takes the count done so far."""
        self.begin(stage, total)
        first: tuple[float, int] | None = None  # start-up time must not count towards the pace
        with progress(stage.capitalize(), total) as show:

            def update(done: int) -> None:
                nonlocal first
                now, left = time.monotonic(), None
                first = first or (now, done)
                if done > first[1]:
                    left = (now - first[0]) / (done - first[1]) * (total - done)
                self.record = replace(self.record, done=done, seconds_left=left)
                show(done)

            yield update
