"""Every replica's latest metrics, in Ray's own key-value store, where they outlive it."""

import json
import threading
import time

from ray.experimental import internal_kv

from draftloop.cluster.logs import FaultLog
from draftloop.serve.metrics import Metrics, Snapshot, added_up

_PERIOD = 5.0  # the most seconds of counts that a killed replica takes with it
_SILENT = 3 * _PERIOD
_NAMESPACE = "draftloop"


class MetricsStore:
    def __init__(self, app: str, replica: str, metrics: Metrics) -> None:
        self._prefix, self._metrics = f"{app}/".encode(), metrics
        self._key = self._prefix + replica.encode()
        self._retired: Snapshot = []  # the sum of those that said goodbye
        self._counted: set[bytes] = set()
        self._closed, self._lock = threading.Event(), threading.Lock()
        threading.Thread(target=self._run, name="metrics", daemon=True).start()

    def close(self) -> None:
        self.publish(last=True)

    def publish(self, last: bool = False) -> None:
        with self._lock:
            if not self._closed.is_set():
                entry = json.dumps([time.time(), last, self._metrics.snapshot()])
                internal_kv._internal_kv_put(self._key, entry, namespace=_NAMESPACE)
            if last:
                self._closed.set()

    def total(self) -> Snapshot:
        with self._lock:
            live, silent = self._read()
            return added_up(list(live.values()), [self._retired, *silent])

    def place(self) -> tuple[int, int]:
        """This replica's rank among those that are running, and their number."""
        with self._lock:
            running = sorted({self._key, *self._read()[0]})
        return running.index(self._key), len(running)

    def _read(self) -> tuple[dict[bytes, Snapshot], list[Snapshot]]:
        """The metrics of running replicas, by key, and of those that have fallen silent."""
        live, silent = dict[bytes, Snapshot](), list[Snapshot]()
        keys = internal_kv._internal_kv_list(self._prefix, namespace=_NAMESPACE)
        for key in set(keys) - self._counted:
            entry = internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
            when, last, snapshot = json.loads(entry)
            if last:
                self._retired = added_up([], [self._retired, snapshot])
                self._counted.add(key)
            elif time.time() - when < _SILENT:
                live[key] = snapshot
            else:
                silent.append(snapshot)
        return live, silent

    def _run(self) -> None:
        fault_log = FaultLog()
        while not self._closed.wait(_PERIOD):
            with fault_log.survived("Publishing metrics"):
                self.publish()
