"""The work of answering one prompt of a distillation."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from draftloop.chat.messages import Turn
from draftloop.chat.prompt import encode_answer, encode_chat
from draftloop.config import DistillConfig
from draftloop.data.prompt_files.records import BadRecord
from draftloop.data.prompts import Prompt
from draftloop.data.recorder import answer, reread
from draftloop.data.traces import split_key
from draftloop.drafters.base import Sample
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.models.source import Source


@dataclass(frozen=True)
class Task:
    prompt: list[int]
    kept: list[int] = field(default_factory=list)  # the file's answer, in place of the target's
    follow_ups: list[str] = field(default_factory=list)
    messages: list[Turn] = field(default_factory=list)  # these two only for follow-ups
    tools: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, record: Prompt, source: Source, settings: DistillConfig, context: int) -> Self:
        prompt = record.encode(source, settings.max_tokens, context)
        if settings.keep_answers and record.answer is None:
            raise BadRecord("it has no answer for --keep-answers to keep")
        # A score must say how well the target's own answers are drafted, so it writes those.
        if settings.keep_answers and record.answer and split_key(prompt) > settings.held_out:
            return cls(prompt, encode_answer(source, record.answer)[: settings.max_tokens])
        if record.follow_ups:
            return cls(prompt, [], record.follow_ups, record.messages, record.tools)
        return cls(prompt)

    @property
    def stored(self) -> Any:
        """The task as JSON. Stored answers are found by its hash, so a plain one is just tokens."""
        return asdict(self) if self.kept or self.follow_ups else self.prompt

    @classmethod
    def load(cls, stored: Any) -> Self:
        return cls(**stored) if isinstance(stored, dict) else cls(stored)

    def followed(self, sample: Sample, source: Source) -> Self:
        said = [t for t in sample.text[sample.prompt_length :] if t not in source.end_tokens]
        question, *later = self.follow_ups
        messages = [
            *self.messages,
            {"role": "assistant", "content": source.decode(said)},
            {"role": "user", "content": question},
        ]
        prompt = encode_chat(source, messages, self.tools)
        return replace(self, prompt=prompt, follow_ups=later, messages=messages)


def perform(
    tasks: Sequence[Task], engine: Engine, sampling: Sampling, taps: Sequence[int]
) -> list[Sample]:
    """Return a sample for each task in order, and then for each round of follow-ups."""
    asked = [at for at, task in enumerate(tasks) if not task.kept]
    answers = answer(engine, (tasks[at].prompt for at in asked), sampling, taps)
    found = {asked[index]: sample for index, sample in answers}
    samples = [
        found.get(at) or reread(engine, task.prompt + task.kept, len(task.prompt), taps)
        for at, task in enumerate(tasks)
    ]
    source, room = engine.target.source, engine.context - (sampling.max_tokens or 1)
    later = [t.followed(x, source) for t, x in zip(tasks, samples, strict=True) if t.follow_ups]
    # An answer can take a few more tokens when it is read back as text.
    later = [task for task in later if len(task.prompt) <= room]
    return samples + (perform(later, engine, sampling, taps) if later else [])
