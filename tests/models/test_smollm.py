import pytest
import torch
from transformers import AutoModelForCausalLM

from draftloop.config import EngineConfig
from draftloop.drafters.lookup import Lookup
from draftloop.models.source import Source
from draftloop.models.target import Target
from tests import tiny

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.hub
def test_a_real_model_with_drafts_says_what_transformers_would():
    target = Target(Source(NAME), EngineConfig(device="cpu"))
    theirs = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    texts = ["Write a Python function that reverses a list.", "What is 12 times 12? Explain. 你好"]
    prompts = [tiny.encode(target, text) for text in texts]
    requests = tiny.run(target, prompts, tiny.greedy(48), Lookup(target), budget=5)
    assert target.kernels.name == "cpu"
    assert sum(sum(request.accepted) for request in requests) > 0
    for request in requests:
        with torch.no_grad():
            logits = theirs(torch.tensor([request.text])).logits[0, request.prompt_length - 1 : -1]
        chosen = logits[range(48), request.answer]
        assert (logits.max(1).values - chosen).max() <= 1e-3
