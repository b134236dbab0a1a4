"""The prompts on which relaxed rules are trained and gated, and the engine's answers to them."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from draftloop.cluster.logs import log
from draftloop.config import Config
from draftloop.data.prompt_files.records import BadRecord
from draftloop.data.prompts import Prompt, read_as
from draftloop.drafters.base import Drafter
from draftloop.engine.capacity import MOST_NODES, context_length
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.relaxed.base import RelaxedRule
from draftloop.engine.request import Request
from draftloop.errors import UserError
from draftloop.models.cache.pages import pages_for
from draftloop.models.target import Target
from draftloop.pipelines.answer_checks import Check


@dataclass(frozen=True)
class Question:
    prompt: Prompt
    tokens: list[int]
    sampling: Sampling

    @property
    def reference(self) -> str | None:
        return self.prompt.answer["content"] if self.prompt.answer else None

    @property
    def key(self) -> int:
        """The same for the same messages, in any file. It fits an int64."""
        spelled = json.dumps(self.prompt.messages, sort_keys=True, default=str)
        return int.from_bytes(hashlib.sha256(spelled.encode()).digest()[:8]) >> 1


def read_questions(config: Config, target: Target, check: Check | None = None) -> list[Question]:
    """The distinct prompts of `quality.prompts`, each with a reference if the `check` needs one."""
    settings, context = config.quality, context_length(target, config.engine)
    sampling = Sampling(max_tokens=settings.max_tokens, temperature=settings.temperature)

    def convert(prompt: Prompt) -> Question:
        tokens = replace(prompt, follow_ups=[]).encode(target.source, settings.max_tokens, context)
        question = Question(prompt, tokens, sampling)
        if check and not check.can_use(question.reference):
            raise BadRecord(
                f"--check {check.name} needs a reference answer with a {check.name} in it, "
                'as in {"question": "6 times 7?", "answer": "42"}'
            )
        return question

    where = settings.prompts, settings.limit, config.reading
    read = list(read_as(convert, *where, endpoint=config.storage.endpoint))
    distinct = {question.key: question for question in read}
    if repeats := len(read) - len(distinct):  # they would be counted as independent evidence
        log.warning("%s: %d repeated prompts are left out.", settings.prompts, repeats)
    return [replace(x, sampling=replace(sampling, seed=key)) for key, x in distinct.items()]


def answers_to(
    questions: Sequence[Question],
    engine: Engine,
    drafter: Drafter | None,
    rule: RelaxedRule | None = None,
) -> Iterator[tuple[Question, Request]]:
    """Answer in batches that leave each chain its room, and yield the answers as they finish."""
    asked = {
        engine.request(x.tokens, x.sampling, drafter, chat=True, rule=rule): x for x in questions
    }
    for request in engine.run(list(asked), _at_once(engine, asked, rule) if rule else None):
        if request.drafter_failed:  # it went on plain, and would speak well of any rule
            raise UserError("The drafter failed, so nothing can be measured with it. See above.")
        yield asked.pop(request), request


def _at_once(engine: Engine, requests: Iterable[Request], rule: RelaxedRule) -> int:
    """The largest batch with rows and KV pages for every chain.

    A chain with no room is dropped. That step is exact, and would hide what the rule costs.
    """
    longest = max((request.max_length for request in requests), default=0) + rule.most_nodes
    by_pages = engine.scheduler.pool.size // pages_for(longest)
    return max(1, min(engine.limits.max_requests, MOST_NODES // rule.most_nodes, by_pages))
