"""The servers behind a proxy: which are up, and which is asked next."""

import random
import threading
import time
from collections.abc import Collection, Sequence

from draftloop.backends.upstream import Upstream, WrongModel, connect
from draftloop.cluster.logs import FaultLog


class Server:
    """One server, as its last probe found it. Requests read this, and never wait for a probe."""

    def __init__(self, url: str, key: str | None, target: str) -> None:
        self.url, self.key, self._target = url, key, target
        self.client: Upstream | None = None  # once it has answered
        self.models = frozenset[str]()  # its names for the target. With none, it gets no requests
        self.up, self.answered = False, time.monotonic()
        self.outstanding = 0  # requests of this replica
        self._wake, self._closed = threading.Event(), False
        self._fault_log = FaultLog()

    def watch(self, seconds: float) -> None:
        """Probe it at that interval from now on, on a thread of its own."""

        def run() -> None:
            while True:
                self._wake.wait(seconds)
                self._wake.clear()
                if self._closed:
                    return
                self.probe()

        threading.Thread(target=run, name="probe", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        if self.client:
            self.client.close()

    @property
    def fault(self) -> str | None:
        """Why the last probe failed."""
        return next(iter(self._fault_log.faults.copy().values()), None)

    def suspect(self) -> None:
        """A request has failed here. Prefer the other servers until a probe, which starts now."""
        if self.up:
            self.up = False
            self._wake.set()

    def probe(self) -> None:
        with self._fault_log.survived("Probing a server"):
            try:
                self.client = self.client or connect(self.url, self.key)
                models = frozenset(served.model for served in self.client.models())
                if models != self.models or self.fault:  # it may have come back as something else
                    self.client.check(self._target)
            except Exception as error:
                self.up = False
                self.models = frozenset() if isinstance(error, WrongModel) else self.models
                raise
            self.models, self.up, self.answered = models, True, time.monotonic()


def choose(servers: Sequence[Server], spared: Collection[Server] = ()) -> Server | None:
    """The server that is up and has the fewest outstanding requests. `spared` ones lose a tie.

    If none is up, one that is down is tried: it may be back, or too busy to answer probes.
    """
    return min(
        (server for server in servers if server.models),
        key=lambda server: (not server.up, server.outstanding, server in spared, random.random()),
        default=None,
    )
