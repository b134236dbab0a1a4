"""Run the trainer under Ray Train, which keeps its checkpoints and restarts lost workers."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray.train
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.queue import Empty, Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from draftloop import storage
from draftloop.cluster.gpus import worker_config
from draftloop.cluster.placement import Watch, in_background
from draftloop.cluster.resources import Need
from draftloop.config import Config
from draftloop.drafters.base import Metrics, Narrowed
from draftloop.drafters.parts.losses import pooled
from draftloop.errors import UserError
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.registry.checkpoint import save_drafter
from draftloop.storage.home import in_bucket, keep_private, private_folder
from draftloop.storage.scratch import scratch_folder
from draftloop.train.group import join
from draftloop.train.hidden_states import Streamed
from draftloop.train.stepping import Stepper, crew
from draftloop.train.trainer import Trainer
from draftloop.train.zero import Zero, read_deepspeed_config

STATE, _DRAFTER = "trainer.safetensors", "drafter"
_MOST_FAILURES = 5


def train(
    config: Config,
    samples: Narrowed,
    folder: Path,
    needs: list[Need],
    on_step: Callable[[int, Metrics], None],
) -> Path:
    """Returns the trained drafter's folder. A run that stopped in `folder` goes on from there.

    The first of `needs` is that of the workers.
    """
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    reports = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
    work = {"config": config, "lessons": samples, "plan": read_deepspeed_config(config.training)}
    trainer = DataParallelTrainer(
        _work,
        train_loop_config=work | {"reports": reports},
        scaling_config=ray.train.ScalingConfig(
            num_workers=needs[0].workers,
            use_gpu=needs[0].each.gpus > 0,
            resources_per_worker=needs[0].each.bundle,
        ),
        run_config=ray.train.RunConfig(
            name=folder.name,
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
            failure_config=ray.train.FailureConfig(max_failures=_MOST_FAILURES),
            **_storage(folder),
        ),
    )
    # On the main thread, `fit` would take over Ctrl-C.
    result, watch, furthest = in_background(trainer.fit), Watch(config.cluster, needs), 0
    try:
        while not (result.done() and reports.empty()):
            watch.check()
            with suppress(Empty):
                if isinstance(report := reports.get(timeout=0.5), UserError):
                    raise report
                watch.progressed()
                if report[0] > furthest:  # restarted workers repeat those since the checkpoint
                    on_step(furthest := report[0], report[1])
    finally:
        reports.shutdown(force=True)  # a worker that outlives an interruption stops at its next put
        keep_private(folder)  # Ray writes with the umask
    try:
        last: Any = result.result().checkpoint
        return folder / Path(last.path).name / _DRAFTER
    except Exception as error:
        error.add_note(f"Run again to resume. To train afresh instead, delete {folder}.")
        raise


def _storage(folder: Path) -> dict[str, Any]:
    """Where Ray Train keeps the run that is named after `folder`."""
    if not in_bucket(folder):
        return {"storage_path": str(private_folder(folder).parent)}
    filesystem = PyFileSystem(FSSpecHandler(storage.filesystem(folder)))
    return {"storage_path": storage.key(folder.parent), "storage_filesystem": filesystem}


def _work(arguments: dict[str, Any]) -> None:
    reports = arguments.pop("reports")
    try:
        _train(**arguments, report=reports.put)
    except UserError as error:  # trying again would not help
        reports.put(error)
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def _train(
    config: Config, samples: Narrowed, plan: dict[str, Any] | None, report: Callable[[Any], None]
) -> None:
    engine = worker_config(config, "train").engine
    target = Target(Source(config.need_target(), config.revision), engine)
    if plan or ray.train.get_context().get_world_size() > 1:
        join(target.device)
    stepper = partial(Zero, plan) if plan else Stepper
    trainer = Trainer(target, samples, config.training, stepper=stepper)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            trainer.restore(Path(folder) / STATE)
    if isinstance(samples.samples, Streamed):
        samples.samples.expect(index for batch in trainer.batches() for index in batch)

    saved = time.monotonic()
    for metrics in trainer.run():
        due = time.monotonic() - saved >= config.training.checkpoint_seconds
        if pooled(torch.tensor(float(due), device=target.device)) or trainer.step == trainer.steps:
            _keep(trainer, metrics)
            saved = time.monotonic()
        if crew()[0] == 0:
            report((trainer.step, metrics))


def _keep(trainer: Trainer, metrics: Metrics) -> None:
    with scratch_folder() as folder:
        trainer.save(folder / STATE)
        if trainer.step == trainer.steps:
            with trainer.stepper.whole():
                if crew()[0] == 0:
                    save_drafter(trainer.drafter, folder / _DRAFTER)
        own = ray.train.Checkpoint.from_directory(folder) if any(folder.iterdir()) else None
        ray.train.report(metrics, own)
