"""An MTP head: a folder with its target's config, and the tensors that the target ships for it."""

from collections.abc import Collection

from torch import Tensor

from draftloop.drafters.parts.frozen_mixture import FrozenMixture
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.drafters.trained.mtp import Mtp
from draftloop.models.mtp import PREFIX
from draftloop.registry.portable.layout import Format, Found, Written


def recognises(names: Collection[str]) -> bool:
    return f"{PREFIX}fc.weight" in names


def write(drafter: Mtp, format_name: Format) -> Written:
    tensors = {PREFIX + name: x for name, x in (drafter.head_tensors() | _mixture(drafter)).items()}
    config = drafter.target.source.settings()
    for section in config, config.get("text_config", {}):
        section.pop("quantization_config", None)
    (config.get("text_config") or config)["mtp_num_hidden_layers"] = 1
    notes = ["vLLM's MTP does not copy, and scores every token."] if drafter.config.copy else []
    return Written(config, tensors, "mtp", drafter.config.unroll, notes)


def _mixture(drafter: Mtp) -> dict[str, Tensor]:
    """The experts that it borrows from its target, if it has any."""
    if not drafter.has_experts:
        return {}
    head = drafter.shipped_head
    sizes = head.layer().mlp.state_dict(prefix=FrozenMixture.prefix).items()
    return {name: head.tensor(name, tuple(x.shape)).view(x.shape) for name, x in sizes}


def read(found: Found) -> TrainedDrafter:
    """Only the head is read, so the folder may also be a whole model."""
    drafter, tensors = Mtp.shipped(found.target), {}
    for name, own in drafter.head_tensors().items():
        if (tensor := found.tensors.get(PREFIX + name)) is None or tensor.shape != own.shape:
            raise ValueError(f"it lacks {PREFIX}{name}, of the size {list(own.shape)}")
        tensors[name] = tensor
    drafter.load_head(tensors)
    if drafter.has_experts:
        found.notes.append("Its experts were not read: it drafts with those of the target's head.")
    return drafter
