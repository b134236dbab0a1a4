"""`--backend vllm`: the vLLM that a replica runs for itself, and what its arguments ask for."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from prometheus_client.parser import text_string_to_metric_families

from draftloop.backends.upstream import UpstreamError
from draftloop.backends.vllm_process import CannotCopy, VllmProcess, names_drafter
from draftloop.config import Config, target_name
from draftloop.errors import UserError
from draftloop.pipelines.starter import starting_arguments
from draftloop.registry.standing import CHAMPION
from draftloop.serve.metrics import Snapshot, snapshot_of
from draftloop.storage.scratch import scratch_folder

log = logging.getLogger(__name__)

BATCH = 256  # the requests that a server is taken to run at once, unless it is known
_PARALLEL = (
    ("--tensor-parallel-size", "-tp"),
    ("--pipeline-parallel-size", "-pp"),
    ("--data-parallel-size", "-dp"),
    ("--prefill-context-parallel-size", "-pcp"),
)
_SCRAPE_SECONDS = 1.5


def gpus_asked(args: Sequence[str]) -> int:
    return math.prod(_count(args, names, 1) for names in _PARALLEL)


def batch_size(args: Sequence[str]) -> int:
    return _count(args, ["--max-num-seqs"], BATCH)


def _count(args: Sequence[str], names: Sequence[str], default: int) -> int:
    if (value := _value(args, names)) is None:
        return default
    if not value.isdecimal() or not int(value):
        raise UserError(f"backend.args: give {names[0]} a whole number from 1.")
    return int(value)


def _value(args: Sequence[str], names: Sequence[str]) -> str | None:
    """An option's last value, in any of the spellings that vLLM takes."""
    found = None
    for word, following in zip(args, [*args[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name.partition(".")[0].replace("_", "-") in names:
            found = value if equals else following
    return found


def stated_arguments(config: Config) -> list[str]:
    """`backend.args`, and those of our flags that vLLM shares, unless `backend.args` has them."""
    args, engine = list(config.backend.args), config.engine
    shared: dict[str, Sequence[object]] = {
        "--revision": [config.revision],
        "--dtype": [] if engine.dtype == "auto" else [engine.dtype],
        "--max-model-len": [engine.max_model_len],
        "--served-model-name": config.serve.served_model_name,
    }
    for flag, values in shared.items():
        if any(values) and _value(args, [flag]) is None:
            args += [flag, *map(str, values)]
    return args


def _chooses_drafter(config: Config) -> bool:
    return config.drafter == CHAMPION and not names_drafter(config.backend.args)


class OwnVllm:
    """It is answering once this is made, and ends with `close` or with this process."""

    def __init__(self, config: Config) -> None:
        self._scraped: Snapshot = []
        self._closed = False
        try:
            self._start(config, copying=True)
        except CannotCopy as refusal:
            if not _chooses_drafter(config):
                raise
            log.warning("vLLM is started again, to draft without copying. %s", refusal)
            self._start(config, copying=False)

    def _start(self, config: Config, copying: bool) -> None:
        backend, model = config.backend, target_name(config.need_target())
        args = stated_arguments(config)
        with ExitStack() as held:
            if _chooses_drafter(config):
                folder = held.enter_context(scratch_folder()) / "drafter"
                args += starting_arguments(config, folder, copying)
            self.process = held.enter_context(VllmProcess(backend.python, model, args))
            self._client = held.enter_context(self.process.wait_ready(backend.start_seconds))
            self._held = held.pop_all()

    def close(self) -> None:
        with self._held:
            self.scrape()  # a replica publishes its last counts after this
            self._closed = True

    def scrape(self) -> Snapshot:
        """vLLM's own series, which nobody else can reach. The last ones, if it does not answer."""
        if self._closed:
            return self._scraped
        with suppress(UpstreamError, ValueError):
            text = self._client.http.call("GET", "/metrics", seconds=_SCRAPE_SECONDS).text
            families = text_string_to_metric_families(text)
            ours = (x for x in families if x.name.startswith("vllm:") and "_created" not in x.name)
            self._scraped = snapshot_of(ours)
        return self._scraped
