"""Who supplies a distillation's answers and hidden states: our engine, or the user's servers."""

from collections.abc import Sequence
from contextlib import closing
from typing import Literal

from draftloop.backends.extractor import Extractor
from draftloop.backends.pool import Pool
from draftloop.config import Config
from draftloop.data.hidden_states import check_prefill
from draftloop.engine.capacity import context_length
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.models.vision.processor import Processor


class Suppliers:
    """Checks them before any long work, and finds the longest text that all of them take."""

    def __init__(self, config: Config, target: Target) -> None:
        upstreams, self._extractor = config.backend.upstreams, config.backend.extractor
        if self._extractor in upstreams:
            raise UserError(
                f"{self._extractor} is both the extractor and an upstream, and would leave a file "
                "behind for every answer. Have a server that does not extract answer."
            )
        self.target, self._here = target, not config.delegates
        self.apart = bool(upstreams or self._extractor)  # hidden states do not come with answers
        self.context = context_length(target, config.engine)
        self.servers = Pool(upstreams, target.source.name) if upstreams else None
        if self.servers:
            self.context = self.servers.context(self.context)

    @property
    def processor(self) -> Processor | None:
        """What reads the prompts' images. Servers are sent only tokens, so they can take none."""
        return None if self.apart else self.target.processor

    @property
    def engine(self) -> Literal["vllm", "sglang"]:
        """What the servers run, or would."""
        return "sglang" if self.servers and self.servers.clients[0].engine == "sglang" else "vllm"

    def close(self) -> None:
        if self.servers:
            self.servers.close()

    def check_answers(self) -> None:
        """Refuse a target that neither a server nor our engine would answer for."""
        if not self.servers:
            self.target.check_runnable(here=False)  # a worker measures its own device's memory

    def check_extractor(self, taps: Sequence[int]) -> None:
        """Refuse an extractor that does not give these taps."""
        if self._extractor:
            with closing(Extractor(self._extractor, self.target, taps)) as extractor:
                self.context = min(self.context, extractor.context)

    def check_prefill(self, taps: Sequence[int]) -> None:
        """Refuse to go on with no extractor, if our engine cannot give the hidden states."""
        if not self._extractor:
            check_prefill(self.target, taps, self._here and self.apart)
