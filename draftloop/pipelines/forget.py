"""Delete captured traffic, and say which versions have learned from it."""

from dataclasses import dataclass

from draftloop import storage
from draftloop.config import Locations
from draftloop.data import traffic
from draftloop.data.retention import Failures, clear_retrains
from draftloop.errors import UserError
from draftloop.registry.lineage import Lineages
from draftloop.registry.store import Store
from draftloop.registry.versions import Version, find_routes
from draftloop.rollout.taint import TAINTED, ensure_record, set_unlisted, taint, unlisted


@dataclass(frozen=True)
class Forgotten:
    traces: int
    versions: list[Version]


def forget(locations: Locations, selection: traffic.Selection) -> Forgotten:
    """Delete all the selected traffic, or raise. Only the list of versions needs the registry."""
    storage.check(locations.storage)
    records, deleted, failures = Lineages(storage.root(locations)), set[str](), Failures()
    try:
        home = locations.home  # it can hold traffic from before it was given a bucket
        for root in {records.root, *([home] if (home / "traffic").exists() else [])}:
            traffic.delete_selected(root, selection, deleted, failures)
        clear_retrains(locations, failures)
    finally:  # even after Ctrl-C, since only the deleted ids lead to some versions
        with failures.noted(records.folder), records.lock():
            tainted, ids = taint(records, selection, deleted), unlisted(records.root)
    done = f"{len(deleted)} traces are deleted"
    if failures.found:
        raise UserError(
            f"{done}, but not everything could be forgotten: {failures}. Mend that, or delete "
            "those files yourself, and run this again."
        )
    try:
        versions = _versions(Store(locations), selection, tainted)
    except Exception as error:  # each store fails in its own way
        raise UserError(
            f"{done}, but the versions trained on them cannot be listed ({error}). "
            "Run this again once the registry answers."
        ) from error
    with records.lock():
        set_unlisted(records.root, unlisted(records.root) - ids)
    return Forgotten(len(deleted), versions)


def _versions(store: Store, selection: traffic.Selection, tainted: set[str]) -> list[Version]:
    """The versions whose records are `tainted`, or prove to be once they are recovered."""
    records = Lineages(store.root)
    before = set(records.keys())
    keys = {
        route: {v: ensure_record(route, v, facts) for v, facts in route.all_facts().items()}
        for route in find_routes(store)
    }
    if set(records.keys()) != before:
        with records.lock():
            tainted = tainted | taint(records, selection, set())
    found = [(r, v) for r in keys for v in r.versions() if keys[r].get(v.version) in tainted]
    for route, version in found:
        route.note(version.version, {TAINTED: "it learned from text that was forgotten"})
    return [version for _, version in found]
