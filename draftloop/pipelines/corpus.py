"""A distillation's prompts, checked and cut into shards.

A shard's files are named by a hash of all that decides their content. That is how a run resumes,
and how a run with a higher `--limit` reuses the answers of an earlier one.
"""

import base64
import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from draftloop.chat.answers import AnswerFormat
from draftloop.chat.messages import Turn
from draftloop.chat.prompt import encode_answer, encode_chat
from draftloop.chat.rendering import Rendering
from draftloop.config import DistillConfig, ReadingConfig
from draftloop.data.prompt_files.records import BadRecord
from draftloop.data.prompts import Prompt, read_as
from draftloop.data.samples import holds_samples
from draftloop.data.traces import Trace, read_traces, split_key
from draftloop.drafters.base import Sample
from draftloop.engine.options import Sampling
from draftloop.errors import UserError
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.models.vision.processor import Processor
from draftloop.models.vision.prompts import PromptImage, images_of, with_images
from draftloop.pipelines.sharding import cut
from draftloop.registry.versions import Route
from draftloop.storage import write_text


@dataclass(frozen=True)
class Task:
    """The work of answering one prompt."""

    prompt: list[int]
    kept: list[int] = field(default_factory=list)  # the file's answer, in place of the target's
    follow_ups: list[str] = field(default_factory=list)
    messages: list[Turn] = field(default_factory=list)  # these three only for follow-ups
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template

    @classmethod
    def of(
        cls,
        record: Prompt,
        source: Source,
        settings: DistillConfig,
        context: int,
        processor: Processor | None = None,
    ) -> Self:
        prompt = record.encode(source, settings.max_tokens, context, processor)
        if settings.keep_answers and record.answer is None:
            raise BadRecord("it has no answer for --keep-answers to keep")
        # A score must say how well the target's own answers are drafted, so it writes those.
        if settings.keep_answers and record.answer and split_key(prompt) > settings.held_out:
            kept = encode_answer(source, record.answer, rendering=Rendering(record.variables))
            return cls(prompt, kept[: settings.max_tokens])
        if record.follow_ups:
            return cls(
                prompt, [], record.follow_ups, record.messages, record.tools, record.variables
            )
        return cls(prompt)

    @property
    def stored(self) -> Any:
        """The task as JSON. Stored answers are found by its hash, so a plain one is just tokens."""
        images = [
            [base64.b64encode(file).decode(), *rest] for file, *rest in images_of(self.prompt)
        ]
        if not (self.kept or self.follow_ups or images):
            return self.prompt
        fields = asdict(self) | {"images": images}
        return {name: x for name, x in fields.items() if x or name not in ("variables", "images")}

    @classmethod
    def load(cls, stored: Any) -> Self:
        if not isinstance(stored, dict):
            return cls(stored)
        fields = dict(stored)
        images = [PromptImage(base64.b64decode(x), *rest) for x, *rest in fields.pop("images", ())]
        return cls(with_images(fields.pop("prompt"), images), **fields)

    def followed(
        self, sample: Sample | Trace, source: Source, processor: Processor | None = None
    ) -> Self:
        said = AnswerFormat(source).turn(self.prompt, sample.text[sample.prompt_length :])
        question, *later = self.follow_ups
        messages = [
            *self.messages,
            said,
            {"role": "user", "content": question},
        ]
        prompt = encode_chat(
            source, messages, self.tools, None, Rendering(self.variables), processor
        )
        return replace(self, prompt=prompt, follow_ups=later, messages=messages)


@dataclass(frozen=True)
class Shard:
    size: int
    sampling: Sampling
    prompts: Path  # its tasks, as JSON
    traces: Path
    samples: Path | None  # None if they are streamed

    @property
    def ready(self) -> bool:
        return self.traces.exists() and (self.samples is None or holds_samples(self.samples))

    def tasks(self) -> list[Task]:
        return list(map(Task.load, json.loads(self.prompts.read_text())))


