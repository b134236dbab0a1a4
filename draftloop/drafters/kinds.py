"""Every kind of drafter, by name."""

from draftloop.drafters.base import Drafter
from draftloop.drafters.hybrid import hybrid_of
from draftloop.drafters.trained.dflash import DFlash
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.drafters.trained.gumiho import Gumiho
from draftloop.drafters.trained.hydra import Hydra
from draftloop.drafters.trained.kangaroo import Kangaroo
from draftloop.drafters.trained.lm import LanguageModel
from draftloop.drafters.trained.medusa import Medusa
from draftloop.drafters.trained.mtp import Mtp
from draftloop.drafters.trained.ppd import Ppd
from draftloop.drafters.training_free.lookahead import Lookahead
from draftloop.drafters.training_free.lookup import Lookup
from draftloop.drafters.training_free.recycle import Recycle
from draftloop.drafters.training_free.sparse import Sparse
from draftloop.drafters.training_free.suffix import Suffix

_ALL = (
    *(Eagle3, Hydra, DFlash, Medusa, Kangaroo, Gumiho, Ppd, Mtp, LanguageModel),
    *(Lookup, Suffix, Recycle, Lookahead, Sparse),
)
KINDS: dict[str, type[Drafter]] = {kind.kind: kind for kind in _ALL}


def kind_named(name: str) -> type[Drafter] | None:
    """One of `KINDS`, or two of them as `A+B`."""
    first, plus, second = name.partition("+")
    if not plus:
        return KINDS.get(name)
    return hybrid_of(KINDS[first], KINDS[second]) if first in KINDS and second in KINDS else None
