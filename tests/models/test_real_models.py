import pytest
import torch
from transformers import AutoModelForCausalLM

from draftloop.drafters.training_free.lookup import Lookup
from tests import tiny

TEXTS = ["Write a Python function that reverses a list.", "What is 12 times 12? Explain. 你好"]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "kernels"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu"), ("openai-community/gpt2", "reference")],
)
def test_a_real_model_with_drafts_says_what_transformers_would(name, kernels):
    target = tiny.load(name)
    theirs = AutoModelForCausalLM.from_pretrained(target.source.folder, dtype=torch.float32)
    chats = target.source.tokenizer.chat_template
    prompts = [tiny.encode(target, t) if chats else target.source.encode(t) for t in TEXTS]
    requests = tiny.run(target, prompts, tiny.greedy(40), Lookup(target), budget=5)
    assert target.kernels.name == kernels
    assert sum(sum(request.accepted) for request in requests) > 0
    for request in requests:
        with torch.no_grad():
            logits = theirs(torch.tensor([request.text])).logits[0, request.prompt_length - 1 : -1]
        chosen = logits[range(40), request.answer]
        assert (logits.max(1).values - chosen).max() <= 1e-3
    spelled = b"".join(map(target.source.token_bytes, target.source.encode(TEXTS[1])))
    assert spelled.decode() == TEXTS[1]
