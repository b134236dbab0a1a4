"""The files that a server is sent: a version's export, or a blank drafter."""

import json
import shlex
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from draftloop.backends.slot import CONFIG, WEIGHTS, DrafterSlot
from draftloop.errors import UserError
from draftloop.registry.versions import Route, Unreachable
from draftloop.storage.scratch import scratch_folder

if TYPE_CHECKING:
    from draftloop.models.target import Target


class Misfit(UserError):
    """A version cannot be swapped into a server."""


@dataclass(frozen=True)
class _Fetched:
    place: tuple[str, int]  # a route's name, and a version
    slot: DrafterSlot
    result: Path | str  # its folder, or why it does not fit


class Exports:
    """Fetches exports that fit a slot, and keeps them in scratch folders until it is closed."""

    def __init__(self, load_target: Callable[[], "Target"]) -> None:
        """The target is needed only for a version that was not made for a server."""
        self._load_target = load_target
        self._fetched: list[tuple[_Fetched, ExitStack]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.keep_only(())

    def of(self, route: Route, version: int, slot: DrafterSlot) -> Path:
        """The folder of a version's export. Raises Misfit, with the remedy."""
        key = (route.route, version), replace(slot, label=None)
        found = next((x for x, _ in self._fetched if (x.place, x.slot) == key), None)
        if found is None:
            with ExitStack() as held:
                folder = held.enter_context(scratch_folder()) / "export"
                found = _Fetched(*key, self._fetch(route, version, slot, folder) or folder)
                self._fetched.append((found, held.pop_all()))
        if isinstance(found.result, Path):
            return found.result
        flags = shlex.join(["--target", route.target, "--route", route.route])
        raise Misfit(
            f"Version {version} of {route} does not fit the servers: {found.result}. Train one "
            "that does with `draftloop retrain` or `distill`, or restart the servers with the "
            f"command that `draftloop export {version} DIR {flags}` prints."
        )

    def keep_only(self, places: Collection[tuple[str, int]]) -> None:
        for fetched, held in self._fetched:
            if fetched.place not in places:
                held.close()
        self._fetched = [pair for pair in self._fetched if pair[0].place in places]

    def _fetch(self, route: Route, version: int, slot: DrafterSlot, folder: Path) -> str | None:
        """Put the export in `folder`, or return why it does not fit."""
        facts = route.facts(version)
        if slot.method not in facts.get("kind", slot.method).split("+"):
            return f"its kind is {facts['kind']}, and the server's is {slot.method}"
        target = None if facts.get("export") == slot.format else self._load_target()
        try:
            if target is None:
                with route.download(version, export=True) as stored:
                    shutil.move(stored, folder)
            else:
                from draftloop.registry.portable.fitting import export_for
                from draftloop.registry.resolve import load_version

                export_for(load_version(version, target, route), slot, folder)
        except UserError as refusal:
            if isinstance(refusal, Unreachable) or isinstance(refusal.__cause__, OSError):
                raise  # it may pass
            return str(refusal).rstrip(".")
        if reason := slot.misfit(folder):
            shutil.rmtree(folder)
        return reason


def why_misfit(route: Route, version: int, slot: DrafterSlot, target: "Target") -> str | None:
    """Why a version cannot be swapped into that slot, with the remedy. None if it can."""
    with Exports(lambda: target) as exports:
        try:
            exports.of(route, version, slot)
        except Misfit as misfit:
            return str(misfit)
    return None


@contextmanager
def blank_export(slot: DrafterSlot) -> Iterator[Path]:
    """An export of zeros in the slot's shape, which drafts as the starter does."""
    import torch
    from safetensors.torch import save_file

    tensors = {name: torch.zeros(x, dtype=torch.bfloat16) for name, x in slot.tensors.items()}
    if "d2t" in tensors:
        rows = torch.arange(slot.vocab_size)
        tensors["d2t"] = (rows if slot.tokens is None else torch.tensor(slot.tokens)) - rows
    with scratch_folder() as folder:
        save_file(tensors, folder / WEIGHTS)
        (folder / CONFIG).write_text(json.dumps(slot.config))
        yield folder
