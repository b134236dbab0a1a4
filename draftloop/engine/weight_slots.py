"""Weight slots: the fixed tensors from which graphs read a drafter, so that a swap is a copy."""

import logging
from collections.abc import Callable, Hashable, Iterator
from copy import deepcopy
from dataclasses import asdict, fields
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from draftloop.drafters.base import Drafter
from draftloop.drafters.device.copying import Vocabulary
from draftloop.drafters.parts.backbone import DraftKVCache
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.engine.stream import Stream
from draftloop.kernels.reference import Kernels, PlainMatrix
from draftloop.models.cache.pages import DraftPool, new_cache
from draftloop.models.layers.block import Projection
from draftloop.models.target import Target

log = logging.getLogger(__name__)

SLOTS = 3  # for the champion, the challenger and the previous champion
_VOCABULARY = 32000  # a slot has room for this many draft tokens, since retrains add some
_PATIENCE = 256  # requests that a slot must miss before it is rebuilt, which costs its graphs


class Weights:
    """A packed drafter's tensors, and all else that a graph of it depends on."""

    def __init__(self, drafter: TrainedDrafter) -> None:
        self.tensors = dict(_tensors_in(drafter, "", set(map(id, _borrowed(drafter)))))
        heads = drafter.head.lm_heads()
        rows = [p.packed for p in _projections(drafter) if p.parts[0] in heads]
        by_token = {id(drafter.head.d2t), *(id(getattr(m, "weight", None)) for m in rows)}
        self.size = max(len(drafter.vocabulary), min(_VOCABULARY, drafter.target.shape.vocab))
        self.shapes = {
            name: (self.size, *x.shape[1:]) if id(x) in by_token else tuple(x.shape)
            for name, x in self.tensors.items()
        }
        training = {field.name for field in fields(TrainedDrafter.Config)}
        options = {k: v for k, v in asdict(drafter.config).items() if k not in training}
        types = [x.dtype for x in self.tensors.values()]
        self.signature = type(drafter), repr([options, self.shapes, types])


class DraftPages:
    """The draft KV that the slots of one signature share."""

    def __init__(self, cache: DraftKVCache, pages: int) -> None:
        self.tensor = new_cache(cache.shape, len(cache.tensor), pages + 1, cache.kernels)
        self.pool, self.lookback = DraftPool(pages), cache.lookback


class WeightSlot:
    def __init__(
        self, drafter: TrainedDrafter, weights: Weights, kv: DraftPages | None, stream: Stream
    ) -> None:
        self.signature, self.kv, self._stream = weights.signature, kv, stream
        own = {name: x.new_zeros(weights.shapes[name]) for name, x in weights.tensors.items()}
        memo: dict[int, Any] = {id(x): x for x in _borrowed(drafter)}
        memo |= {id(x): own[name] for name, x in weights.tensors.items()}
        if kv and (cache := drafter.kv_cache):
            memo |= {id(cache.tensor): kv.tensor, id(cache.pool): kv.pool}
        self.drafter, self._tensors = deepcopy(drafter, memo), own
        self.vocabulary = Vocabulary(*self._vocabulary(drafter, weights))
        self.graphs: dict[Hashable, Callable[[Tensor], None]] = {}
        self.users = self.used = 0
        self.load(drafter, weights)

    def load(self, drafter: TrainedDrafter, weights: Weights) -> None:
        """Copy a drafter in. The device works in order, so a step in flight has the old one."""
        self.source: Callable[[], Drafter | None] = lambda: None
        for name, tensor in weights.tensors.items():
            self._tensors[name][: len(tensor)].copy_(tensor)
            self._tensors[name][len(tensor) :].zero_()
        for own, new in zip(self.vocabulary, self._vocabulary(drafter, weights), strict=True):
            own.copy_(new)
        self.source = ref(drafter)

    def _vocabulary(self, drafter: TrainedDrafter, weights: Weights) -> list[Tensor]:
        arrays = Vocabulary.arrays(drafter.vocabulary, weights.size, drafter.target.shape.vocab)
        return [self._stream.upload(array) for array in arrays]


class WeightSlots:
    def __init__(self, pages: Callable[[DraftKVCache], int], stream: Stream) -> None:
        """`pages` says how many a drafter gets in each layer of its draft KV."""
        self._pages, self._stream = pages, stream
        self.slots: list[WeightSlot] = []
        self._weights: WeakKeyDictionary[Drafter, Weights | None] = WeakKeyDictionary()
        self._clock = count()

    def acquire(self, drafter: Drafter) -> WeightSlot | None:
        """A slot that holds the drafter while it has `users`, or None to draft from the host."""
        if not isinstance(drafter, TrainedDrafter):
            return None
        if drafter not in self._weights:
            self._weights[drafter] = Weights(drafter) if _fits(drafter) else None
        if (weights := self._weights[drafter]) is None:
            return None
        now, slot = next(self._clock), next((x for x in self.slots if x.source() is drafter), None)
        try:
            slot = slot or self._fill(drafter, weights, now)
        except torch.OutOfMemoryError:
            log.warning(
                "The device has no room for a weight slot, so %s drafts from the host.",
                drafter.kind,
            )
            self._weights[drafter] = None
        if slot:
            slot.users, slot.used = slot.users + 1, now
        return slot

    def _fill(self, drafter: TrainedDrafter, weights: Weights, now: int) -> WeightSlot | None:
        """Copy into a free slot, or build one. A live drafter keeps its slot if there is room."""
        free = [slot for slot in self.slots if not slot.users]
        free.sort(key=lambda slot: (slot.source() is not None, slot.used))
        full = len(self.slots) == SLOTS
        for slot in free:
            if slot.signature == weights.signature and (full or slot.source() is None):
                slot.load(drafter, weights)
                return slot
        if full:
            if not free or (free[0].source() is not None and now - free[0].used < _PATIENCE):
                return None
            self.slots.remove(free.pop(0))
        kv = next((x.kv for x in self.slots if x.signature == weights.signature), None)
        if kv is None and (cache := drafter.kv_cache):
            kv = DraftPages(cache, self._pages(cache))
        self.slots.append(WeightSlot(drafter, weights, kv, self._stream))
        return self.slots[-1]


def _fits(drafter: TrainedDrafter) -> bool:
    """Whether it has fixed shapes, kernels that do not read the device, and matrices to copy."""
    plain = all(isinstance(p.packed, PlainMatrix) for p in _projections(drafter))
    kernels = drafter.kernels
    return drafter.on_device and plain and (kernels.graphable or kernels.device.type == "cpu")


def _projections(drafter: TrainedDrafter) -> list[Projection]:
    members = (member for module in drafter.modules() for member in vars(module).values())
    return [member for member in members if isinstance(member, Projection)]


def _borrowed(drafter: TrainedDrafter) -> list[object]:
    """What a drafter refers to, apart from its own weights."""
    cache = drafter.kv_cache
    return [drafter.target, drafter.kernels, *([cache.tensor, cache.pool] if cache else [])]


def _tensors_in(thing: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """Every tensor within reach, once. Packing leaves some outside the modules' own lists."""
    if id(thing) in seen or isinstance(thing, type | Target | Kernels):
        return
    seen.add(id(thing))
    if isinstance(thing, Tensor):
        if not thing.is_meta:
            yield name, thing
        return
    members = dict(enumerate(thing)) if isinstance(thing, list | tuple) else thing
    for key, member in (
        members if isinstance(members, dict) else getattr(thing, "__dict__", {})
    ).items():
        yield from _tensors_in(member, f"{name}.{key}", seen)
