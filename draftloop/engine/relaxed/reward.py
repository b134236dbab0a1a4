"""A reward model scores each drafted step: Reward-Guided Speculative Decoding (Liao et al., 2025).

The model is one of transformers' sequence classifiers, whose last label means a good step. It reads
the whole text for each step, with no KV cache. Unlike theirs, our target verifies the step too.
"""

import hashlib
from typing import Any

import torch

from draftloop.drafters.settings import limited
from draftloop.engine.relaxed.base import drafts_of
from draftloop.engine.relaxed.steps import StepRule
from draftloop.engine.walk import Walk
from draftloop.errors import UserError
from draftloop.models.target import Target

_SAMPLED = 64  # values of each tensor, for the digest


class Reward(StepRule):
    class Config(StepRule.Config):
        model: str | None = None  # a hub name or a folder
        threshold: float = limited(default=0.7, ge=0, le=1)  # that a step must beat. 1 is exact

    name = "reward"

    def __init__(self, target: Target, config: Any) -> None:
        super().__init__(target, config)
        if not config.model:
            raise UserError("reward: name a reward model, as in reward:model=NAME.")
        self._tokenizer, model = _load(config.model)
        samples = (x.detach().flatten()[:_SAMPLED].float().numpy() for x in model.parameters())
        self.digest = hashlib.sha256(b"".join(x.tobytes() for x in samples)).hexdigest()
        self._model = model.to(target.device)
        context = getattr(model.config, "max_position_embeddings", None) or target.shape.context
        self._context = min(context, self._tokenizer.model_max_length)

    def keeps(self, walk: Walk) -> bool:
        text = self.source.decode(walk.request.text[: walk.root + 1] + drafts_of(walk))
        tokens = self._tokenizer.encode(text, verbose=False)
        if not 0 < len(tokens) <= self._context:  # a step that it cannot score is refused
            return False
        logits = self._model(torch.tensor([tokens], device=self._model.device)).logits[0].float()
        reward = logits.sigmoid() if len(logits) == 1 else logits.softmax(0)
        return float(reward[-1]) > self.config.threshold


def _load(name: str) -> tuple[Any, Any]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model, report = AutoModelForSequenceClassification.from_pretrained(
            name, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
    except Exception as error:  # the hub, the files and each architecture fail in their own ways
        raise UserError(f"reward:model={name}: it cannot be loaded: {error}") from error
    if missing := sorted(report["missing_keys"]):  # transformers has filled them at random
        raise UserError(f"reward:model={name}: it is no reward model, since it lacks {missing[0]}.")
    return tokenizer, model.eval()
