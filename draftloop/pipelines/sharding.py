"""Cut a distillation's prompts into shards, so that those with a common prefix share its prefill.

A shard is answered by one engine. When prompts open with one of many schemas, documents or system
prompts, the file's order would have each opening prefilled again in almost every shard.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import Protocol, TypeVar

from draftloop.kernels.rows import PAGE_SIZE
from draftloop.models.vision.prompts import images_of

SHARD_PROMPTS = 64
_WINDOW = 32 * SHARD_PROMPTS  # prompts that are held in memory, and sorted together
# Of the prefill, at most. For a smaller saving the file's order is better, since a run with a
# higher `--limit` then finds all the full shards of this one.
_WORTH_SORTING = 0.75


class Prompted(Protocol):
    @property
    def prompt(self) -> list[int]: ...


T = TypeVar("T", bound=Prompted)


def cut(tasks: Iterator[T], answered: Callable[[list[T]], bool]) -> Iterator[list[T]]:
    """Shards keep the file's order if sorting saves little, or if they are `answered` in it.

    So does a window's first, because training validates on its first samples.
    """
    while window := list(islice(tasks, _WINDOW)):
        first, *others = in_order = _shards(window)
        kept: list[list[T]] = []
        by_prefix = _sorted(others)
        if not any(map(answered, by_prefix)):  # or an earlier run has begun on these
            kept = list(filter(answered, others))
            by_prefix = _sorted([shard for shard in others if shard not in kept])
        yield from [first, *kept, *by_prefix] if by_prefix else in_order


def _sorted(shards: list[list[T]]) -> list[list[T]]:
    """The same tasks in shards by their prefixes, or none if that saves little."""
    tasks = sorted(chain(*shards), key=lambda task: task.prompt)
    if any(images_of(task.prompt) for task in tasks):  # equal tokens may stand for other pictures
        return []
    by_prefix = _shards(tasks)
    pays = sum(map(_pages, by_prefix)) < _WORTH_SORTING * sum(map(_pages, shards))
    return by_prefix if pays else []


def _shards(tasks: list[T]) -> list[list[T]]:
    return [tasks[at : at + SHARD_PROMPTS] for at in range(0, len(tasks), SHARD_PROMPTS)]


def _pages(shard: Sequence[Prompted]) -> int:
    """How many KV pages its prompts fill, counting a shared one once."""
    prefixes: set[int] = set()
    for task in shard:
        starts = range(0, len(task.prompt), PAGE_SIZE)
        pages = (hash(tuple(task.prompt[at : at + PAGE_SIZE])) for at in starts)
        prefixes.update(accumulate(pages, lambda before, page: hash((before, page))))
    return len(prefixes)
