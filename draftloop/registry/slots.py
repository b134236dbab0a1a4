"""The record of what a route's servers draft, so that versions can be made for them anywhere.

A slot may be too long for a tag. So it is a file among the route's artifacts, which a tag names.
"""

import hashlib
import json
from dataclasses import asdict, replace

from draftloop.backends.slot import DrafterSlot
from draftloop.errors import UserError
from draftloop.registry.standing import SLOT, TAG
from draftloop.registry.versions import Route
from draftloop.registry.weights import Artifacts
from draftloop.storage.scratch import scratch_folder

FORMAT = 1
_FILE = "slot.json"


def record_slot(route: Route, slot: DrafterSlot) -> None:
    text = json.dumps({"format": FORMAT, **asdict(replace(slot, label=None))}, sort_keys=True)
    name = f"{slot.method}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    if (route.tag(SLOT) or "").endswith(name):
        return
    uri = f"{route.store.experiment(route.name).artifact_location}/slots/{name}"
    with scratch_folder() as folder:
        (folder / _FILE).write_text(text)
        Artifacts(route.store, uri).upload(folder)
    route.set_tag(SLOT, uri)


def recorded_slot(route: Route) -> DrafterSlot | None:
    """What the route's servers draft, or None if the native engine serves it."""
    if not (uri := route.tag(SLOT)):
        return None
    if (text := Artifacts(route.store, uri).read(_FILE)) is None:
        raise UserError(
            f"The record of what the servers of {route} draft is gone from {uri}. Delete the "
            f"registered model's tag {TAG}{SLOT}, and run this again with --upstream."
        )
    return parse_slot(text)


def parse_slot(text: str) -> DrafterSlot:
    fields = json.loads(text)
    if (found := fields.pop("format")) != FORMAT:
        raise UserError(f"A route's slot has format {found}, and this release reads {FORMAT}.")
    tuples = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    shapes = {name: tuple(shape) for name, shape in fields["tensors"].items()}
    return DrafterSlot(**fields | tuples | {"tensors": shapes})
