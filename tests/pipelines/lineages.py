"""Versions with a lineage, made without training."""

import uuid

from draftloop.data.traffic import user_key
from draftloop.registry.lineage import (
    Lineage,
    Lineages,
    TraceMark,
    lineage_key,
    recovered,
    sender_mark,
)
from draftloop.rollout.taint import ensure_record
from tests.stores import register


def learned(route, checkpoint, users, parent=None, until=1000.0, **facts):
    """Registers a version that learned from a request by each user. `parent` is a route and one."""
    key = uuid.uuid4().hex
    traces = {uuid.uuid4().hex: TraceMark(until, [sender_mark(key, user_key(x))]) for x in users}
    ancestor = parent and ensure_record(*parent, parent[0].facts(parent[1]))
    Lineages(route.store.root).write(key, Lineage(route.name, until, ancestor, traces))
    return register(route, checkpoint, data_until=until, lineage=key, **facts)


def read_sources(route, version):
    """The ids of the traces that a version and its ancestors are known to have learned from."""
    records, facts = Lineages(route.store.root), route.facts(version)
    if (key := lineage_key(route, version, facts)) is None:
        return set()
    lineage = records.read(key) or recovered(route, version, facts)
    ids = set()
    while lineage:
        ids.update(lineage.traces)
        lineage = records.read(lineage.parent) if lineage.parent else None
    return ids
