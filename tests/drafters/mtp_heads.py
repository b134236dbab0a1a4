"""A tiny Qwen3.5 with an MTP head, and that head's arithmetic from transformers' own modules."""

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.models.families import QWEN3_5, QWEN3_5_MOE

TWO_LAYERS = {"num_hidden_layers": 2, "mtp_num_hidden_layers": 1}
MTP_TARGETS = {"mtp": QWEN3_5 | TWO_LAYERS, "mtp:experts": QWEN3_5_MOE | TWO_LAYERS}


class TheirHead(nn.Module):
    """Its tensors have the names of those in a published checkpoint, after `mtp.`."""

    def __init__(self, model):
        super().__init__()
        config, layer, norm = model.config, model.model.layers[-1], type(model.model.norm)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.layers = nn.ModuleList([type(layer)(config, config.num_hidden_layers - 1)])
        for name in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
            setattr(self, name, norm(config.hidden_size, config.rms_norm_eps))

    def forward(self, model, tokens, hidden):
        """The next depth's hidden states, from each position's and the token after it."""
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(tokens))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], 1))[None]
        rotation = model.model.rotary_emb(x, torch.arange(len(tokens)).expand(3, 1, -1))
        causal = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        return self.norm(self.layers[0](x, rotation, causal))[0]


def their_model(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def write_with_mtp(folder, **settings):
    weights = tiny.write_target(folder, **settings) / "model.safetensors"
    noise, tensors = np.random.RandomState(3), load_file(weights)
    for name, weight in sorted(TheirHead(their_model(folder)).state_dict().items()):
        spread = 0.2 if weight.dim() == 1 else weight.shape[-1] ** -0.5
        tensors[f"mtp.{name}"] = torch.tensor(spread * noise.randn(*weight.shape)).bfloat16()
    save_file(tensors, weights, {"format": "pt"})
    return folder


@torch.no_grad()
def their_chain(target_folder, head_folder, text, length):
    """The greedy drafts after `text`, and the chance that the head gives each."""
    model, stored = their_model(target_folder), load_file(head_folder / "model.safetensors")
    head = TheirHead(model)
    head.load_state_dict({k[4:]: x for k, x in stored.items() if k.startswith("mtp.")})
    tokens, chances = torch.tensor(text), []
    hidden = model.model(tokens[None, :-1]).last_hidden_state[0]
    for _ in range(length):
        output = head(model, tokens[1:], hidden)[-1:]
        chance, token = model.lm_head(output).softmax(1).max(1)
        tokens, hidden = torch.cat([tokens, token]), torch.cat([hidden, output])
        chances.append(chance.item())
    return tokens[len(text) :].tolist(), chances
