"""Versions with a lineage, made without training."""

import uuid

from draftloop.data.traffic import user_key
from draftloop.registry.lineage import Lineage, Lineages, Source, sender_mark
from draftloop.rollout.taint import ensure_record
from tests.stores import register


def learned(route, checkpoint, users, parent=None, until=1000.0, **facts):
    """Registers a version that learned from a request by each user. `parent` is a route and one."""
    key = uuid.uuid4().hex
    traces = {uuid.uuid4().hex: Source(until, [sender_mark(key, user_key(x))]) for x in users}
    ancestor = parent and ensure_record(*parent, parent[0].facts(parent[1]))
    Lineages(route.store.root).write(key, Lineage(route.name, until, ancestor, traces))
    return register(route, checkpoint, data_until=until, lineage=key, **facts)
