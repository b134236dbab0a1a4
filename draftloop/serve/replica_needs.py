"""What to ask of Ray for the replicas and the learner, on each back end."""

from dataclasses import replace

from draftloop.cluster.resources import Need, Resources, share, total_gpus
from draftloop.config import Config
from draftloop.serve.proxy.own_vllm import gpus_asked


def needs_of_serving(config: Config) -> list[Need]:
    """Resources for the fewest replicas and any learner, which by default reserves no cores."""
    if config.backend.native:
        replica, spare = _native(config)
    else:
        replica, spare = _in_front(config) if config.backend.upstreams else _with_vllm(config)
    needs = [Need("serve", config.serve.replica_range[0], replica)]
    if config.serve.learn:
        needs.append(Need("retrain", 1, Resources(0, spare).unless(config.stages.retrain)))
    return needs


def _native(config: Config) -> tuple[Resources, float]:
    """A replica's resources, and the GPU that is left for a learner. They may share one."""
    most = config.serve.replica_range[1]
    gpus = share(config.engine, most + config.serve.learn).gpus
    return replace(share(config.engine, most), gpus=gpus).unless(config.stages.serve), gpus


def _in_front(config: Config) -> tuple[Resources, float]:
    """A proxy is one event loop, which one core runs."""
    cpus = min(1.0, share(config.engine, config.serve.replica_range[1]).cpus)
    return Resources(config.stages.serve.cpus or cpus, 0), share(config.engine).gpus


def _with_vllm(config: Config) -> tuple[Resources, float]:
    """vLLM fills its GPUs' memory, so a learner gets one only if the replicas never can."""
    most, stated = config.serve.replica_range[1], config.stages.serve.gpus
    part = share(config.engine, most).unless(config.stages.serve)
    asked = gpus_asked(config.backend.args)
    on_gpus = part.gpus or (stated is None and config.engine.device == "cuda")
    gpus = (stated if stated and asked == 1 else asked) if on_gpus else 0
    return replace(part, gpus=gpus), float(total_gpus(config.engine) >= most * gpus + 1)
