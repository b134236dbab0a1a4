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
        live, silent = list[Snapshot](), list[Snapshot]()
        with self._lock:
            keys = internal_kv._internal_kv_list(self._prefix, namespace=_NAMESPACE)
            for key in set(keys) - self._counted:
                entry = internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
                when, last, snapshot = json.loads(entry)
                if last:
                    self._retired = added_up([], [self._retired, snapshot])
                    self._counted.add(key)
                else:
                    (live if time.time() - when < _SILENT else silent).append(snapshot)
            return added_up(live, [self._retired, *silent])

    def _run(self) -> None:
        fault_log = FaultLog()
        while not self._closed.wait(_PERIOD):
            with fault_log.survived("Publishing metrics"):
                self.publish()
