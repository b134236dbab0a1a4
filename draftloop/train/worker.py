"""Load the target in a Ray worker."""

from collections.abc import Callable
from functools import partial

from draftloop.cluster.gpus import worker_config
from draftloop.config import Config
from draftloop.engine.config import EngineConfig
from draftloop.models.source import Source
from draftloop.models.target import Target

LoadTarget = Callable[[], tuple[Target, EngineConfig]]


def target_loader(config: Config, stage: str) -> LoadTarget:
    """A function for a stage's workers to call: it gives the target and its engine settings."""
    return partial(_load, config, stage)


def _load(config: Config, stage: str) -> tuple[Target, EngineConfig]:
    engine = worker_config(config, stage).engine
    return Target(Source(config.need_target(), config.revision), engine), engine