@dataclass(frozen=True)
class Corpus:
    route: str
    shards: list[Shard]
    prompts: int
    taps: tuple[int, ...]
    held_out_key: float  # prompts with a split key up to this are never trained on
    missing_bytes: int  # at most, for the samples that have yet to be written

    @property
    def size(self) -> int:
        """How many tasks there are: one for each prompt, and one for each extra answer."""
        return sum(shard.size for shard in self.shards)

    @property
    def digest(self) -> str:
        return digest([shard.traces.stem for shard in self.shards])

    def pending(self) -> list[int]:
        """The shards that are not ready. Equal ones share their files, so only one is listed."""
        return sorted({s.traces: i for i, s in enumerate(self.shards) if not s.ready}.values())

    def without_samples(self) -> Self:
        """The corpus for a stage that writes only traces."""
        return replace(self, shards=[replace(shard, samples=None) for shard in self.shards])

    def trace(self, text: list[int], prompt_length: int, sampling: Sampling) -> Trace:
        return Trace(text, prompt_length, json.dumps(asdict(sampling)), self.route)


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def read_tasks(
    settings: DistillConfig,
    reading: ReadingConfig,
    source: Source,
    context: int,
    endpoint: str | None,
    processor: Processor | None = None,
) -> Iterator[Task]:
    """The prompts to distill on, tokenised and checked. Their images need a `processor`."""
    task_of = partial(
        Task.of, source=source, settings=settings, context=context, processor=processor
    )
    images = bool(processor and not processor.refusal)
    return read_as(
        task_of, settings.prompts, settings.limit, reading, endpoint=endpoint, images=images
    )


def token_bytes(target: Target, taps: tuple[int, ...], streamed: bool) -> int:
    """The disk space that one token of a training sample takes."""
    return 4 if streamed else 2 * (len(taps) + 1) * target.shape.hidden


def prepare(
    all_tasks: Iterator[Task],
    settings: DistillConfig,
    target: Target,
    route: Route,
    taps: tuple[int, ...],
    cache: Path | None,
    scratch: Path,
) -> Corpus:
    """Go through every prompt once, so that a bad record stops the run before the long work.

    Training samples go to the folder `cache`. Without one they are streamed.
    """
    missing_tokens = 0

    def traces_of(tasks: list[Task], temperature: float, *repeat: int) -> Path:
        prompts = [task.stored for task in tasks]
        name = digest(target.source.fingerprint, settings.max_tokens, temperature, prompts, *repeat)
        return route.store.root / "traces" / route.name / f"{name}.parquet"

    def shard_of(tasks: list[Task], temperature: float, *repeat: int) -> Shard:
        nonlocal missing_tokens
        longest, prompts = settings.max_tokens, [task.stored for task in tasks]
        name = (traces := traces_of(tasks, temperature, *repeat)).stem
        shard = Shard(
            size=len(prompts),
            sampling=Sampling(max_tokens=longest, temperature=temperature),
            prompts=scratch / f"{name}.json",
            traces=traces,
            samples=cache / f"{digest(name, taps)}.safetensors" if cache else None,
        )
        if shard.traces.exists():
            read_traces(shard.traces)  # a damaged file is named now, not from inside Ray
        elif shard.samples:
            shard.samples.unlink(missing_ok=True)  # of earlier, deleted traces
        if not shard.ready:
            write_text(shard.prompts, json.dumps(prompts))
            missing_tokens += sum(
                (len(task.prompt) + longest) * (1 + len(task.follow_ups)) ** 2 for task in tasks
            )
        return shard

    shards: list[Shard] = []
    extras: list[Shard] = []
    lowest, highest = 1.0, 0.0
    for tasks in cut(all_tasks, lambda own: traces_of(own, settings.temperature).exists()):
        keys = [split_key(task.prompt) for task in tasks]
        lowest, highest = min(lowest, *keys), max(highest, *keys)
        shards.append(shard_of(tasks, settings.temperature))
        for repeat in range(settings.extra_answers):
            # Not for a prompt that may be held out, whose score is for `temperature` alone.
            least = max(settings.held_out, lowest)
            if again := [Task(x.prompt) for x, key in zip(tasks, keys, strict=True) if key > least]:
                extras.append(shard_of(again, settings.extra_temperature, repeat))

    held_out_key = max(settings.held_out, lowest)  # a small file still gives one to score on
    if highest <= held_out_key or (settings.keep_answers and lowest > settings.held_out):
        raise UserError(
            f"{settings.prompts}: too few different prompts to train on some and score on others. "
            "Give more, or change distill.held_out."
        )
    missing_bytes = missing_tokens * token_bytes(target, taps, streamed=cache is None)
    prompts = sum(shard.size for shard in shards)
    return Corpus(route.route, shards + extras, prompts, taps, held_out_key, missing_bytes)
