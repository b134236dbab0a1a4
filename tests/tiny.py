"""A tiny Llama with a byte tokenizer, and ways to run it."""

import json
import random

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from draftloop.chat.prompt import encode_chat
from draftloop.engine.capacity import page_bytes
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.models.source import Source
from draftloop.models.target import Target

CONTEXT = 256
END = 256
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}a:"
WORDS = "red green blue cat dog owl runs sleeps sings under over near the a one two".split()  # noqa: SIM905


def write_target(folder, seed=0, dtype=torch.bfloat16, kind="llama", vision=None, **overrides):
    """The same bytes on every machine: the stored fixtures hold this model's fingerprint.

    `vision` has settings for the whole of a model with a vision tower.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)

    settings = {
        "vocab_size": 259,  # not a whole number of panels
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 7,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": CONTEXT,
        "eos_token_id": END,
        "tie_word_embeddings": False,
    }
    settings = {key: value for key, value in (settings | overrides).items() if value is not ...}
    if kind == "gemma3":  # a language model beside a vision tower
        tower = dict.fromkeys(["hidden_size", "intermediate_size", "image_size"], 16)
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 8}
        settings = {"text_config": settings, "vision_config": tower, "mm_tokens_per_image": 4}
        settings["tie_word_embeddings"] = settings["text_config"]["tie_word_embeddings"]
    build = AutoModelForCausalLM
    if kind in ("qwen3_5", "qwen3_5_moe"):  # likewise, and only this class saves the tower
        tower = dict.fromkeys(["hidden_size", "intermediate_size", "num_position_embeddings"], 16)
        tower |= {"depth": 1, "num_heads": 1, "patch_size": 2, "out_hidden_size": 32}
        tied, build = settings["tie_word_embeddings"], AutoModelForImageTextToText
        settings = {"text_config": settings, "vision_config": tower, "tie_word_embeddings": tied}
    if kind == "idefics3":
        tower = dict.fromkeys(["hidden_size", "intermediate_size", "image_size"], 16)
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 4}
        settings = {"text_config": settings | {"pad_token_id": 0}, "vision_config": tower}
        build = AutoModelForImageTextToText
    model = build.from_config(AutoConfig.for_model(kind, **settings | (vision or {})))
    noise = np.random.RandomState(seed)
    for name, weight in sorted(model.named_parameters()):
        values = noise.standard_normal(weight.shape)
        if name.endswith("bias"):
            values /= 4
        elif name.endswith("A_log"):  # some heads forget within a token, and some after hundreds
            values = np.linspace(-5, 1, len(values))
        elif weight.dim() == 1:
            values = 1 + values / 10
        elif "embed" not in name:
            gain = 3 if "lm_head" in name else 0.25 if "o_proj" in name or "down" in name else 1
            values *= gain / weight.shape[1] ** 0.5
        weight.data = torch.from_numpy(values).float()
    model.to(dtype).save_pretrained(folder)
    return folder


def load(folder, **settings):
    return Target(Source(str(folder)), EngineConfig(device="cpu", **settings))


def sentences(count, seed=0):
    chooser = random.Random(seed)
    return [" ".join(chooser.choices(WORDS, k=chooser.randint(2, 9))) for _ in range(count)]


def write_prompts(path, count, seed=0):
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in sentences(count, seed)))
    return path


def encode(target, text):
    return encode_chat(target.source, [{"role": "user", "content": text}])


def run(target, prompts, sampling, drafter=None, **settings):
    """The finished requests, in the order of `prompts`."""
    engine = Engine(target, EngineConfig(**settings))
    requests = [engine.request(prompt, sampling, drafter) for prompt in prompts]
    list(engine.run(requests))
    for owner in filter(None, (engine.scheduler, engine.scheduler.recent)):
        assert owner.pool.free == owner.pool.size
    return requests


def finish(engine, prompt, sampling, drafter=None, **options):
    [request] = engine.run([engine.request(prompt, sampling, drafter, **options)])
    return request


def greedy(tokens, **options):
    return Sampling(max_tokens=tokens, ignore_eos=True, **options)


def gib(target, pages):
    return (pages + 0.5) * page_bytes(target) / 2**30
