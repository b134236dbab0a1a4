"""The target's logits from its hidden states, and the teacher that training makes of them."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftloop.data.recorder import answer
from draftloop.drafters.parts.head_loss import ChunkHead
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.errors import UserError
from tests import tiny

UNGROUPED = {"num_key_value_heads": ..., "head_dim": ...}
MODELS = {
    "llama": {},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.25},
    "gemma2": {"final_logit_softcapping": 2.0},
    "gemma3_text": {"final_logit_softcapping": 2.0},
    "hyperclovax": {"logits_scaling": 4.0},  # Granite's key, but it multiplies
    "phi": {},  # its head has a bias
    "opt": {"ffn_dim": 64, **UNGROUPED},  # it calls a module inside its base model
    "mixtral": {"num_local_experts": 3},
}


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_the_teacher_has_the_distribution_that_transformers_gives(tmp_path, kind):
    target = tiny.load(
        tiny.write_target(tmp_path, kind=kind, num_hidden_layers=2, **MODELS[kind]), tuned=False
    )
    engine = Engine(target, EngineConfig(kv_gib=0.001))
    [(_, sample)] = answer(engine, [[*range(10, 20)]], tiny.greedy(6), (0, 1))
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    whole = theirs(torch.tensor([sample.text[:-1]]), output_hidden_states=True)
    torch.testing.assert_close(target.logits(whole.hidden_states[-1][0]), whole.logits[0])

    config = Eagle3.Config(vocab_size=64, taps=(0, 1), teacher_temperature=1.0)
    drafter = Eagle3.untrained(target, config, [sample])
    hidden = whole.hidden_states[-1][0, sample.prompt_length :]
    torch.testing.assert_close(sample.hidden[1:], hidden.bfloat16(), atol=1e-4, rtol=1e-2)
    for chunk in drafter.prepare([sample]).chunks:
        head = ChunkHead(chunk, len(drafter.vocabulary), None, torch.float32)
        expected = whole.logits[0, sample.prompt_length :][chunk.rows, chunk.tokens].log_softmax(1)
        torch.testing.assert_close(head.teacher(target, hidden[chunk.rows], 1.0).logs, expected)

    [again] = engine.run([engine.request([*range(10, 20)], tiny.greedy(6), None)])
    assert again.text == sample.text


def test_a_model_whose_logits_need_more_than_its_hidden_states_is_no_teacher(tmp_path):
    target = tiny.load(tiny.write_target(tmp_path, kind="cohere", num_hidden_layers=2))

    def add_tokens(model, inputs, output):
        output.logits += sum(x[..., None] for x in inputs)

    target.fallback.register_forward_hook(add_tokens)
    with pytest.raises(UserError, match="no drafter can be trained for this 'cohere' model"):
        target.logits(torch.zeros(1, target.shape.hidden))
