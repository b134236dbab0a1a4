"""Keep a route's vLLM or SGLang servers holding the versions that the registry assigns them.

Any number of processes may do this at once. Whichever sees that a swap is due takes a lock, reads
the registry and the server's label again, and swaps if it is still due.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple, Self

from filelock import Timeout

from draftloop import storage
from draftloop.backends.slot import DrafterSlot
from draftloop.backends.upstream import SLOW_SECONDS, NoDrafter, NoPlugin, Unreachable, WrongShape
from draftloop.cluster.logs import FaultLog
from draftloop.cluster.threads import in_background
from draftloop.config import Config
from draftloop.registry.slots import record_slot
from draftloop.registry.standing import Standing
from draftloop.registry.store import Store
from draftloop.registry.versions import Route
from draftloop.rollout.assignment import arm_of, assign
from draftloop.rollout.choice import Chooser
from draftloop.rollout.exports import Exports
from draftloop.rollout.server import Label, Server
from draftloop.storage.home import make_folder

if TYPE_CHECKING:
    from draftloop.models.target import Target

log = logging.getLogger(__name__)

Place = Callable[[], tuple[int, int]]  # a replica's rank, and how many replicas there are
Plan = Callable[[Standing], Sequence[int | None]]  # each server's version

_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 300.0  # seconds before a swap that failed is tried again
_SWAP = "The swap in {}"


class _Failure(NamedTuple):
    label: Label
    at: float
    pause: float


@dataclass(frozen=True)
class Held:
    """What a server drafted with at the last look."""

    url: str
    label: str | None
    kind: str
    version: int | None  # None: blank, or not from the registry
    arm: str | None  # None: its requests are no evidence


class Fleet:
    """No fault of a server or of the registry ends it, and each leaves the old drafter serving."""

    def __init__(
        self, config: Config, urls: Sequence[str], key: str | None, place: Place | None
    ) -> None:
        self.route = Route(Store(config.locations), config.need_target(), config.route)
        self.servers = {url: Server(url, self.route.target, key) for url in sorted(urls)}
        self.standing: Standing | None = None
        self.on_swap: Callable[[], None] = lambda: None
        self._turn_seconds, self._shares = config.backend.turn_seconds, config.learn
        self._place, self._exports = place, Exports(cache(partial(_open_target, config)))
        self._fault_log, self._recorded = FaultLog(), list[DrafterSlot]()
        self._chooser, self._failed = Chooser(self.route, self._exports), dict[Server, _Failure]()
        self._syncing, self._stopped = threading.Lock(), threading.Event()

    @classmethod
    def of_upstreams(cls, config: Config) -> Self:
        return cls(config, config.backend.upstreams, None, None)

    @classmethod
    def of_replica(cls, config: Config, url: str, key: str, place: Place) -> Self:
        """The one server that a replica has started, and that nobody else can reach."""
        return cls(config, [url], key, place)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def error(self) -> str | None:
        """Why a server may not hold what the registry names."""
        return " ".join(dict.fromkeys(self._fault_log.faults.copy().values())) or None

    def held(self, url: str) -> Held | None:
        if (slot := self.servers[url].slot) is None:
            return None
        label, standing = Label.of(slot), self.standing
        arm = arm_of(standing, label.assigned) if label and standing else None
        return Held(url, slot.label, slot.method, label.version if label else None, arm)

    def still_held(self, held: Held) -> Future[bool]:
        """Whether the server has had no swap since then. The next look at it tells."""
        answer = self.servers[held.url].still_has(held.label)
        if self._stopped.is_set():
            self.servers[held.url].close()
        return answer

    def check(self, excused: tuple[type[Exception], ...] = ()) -> None:
        """Record what the servers draft, or raise why one is of no use. Some may be down."""
        looks = [in_background(server.look) for server in self.servers.values()]
        faults = [fault for look in looks if (fault := look.exception())]
        down = [fault for fault in faults if isinstance(fault, Unreachable)]
        for fault in faults:
            if not isinstance(fault, excused) and (fault not in down or len(down) == len(looks)):
                raise fault
        self._record()

    def start(self, seconds: float) -> None:
        """Repeat `sync`. Each server is looked at on a thread of its own, which nothing delays."""

        def repeat(task: Callable[[], None]) -> None:
            while not self._stopped.is_set():
                task()
                self._stopped.wait(seconds)

        looks = (partial(self._look, server) for server in self.servers.values())
        for task in (*looks, partial(self._follow, None, 0)):
            threading.Thread(target=repeat, args=(task,), name="fleet", daemon=True).start()

    def stop(self) -> None:
        """End what `start` began. A swap that is under way is finished."""
        self._stopped.set()

    def close(self) -> None:
        self.stop()
        for server in self.servers.values():
            server.close()
        self._exports.keep_only(())

    def sync(self, plan: Plan | None = None) -> None:
        """Make the swaps that are due, by `plan` or else by the clock. `error` has any fault."""
        self._look_at_all()
        self._follow(plan, SLOW_SECONDS)

    def assigned(self, standing: Standing) -> list[int | None]:
        """Each server's version at this time."""
        rank, count = self._place() if self._place else (0, len(self.servers))
        versions = assign(standing, max(1, count), time.time(), self._turn_seconds, self._shares)
        return [versions[rank % len(versions)]] if self._place else versions

    def _look(self, server: Server) -> None:
        with self._fault_log.survived(f"Asking {server.url} for its drafter"):
            server.look()

    def _look_at_all(self) -> None:
        wait([in_background(partial(self._look, server)) for server in self.servers.values()])

    def _record(self) -> None:
        """Record the slot only when it changes here, or processes that differ would alternate."""
        slots = {url: replace(x.slot, label=None) for url, x in self.servers.items() if x.slot}
        if not slots or (found := list(slots.values())) == self._recorded:
            return
        first, slot = min(slots.items(), key=lambda pair: pair[1].starter)
        for url, other in slots.items():
            if reason := _difference(slot, other):
                raise WrongShape(
                    url,
                    f"was started with another drafter than {first}: {reason}. Start all of a "
                    "route's servers with the same export and chain length.",
                )
        record_slot(self.route, slot)
        self._recorded = found

    def _follow(self, plan: Plan | None, patience: float) -> None:
        with self._syncing:
            with self._fault_log.survived("Recording what the servers draft"):
                self._record()
            # A poll leaves the swap to the lock's holder. A command must say that it made none.
            excused = () if patience else (Timeout,)
            with self._fault_log.survived("Following the registry"), suppress(*excused):
                if self._due(plan):
                    with self._swap_lock(patience):
                        self._look_at_all()
                        for server, label in self._due(plan).items():
                            self._swap(server, label)

    def _swap_lock(self, patience: float) -> AbstractContextManager[object]:
        if self._place:
            return nullcontext()
        folder = make_folder(self.route.store.root, "work", self.route.name)
        return storage.locked(folder / "swap.lock", patience)

    def _due(self, plan: Plan | None) -> dict[Server, Label]:
        """Read the registry, and return what each server lacks."""
        self.standing, due = self._chooser.read(), {}
        versions = (plan or self.assigned)(self.standing)
        for server, version in zip(self.servers.values(), versions, strict=True):
            if (slot := server.slot) is None:
                continue
            with self._fault_log.survived(f"Finding a drafter for {server.url}"):
                label, misfit = self._chooser.choose(version, slot)
                if label is None or label == Label.of(slot):
                    self._failed.pop(server, None)
                    self._fault_log.faults.pop(_SWAP.format(server.url), None)
                elif not self._has_just_failed(server, label):
                    due[server] = label
                if misfit:
                    raise misfit
        return due

    def _swap(self, server: Server, label: Label) -> None:
        pause = self._failed[server].pause if server in self._failed else _FIRST_PAUSE / 2
        with self._fault_log.survived(_SWAP.format(server.url)):
            try:
                slot = server.slot or server.look()
                stale = bool(label.version) and not self._chooser.related(Label.of(slot), label)
                with self._chooser.export(label, slot) as folder:
                    server.load(folder, label, reset_cache=stale)
            except Exception:
                pause = min(2 * pause, _LONGEST_PAUSE)
                self._failed[server] = _Failure(label, time.monotonic(), pause)
                raise
            self._failed.pop(server, None)
            drafter = f"version {label.version}" if label.version else "a blank drafter"
            log.info("%s now drafts with %s.", server.url, drafter)
            self.on_swap()

    def _has_just_failed(self, server: Server, label: Label) -> bool:
        """An export is large, so one that a server refuses is not sent again at every poll."""
        last = self._failed.get(server)
        return last is not None and last.label == label and time.monotonic() < last.at + last.pause


def record_upstreams(config: Config, route: Route) -> None:
    """Record what the upstreams draft, if they have the plugin and a drafter."""
    if config.backend.upstreams:
        with Fleet.of_upstreams(replace(config, target=route.target, route=route.route)) as fleet:
            fleet.check(excused=(NoPlugin, NoDrafter))


def _difference(slot: DrafterSlot, other: DrafterSlot) -> str | None:
    if (slot.engine, slot.tokens) != (other.engine, other.tokens):
        return "its engine or its fixed draft vocabulary differs"
    if slot.draft_tokens != other.draft_tokens:
        return f"it drafts {other.draft_tokens} tokens, and not {slot.draft_tokens}"
    return next(slot.differences(other), None)


def _open_target(config: Config) -> "Target":
    from draftloop.registry.resolve import open_target

    return open_target(config)[0]
