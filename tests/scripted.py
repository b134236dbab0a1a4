"""A model that always gives the same answer, and a client for an endpoint in this process."""

from contextlib import closing, contextmanager

import torch
from starlette.testclient import TestClient
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftloop.config import load_config
from draftloop.serve.api import build_api
from draftloop.serve.endpoint import Endpoint
from tests import tiny


def write_scripted(folder, pieces, special=(), tokenizer=None, cued=()):
    """It writes the `pieces`, a token each, and then its end token.

    After a prompt that ends with the first piece of `cued`, it writes the rest of those instead.
    """
    tiny.write_target(folder, num_hidden_layers=1, max_position_embeddings=2048)
    tokenizer = tokenizer or AutoTokenizer.from_pretrained(folder)
    new = [piece for piece in (*pieces, *cued) if piece not in tokenizer.get_vocab()]
    tokenizer.add_tokens([AddedToken(x, special=x in special, normalized=False) for x in new])
    tokenizer.save_pretrained(folder)
    said, other = (tokenizer.convert_tokens_to_ids(list(x)) for x in (pieces, cued))
    end = [tokenizer.eos_token_id]
    script = said + end + (other[1:] + end if other else [])

    model = AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    places = torch.zeros(len(tokenizer), dtype=torch.long)  # how much of the script is said
    places[said + other] = torch.arange(1, len(script))
    for weight in model.parameters():
        weight.data = torch.zeros_like(weight) if weight.dim() == 2 else torch.ones_like(weight)
    model.get_input_embeddings().weight.data[range(len(places)), places] = 1
    model.lm_head.weight.data[script, range(len(script))] = 8
    model.save_pretrained(folder)
    return folder


@contextmanager
def in_process(folder, home, **settings):
    """The client has the endpoint as `endpoint`."""
    plain = {"engine.device": "cpu", "engine.tuned": False, "engine.budget": 3, "drafter": "lookup"}
    config = load_config([], {"target": str(folder), "home": home} | plain | settings)
    with closing(Endpoint(config)) as endpoint, TestClient(build_api(endpoint, None)) as client:
        client.endpoint = endpoint
        yield client
