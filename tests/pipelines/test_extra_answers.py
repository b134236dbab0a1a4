"""A training prompt may be answered again, at a temperature."""

import json
from collections import defaultdict
from dataclasses import replace

from draftloop.data.samples import split
from draftloop.data.traces import Trace, read_traces, split_key, write_traces
from draftloop.pipelines.corpus import Task, prepare
from draftloop.pipelines.generate import Answerer
from tests import tiny


def test_only_training_prompts_get_them_and_earlier_answers_are_reused(
    config, target, route, tmp_path
):
    def corpus_of(**changes):
        tasks = (Task(tiny.encode(target, text)) for text in tiny.sentences(8))
        settings = replace(config.distill, max_tokens=6, held_out=0.4, **changes)
        return prepare(tasks, settings, target, route, (1,), tmp_path, tmp_path)

    Answerer(lambda: (target, config.engine), corpus_of())({"shard": 0})
    corpus = corpus_of(extra_answers=2, extra_temperature=1.5)
    assert corpus.prompts == 8 and corpus.pending() == [1, 2]
    answerer, answers = Answerer(lambda: (target, config.engine), corpus), defaultdict(list)
    for at, shard in enumerate(corpus.shards):
        answerer({"shard": at})
        for trace in read_traces(shard.traces):
            answers[split_key(trace.prompt)].append(trace)
    found = {
        (key > corpus.held_out_key, *(json.loads(x.sampling)["temperature"] for x in traces))
        for key, traces in answers.items()
    }
    assert found == {(False, 0), (True, 0, 1.5, 1.5)}
    assert any(len({tuple(x.text) for x in traces}) == 3 for traces in answers.values())


def test_no_other_answer_to_a_validation_prompt_is_trained_on(tmp_path):
    traces = [Trace([prompt, x, x], 1, "{}", "default") for x in (7, 8) for prompt in range(5)]
    write_traces(tmp_path / "traces", traces)
    training, _ = split([tmp_path / "traces"], 0, validation=2)
    assert [x.text[0] for x in training] == [0, 1, 2, 3, 4, 2, 3, 4]
