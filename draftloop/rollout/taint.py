"""Mark the versions that learned from forgotten text, themselves or through an ancestor.

Such a version is tainted. Where lineage is lost, any `forget` that could have meant it taints it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from draftloop.config import DEFAULT_ROUTE
from draftloop.data.traffic import Entry, Selection, forgotten
from draftloop.data.traffic_files import model_and_route
from draftloop.registry.lineage import (
    Lineage,
    Lineages,
    TraceMark,
    lineage_key,
    recovered,
    sender_mark,
)
from draftloop.registry.versions import Route
from draftloop.storage import write_text

TAINTED = "tainted"  # a version's tag, once `forget` has listed it
_UNLISTED = "traffic/unlisted"


def sources(key: str, entries: Sequence[Entry]) -> dict[str, TraceMark]:
    """What the record of that name keeps of the traces that its version is trained on."""
    return {
        e.id: TraceMark(e.requested or e.created, [sender_mark(key, x) for x in e.senders])
        for e in entries
    }


def taint(records: Lineages, selection: Selection, deleted: set[str]) -> set[str]:
    """Mark the records that lead to the selected text, and return their keys. Hold their lock.

    Each record is read once. The ids that were found are kept as `unlisted`, for another try.
    """
    ids, found = deleted | unlisted(records.root), set[str]()
    children, doubtful = defaultdict[str | None, list[str]](list), set[str]()
    matched: dict[str, Lineage] = {}
    for key in (keys := set(records.keys())):
        if (lineage := records.read(key)) is None:
            found.add(key)
            continue
        children[lineage.parent].append(key)
        orphaned = lineage.parent is not None and lineage.parent not in keys
        if (lineage.lost or orphaned) and _may_mean(selection, lineage):
            doubtful.add(key)
        if own := _selected(key, lineage, selection) | (lineage.traces.keys() & ids):
            ids |= own
            blank = {name: TraceMark(lineage.traces[name].created, []) for name in own}
            matched[key] = replace(lineage, traces=lineage.traces | blank)
    waiting = [*found, *doubtful, *matched]
    while waiting:
        records.taint(key := waiting.pop())
        found.add(key)
        waiting += children.pop(key, [])
    set_unlisted(records.root, ids)
    for key, lineage in matched.items():  # last, since without the user's marks it cannot be redone
        records.write(key, lineage)
    return found


def ensure_record(route: Route, version: int, facts: Mapping[str, str]) -> str | None:
    """The key of a version's record, which is recovered first if it is missing."""
    records, key = Lineages(route.store.root), lineage_key(route, version, facts)
    if key and not records.has(key):
        lineage = recovered(route, version, facts)
        with records.lock():
            asked, ids = forgotten(records.root), unlisted(records.root)
            if lineage.traces.keys() & ids or any(
                _may_mean(s, lineage) if lineage.lost else _selected(key, lineage, s) for s in asked
            ):
                records.taint(key)
            records.write(key, lineage)
    return key


def is_tainted(route: Route, version: int, facts: Mapping[str, str]) -> bool:
    key = ensure_record(route, version, facts)
    return TAINTED in facts or (key is not None and Lineages(route.store.root).tainted(key))


def unlisted(root: Path) -> set[str]:
    """The ids of forgotten traces that the registry has yet to be asked about."""
    try:
        return set((root / _UNLISTED).read_text().split())
    except FileNotFoundError:
        return set()


def set_unlisted(root: Path, ids: set[str]) -> None:
    if ids:
        write_text(root / _UNLISTED, "\n".join(ids))
    else:
        (root / _UNLISTED).unlink(missing_ok=True)


def _selected(key: str, lineage: Lineage, selection: Selection) -> set[str]:
    if not selection.covers(Path(lineage.route)):
        return set()
    mark = selection.user and sender_mark(key, selection.user)
    return {
        name
        for name, (created, senders) in lineage.traces.items()
        if selection.after <= created <= selection.before and (not mark or mark in senders)
    }


def _may_mean(selection: Selection, lineage: Lineage) -> bool:
    """Whether a selection could cover a lost record's text. Any route may inherit `default`'s."""
    model, route = model_and_route(lineage.route)
    ours = selection.model in (None, model) and selection.route in (None, route, DEFAULT_ROUTE)
    return ours and selection.after <= lineage.until
