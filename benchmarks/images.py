"""A vision model's answers beside those of transformers, and how well a drafter drafts them.

    python benchmarks/images.py parity --target MODEL --pictures DIR --url http://127.0.0.1:8000/v1
    python benchmarks/images.py drafter --target MODEL --pictures DIR --work DIR --dtype bfloat16

`parity` asks a running server through the `openai` client. Give both the same `--one-tile` or
`engine.mm_processor_kwargs`. `drafter` trains the default recipe on most of the pictures, and
scores it on the others. The work folder keeps the target's answers.
"""

import argparse
import base64
import json
import time
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

import openai
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from draftloop.chat.prompt import encode_chat
from draftloop.config import TrainingConfig
from draftloop.data.recorder import answer
from draftloop.data.samples import Samples, holds_samples, write_samples
from draftloop.drafters.training_free.lookup import Lookup
from draftloop.drafters.tree import Budget
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.replay import replay, tokens_per_step
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.models.vision.pictures import decode
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.train.trainer import Trainer, first_taps

QUESTIONS = (
    "Can you describe this image?",
    "Describe the picture in detail.",
    "What is this, and what does it look like? Explain.",
)
ONE_TILE = {"do_image_splitting": False}
BUDGETS = {"tree of 16": Budget(16), "chain of 5": Budget(5, branches=1)}
SHARD = 16  # pictures


def pictures(folder: Path, limit: int) -> list[Path]:
    """Different pictures, in an order that their content fixes, and that mixes the subfolders."""
    files = (x for x in folder.rglob("*") if x.suffix.lower() in (".png", ".jpg", ".jpeg"))
    by_hash = {sha256(file.read_bytes()).digest(): file for file in files}
    return [by_hash[key] for key in islice(sorted(by_hash), limit)]


def asking(file: Path, question: str) -> list[Any]:
    url = f"data:image/{file.suffix[1:]};base64,{base64.b64encode(file.read_bytes()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def parity(args: argparse.Namespace) -> None:
    """transformers computes in float32. It is given each picture upright, and on white."""
    folder, options = Source(args.target).folder, ONE_TILE if args.one_tile else {}
    processor: Any = AutoProcessor.from_pretrained(folder)
    model: Any = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    client, same = openai.OpenAI(base_url=args.url, api_key="none"), []
    for at, file in enumerate(pictures(args.pictures, args.limit)):
        question = QUESTIONS[at % len(QUESTIONS)]
        reply: Any = client.chat.completions.create(
            model=args.target,
            messages=asking(file, question),
            temperature=0,
            max_tokens=args.max_tokens,
            extra_body={"return_token_ids": True},
        )
        parts = [{"type": "image"}, {"type": "text", "text": question}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": parts}], add_generation_prompt=True
        )
        picture, asked = decode(file.read_bytes()), {"add_special_tokens": False, **options}
        inputs = processor(text=[text], images=[[picture]], return_tensors="pt", **asked)
        theirs = model.generate(**inputs, do_sample=False, max_new_tokens=args.max_tokens)
        same.append(theirs[0].tolist() == reply.prompt_token_ids + reply.choices[0].token_ids)
        row = {"picture": file.name, "same": same[-1], "prompt_tokens": reply.usage.prompt_tokens}
        print(json.dumps(row | {"answer": reply.choices[0].message.content}), flush=True)
    print(json.dumps({"pictures": len(same), "same_tokens": sum(same)}))


def samples_of(
    args: argparse.Namespace, engine: Engine, files: list[Path], taps: tuple[int, ...]
) -> Samples:
    """The target's answer to each question about each picture."""
    target, sampling, places = engine.target, Sampling(max_tokens=args.max_tokens), []
    for first in range(0, len(files), SHARD):
        chats = [asking(file, text) for file in files[first : first + SHARD] for text in QUESTIONS]
        deciding = chats, taps, args.target, args.dtype, args.one_tile, args.max_tokens
        path = args.work / f"{sha256(repr(deciding).encode()).hexdigest()[:24]}.safetensors"
        if not holds_samples(path):
            prompts = (encode_chat(target.source, x, processor=target.processor) for x in chats)
            answers = dict(answer(engine, prompts, sampling, taps))
            write_samples(path, [answers[at] for at in range(len(chats))])
        own = enumerate(Samples([(path, row) for row in range(len(chats))]))
        places += [(path, row) for row, sample in own if len(sample.hidden) > 1]
    return Samples(places)


def drafter(args: argparse.Namespace) -> None:
    config = EngineConfig(dtype=args.dtype, mm_processor_kwargs=ONE_TILE if args.one_tile else {})
    target, recipe = Target(Source(args.target), config), TrainingConfig(epochs=args.epochs)
    engine, taps = Engine(target, config), first_taps(recipe, target)
    files = pictures(args.pictures, args.limit)
    args.work.mkdir(parents=True, exist_ok=True)
    unseen = samples_of(args, engine, files[: args.unseen], taps)
    training = samples_of(args, engine, files[args.unseen :], taps)
    trainer, start = Trainer(target, training, recipe), time.process_time()
    for _ in trainer.run():
        pass
    save_drafter(trainer.drafter, folder := args.work / "drafter")
    for name, own in ("training", training), ("unseen", unseen):
        print(json.dumps({name: len(own), "tokens": sum(len(x.hidden) for x in own)}))
    print(json.dumps({"training_seconds": round(time.process_time() - start)}), flush=True)
    for contender in load_drafter(folder, target), Lookup(target):
        contender.pack(target.kernels)
        for name, budget in BUDGETS.items():
            found = tokens_per_step([replay(contender, sample, budget) for sample in unseen])
            row = {"kind": contender.kind, "drafts": name, "tokens_per_step": round(found, 2)}
            print(json.dumps(row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["parity", "drafter"])
    parser.add_argument("--target", required=True)
    parser.add_argument("--pictures", type=Path, required=True, help="a folder of PNGs and JPEGs")
    parser.add_argument("--limit", type=int, default=352, help="pictures")
    parser.add_argument("--unseen", type=int, default=48, help="of them, which are only scored on")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--one-tile", action="store_true", help="for SmolVLM: split no picture")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--work", type=Path, default=Path("work"))
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--epochs", type=int, default=TrainingConfig().epochs)
    args = parser.parse_args()
    (parity if args.action == "parity" else drafter)(args)


if __name__ == "__main__":
    main()
