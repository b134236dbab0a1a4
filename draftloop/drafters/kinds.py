"""Every kind of drafter, by name."""

from draftloop.drafters.base import Drafter
from draftloop.drafters.eagle3 import Eagle3
from draftloop.drafters.lookup import Lookup

KINDS: dict[str, type[Drafter]] = {kind.kind: kind for kind in (Lookup, Eagle3)}
