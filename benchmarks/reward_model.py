"""Train a small process reward model for word problems, which `relaxed.py --reward-model` takes.

    python benchmarks/reward_model.py --draft-model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --train data/gsm8k.jsonl --out FOLDER

The draft model answers the file's last questions, since `relaxed.py` tunes on its first. A line of
its answer is labelled good if each of its numbers is in the question or the reference solution.
An encoder learns those labels, for the lines up to the first bad one.
"""

import argparse
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from scipy.stats import mannwhitneyu
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    get_linear_schedule_with_warmup,
)

from draftloop.config import load_config
from draftloop.engine.engine import Engine
from draftloop.engine.request import Request
from draftloop.pipelines.answer_checks import Check, numbers
from draftloop.pipelines.questions import answers_to, read_questions
from draftloop.registry.resolve import open_target

BATCH, RATE, HELD_OUT = 16, 1e-4, 10  # one question in so many is held out
NUMBERING = re.compile(r"^[\s#*]*(Step \d+|\d+[.)](?= ))")


class Step(NamedTuple):
    text: str  # from the prompt's start to the step's end, as the rule `reward` scores it
    good: bool


def steps_of(prompt: str, answer: str, reference: str) -> Iterator[Step]:
    known, text = set(numbers(f"{prompt}\n{reference}")), prompt
    for line in answer.splitlines(keepends=True):
        text += line
        if line.strip():
            yield Step(text, good := known.issuperset(numbers(NUMBERING.sub("", line))))
            if not good:
                return


def whole_lines(request: Request) -> str:
    text = request.answer_text()
    return text[: text.rfind("\n") + 1] if request.finish_reason == "length" else text


def drafted(given: argparse.Namespace) -> list[list[Step]]:
    """Each question's steps."""
    quality = {"prompts": given.train, "max_tokens": given.max_tokens}
    config = load_config([], {"target": given.draft_model, "quality": quality})
    model = open_target(config)[0]
    questions = read_questions(config, model, Check("number"))[-given.questions :]
    answers = answers_to(questions, Engine(model, config.engine), None)
    texts = {question.key: whole_lines(request) for question, request in answers}
    return [
        list(steps_of(model.source.decode(x.tokens), texts[x.key], x.reference or ""))
        for x in questions
    ]


def batches(steps: list[Step], tokenizer: Any) -> list[dict[str, torch.Tensor]]:
    """Steps of like length go together, so that little is padding."""
    steps = sorted(steps, key=lambda step: len(step.text))
    return [
        dict(tokenizer([x.text for x in own], padding=True, truncation=True, return_tensors="pt"))
        | {"labels": torch.tensor([int(x.good) for x in own])}
        for own in (steps[at : at + BATCH] for at in range(0, len(steps), BATCH))
    ]


def train(model: Any, epoch: list[dict[str, torch.Tensor]], epochs: int) -> None:
    optimizer, total = torch.optim.AdamW(model.parameters(), RATE), epochs * len(epoch)
    schedule = get_linear_schedule_with_warmup(optimizer, total // 10, total)
    model.train()
    for seed in range(epochs):
        for batch in random.Random(seed).sample(epoch, len(epoch)):
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


@torch.no_grad()
def auc(model: Any, held_out: list[dict[str, torch.Tensor]]) -> float:
    rewards = torch.cat([model.eval()(**batch).logits.softmax(1)[:, 1] for batch in held_out])
    good = torch.cat([batch["labels"] for batch in held_out]).bool()
    wins = mannwhitneyu(rewards[good], rewards[~good]).statistic
    return float(wins / (good.sum() * (~good).sum()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draft-model", required=True)
    parser.add_argument("--train", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    for name, default in {"questions": 1500, "max-tokens": 128, "epochs": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(given.encoder, truncation_side="left")
    model = AutoModelForSequenceClassification.from_pretrained(given.encoder, num_labels=2)
    answers = list(enumerate(drafted(given)))
    training = [step for at, own in answers if at % HELD_OUT for step in own]
    held_out = [step for at, own in answers if not at % HELD_OUT for step in own]
    train(model, batches(training, tokenizer), given.epochs)
    model.save_pretrained(given.out)
    tokenizer.save_pretrained(given.out)
    figures = {"steps": len(training), "good": sum(x.good for x in training) / len(training)}
    print(json.dumps(figures | {"auc": auc(model, batches(held_out, tokenizer))}))


if __name__ == "__main__":
    main()
