"""Tiny random vision models with the processors of transformers, and pictures to show them."""

import base64
import io

import numpy as np
from PIL import Image
from transformers import (
    AutoTokenizer,
    Gemma3ImageProcessorPil,
    Gemma3Processor,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
)

from draftloop.chat.prompt import encode_chat
from tests import tiny
from tests.models.families import GEMMA3

FAMILIES = "idefics3", "gemma3"
PLACEHOLDER = 257
_SIZES = {"num_hidden_layers": 2, "vocab_size": 272, "max_position_embeddings": 512}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for x in m.content %}{{ 'MARKER' if x.type == 'image' else x.text }}{% endfor %}"
    "{% endif %}\n{% endfor %}a:"
)


def write_vision_target(folder, family):
    processor = (_smolvlm if family == "idefics3" else _gemma)(folder)
    processor.chat_template = _TEMPLATE.replace("MARKER", processor.image_token)
    processor.tokenizer.chat_template = processor.chat_template
    processor.save_pretrained(folder)
    return folder


def _smolvlm(folder):
    """A picture becomes up to five tiles, of four positions each."""
    tiny.write_target(folder, kind="idefics3", vision={"image_token_id": PLACEHOLDER}, **_SIZES)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    grid = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>", *grid], True)
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    return Idefics3Processor(Idefics3ImageProcessorPil(**sizes), tokenizer, image_seq_len=4)


def _gemma(folder):
    """A picture has more positions than a window, or two pages."""
    tower = {"hidden_size": 16, "intermediate_size": 16, "image_size": 48, "patch_size": 8}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    vision = {"vision_config": tower, "mm_tokens_per_image": 36, "image_token_index": PLACEHOLDER}
    tiny.write_target(folder, vision=vision, **GEMMA3 | {"kind": "gemma3"} | _SIZES)
    named = {
        "image_token": "<image>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*named.values()], True)
    tokenizer.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
    images = Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
    return Gemma3Processor(images, tokenizer, image_seq_length=36)


def picture(seed, width=40, height=30):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (height, width, 3), "u1"))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url(file):
    file = file if isinstance(file, bytes) else saved(file)
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def asking(*parts):
    """A user's turn of texts, and of pictures or their files."""
    content = [
        {"type": "text", "text": x}
        if isinstance(x, str)
        else {"type": "image_url", "image_url": {"url": url(x)}}
        for x in parts
    ]
    return {"role": "user", "content": content}


def encode(target, *turns):
    return encode_chat(target.source, turns, processor=target.processor)
