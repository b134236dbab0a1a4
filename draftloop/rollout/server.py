"""One vLLM or SGLang server, and the label that says which version it holds."""

import json
import threading
import uuid
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from draftloop.backends.slot import DrafterSlot
from draftloop.backends.upstream import Counters, NoDrafter, Upstream, connect


@dataclass(frozen=True)
class Label:
    """What a swap loaded. The server keeps it, so any process can ask, and a restart clears it."""

    assigned: int | None = None  # the route's version that it serves as
    route: str | None = None  # these three name the weights, and are None for a blank drafter
    version: int | None = None
    stored_as: str | None = None  # since another registry has the same version numbers

    def unique(self) -> str:
        """Its text, which differs for every swap. So equal texts mean that none came between."""
        return json.dumps(asdict(self) | {"swap": uuid.uuid4().hex[:8]})

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        """None if there has been no swap, or if the last was not draftloop's."""
        try:
            fields = json.loads(text or "")
            del fields["swap"]
            return cls(**fields)
        except (ValueError, TypeError, KeyError):
            return None

    @classmethod
    def of(cls, slot: DrafterSlot) -> Self | None:
        """What a server holds. None is a drafter that is not the registry's."""
        return cls() if slot.label is None and slot.starter else cls.parse(slot.label)


class Server:
    """Connects when it is first needed, and again after any failure. Any thread may use it."""

    def __init__(self, url: str, target: str, key: str | None = None) -> None:
        self.url, self._target, self._key = url, target, key
        self.slot: DrafterSlot | None = None  # at the last look, if that succeeded
        self._upstream: Upstream | None = None
        self._checked = False
        self._looking, self._asking = threading.Lock(), threading.Lock()
        self._questions: dict[Future[bool], str | None] = {}  # that `still_has` has yet to answer

    def look(self) -> DrafterSlot:
        """Ask what it drafts with. Raises an UpstreamError."""
        with self._looking:
            questions, slot = self._open_questions(), None
            try:
                slot = self._drafter()
                return slot
            finally:
                self.slot, self._checked = slot, slot is not None
                self._answer(questions, slot)

    def still_has(self, label: str | None) -> Future[bool]:
        """Whether the next look finds this label."""
        answer = Future[bool]()
        answer.set_running_or_notify_cancel()  # so that no caller can cancel it
        with self._asking:
            self._questions[answer] = label
        return answer

    def load(self, export: Path, label: Label, reset_cache: bool) -> None:
        self._connected().load(export, label.unique(), reset_cache)
        self.look()

    def counters(self) -> Counters:
        return self._connected().counters()

    def close(self) -> None:
        self._answer(self._open_questions(), None)  # even those of a look that hangs
        if self._upstream:
            self._upstream.close()

    def _connected(self) -> Upstream:
        self._upstream = self._upstream or connect(self.url, self._key)
        return self._upstream

    def _drafter(self) -> DrafterSlot:
        upstream = self._connected()
        if not self._checked:
            upstream.check(self._target)
        try:
            slot = upstream.drafter()
        except NoDrafter as error:
            step = f"draftloop export starter DIR --target {self._target}"
            step += " --format sglang" * (upstream.engine == "sglang")
            remedy = f"Run `{step}`, and restart it with the command that this prints."
            raise NoDrafter(self.url, f"{error.args[1]} {remedy}") from None
        if self.slot and slot.label is None and self.slot != slot:
            upstream.check(self._target)  # it has restarted, perhaps with another model
        return slot

    def _open_questions(self) -> dict[Future[bool], str | None]:
        with self._asking:
            return self._questions.copy()

    def _answer(self, questions: dict[Future[bool], str | None], slot: DrafterSlot | None) -> None:
        for answer, label in questions.items():
            with suppress(InvalidStateError):  # `close` and a look may both answer
                answer.set_result(slot is not None and slot.label == label)
            with self._asking:
                self._questions.pop(answer, None)
