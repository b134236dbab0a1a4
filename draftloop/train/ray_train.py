"""Run the trainer under Ray Train, which keeps its checkpoints and restarts lost workers."""

import ipaddress
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import ray.train
import torch
import torch.distributed as dist
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.queue import Empty, Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from draftloop.cluster.placement import Watch
from draftloop.cluster.remote import LoadTarget
from draftloop.cluster.resources import Need
from draftloop.cluster.threads import in_background
from draftloop.config import ClusterConfig
from draftloop.drafters.base import Metrics
from draftloop.drafters.parts.losses import pooled
from draftloop.errors import UserError
from draftloop.registry.checkpoint import save_drafter
from draftloop.storage.bucket import in_bucket
from draftloop.storage.home import keep_private, private_folder
from draftloop.storage.scratch import scratch_folder
from draftloop.train.readback import Readback
from draftloop.train.stepping import Stepper, rank_and_size
from draftloop.train.trainer import DRAFTER, Job, OnStep, Trainer
from draftloop.train.zero import Zero, read_deepspeed_config

STATE = "trainer.safetensors"
_MOST_FAILURES = 5
_ROOM_SECONDS = 10
_GROUP_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class RayWorkers:
    """Where Ray Train runs a job. The first of `needs` is the trainers', and the rest serve it."""

    load: LoadTarget
    cluster: ClusterConfig
    needs: list[Need]
    on_this_node: bool = False  # for a job whose folder no other node sees

    def have_room(self) -> bool:
        """Whether the trainers could start now."""
        need, selector = self.needs[0], self._selector()
        group = placement_group(
            [need.each.bundle] * need.workers,
            bundle_label_selector=[selector] * need.workers if selector else None,
        )
        try:
            return group.wait(_ROOM_SECONDS)
        finally:
            remove_placement_group(group)

    def _selector(self) -> dict[str, str] | None:
        here = ray.get_runtime_context().get_node_id()
        return {"ray.io/node-id": here} if self.on_this_node else None

    def fit(self, job: Job, on_step: OnStep) -> Path:
        """Returns the drafter's checkpoint. A job that stopped in its folder goes on from there."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        reports = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
        work = partial(_train, self.load, job, read_deepspeed_config(job.recipe))
        trainer = DataParallelTrainer(
            _work,
            train_loop_config={"work": work, "reports": reports},
            scaling_config=ray.train.ScalingConfig(
                num_workers=self.needs[0].workers,
                use_gpu=self.needs[0].each.gpus > 0,
                resources_per_worker=self.needs[0].each.bundle,
                label_selector=self._selector(),  # type: ignore[call-arg]  # mypy sees Train v1
            ),
            run_config=ray.train.RunConfig(
                name=job.folder.name,
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
                failure_config=ray.train.FailureConfig(max_failures=_MOST_FAILURES),
                **_storage(job.folder),
            ),
        )
        # On the main thread, `fit` would take over Ctrl-C.
        result, watch, furthest = in_background(trainer.fit), Watch(self.cluster, self.needs), 0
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
            reports.shutdown(force=True)  # a worker that outlives us stops at its next put
            keep_private(job.folder)  # Ray writes with the umask
        last: Any = result.result().checkpoint
        return job.folder / Path(last.path).name / DRAFTER


def _storage(folder: Any) -> dict[str, Any]:
    """Where Ray Train keeps the run that is named after `folder`."""
    if not in_bucket(folder):
        return {"storage_path": str(private_folder(folder).parent)}
    filesystem = PyFileSystem(FSSpecHandler(folder.fs))
    return {"storage_path": folder.parent.path, "storage_filesystem": filesystem}


def _work(arguments: dict[str, Any]) -> None:
    reports = arguments["reports"]
    try:
        arguments["work"](reports.put)
    except UserError as error:  # trying again would not help
        reports.put(error)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _train(
    load: LoadTarget, job: Job, deepspeed: dict[str, Any] | None, report: Callable[[Any], None]
) -> None:
    target, _ = load()
    if deepspeed or ray.train.get_context().get_world_size() > 1:
        _join_group(target.device)
    trainer = job.trainer(target, partial(Zero, deepspeed) if deepspeed else Stepper)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            trainer.restore(Path(folder) / STATE)

    def on_step(step: int, metrics: Metrics) -> None:
        if rank_and_size()[0] == 0:
            report((step, metrics))

    def vote() -> Readback:
        """Whether any worker finds a checkpoint due. It is read a step later, so as not to wait."""
        due = time.monotonic() - saved >= job.recipe.checkpoint_seconds
        return Readback({"due": pooled(torch.full((), float(due), device=target.device))})

    saved = time.monotonic()
    votes = vote()
    for metrics in trainer.run(on_step):
        if votes["due"] or trainer.step == trainer.steps:
            _checkpoint(trainer, metrics, job.folder)
            saved = time.monotonic()
        votes = vote()
        if job.courtesy:
            job.courtesy.give_way()


def _checkpoint(trainer: Trainer, metrics: Metrics, parent: Path) -> None:
    """Staged inside the job's own folder, so that deleting that leaves nothing of the job."""
    with scratch_folder(None if in_bucket(parent) else parent) as folder:
        trainer.save(folder / STATE)
        if trainer.step == trainer.steps:
            with trainer.stepper.whole():
                if rank_and_size()[0] == 0:
                    save_drafter(trainer.drafter, folder / DRAFTER)
        own = ray.train.Checkpoint.from_directory(folder) if any(folder.iterdir()) else None
        ray.train.report(dict(metrics), own)


def _join_group(device: torch.device) -> None:
    """Join the workers' process group. TorchTrainer would open its port to every interface."""
    context, node = ray.train.get_context(), ipaddress.ip_address(ray.util.get_node_ip_address())
    rank, workers = context.get_world_rank(), context.get_world_size()
    if node.is_loopback:
        for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
            os.environ.setdefault(name, socket.if_indextoname(1))
    address, descriptor = None, None
    if rank == 0:
        family = socket.AF_INET6 if node.version == 6 else socket.AF_INET
        listener = socket.create_server((str(node), 0), family=family)
        address, descriptor = listener.getsockname()[:2], listener.detach()
    host, port = broadcast_from_rank_zero(address or ("", 0))
    store = dist.TCPStore(
        host, port, workers, rank == 0, _GROUP_TIMEOUT, master_listen_fd=descriptor
    )
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, None, _GROUP_TIMEOUT, workers, rank, store)
