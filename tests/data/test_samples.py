import os

import pytest
import torch

from draftloop.data.hidden_states import hidden_states
from draftloop.data.recorder import reread
from draftloop.data.samples import holds_samples, split, trim_cache, write_samples
from draftloop.data.traces import Trace, split_key, write_traces
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine


def same(a, b):
    tensors = torch.equal(a.taps, b.taps) and torch.equal(a.hidden, b.hidden)
    return tensors and (a.text, a.prompt_length) == (b.text, b.prompt_length)


def test_a_samples_hidden_states_give_its_answer(target, samples):
    sample = samples[0]
    drawn = target.head(sample.hidden.float()).argmax(1)
    answer = torch.tensor(sample.text[sample.prompt_length :])
    assert (drawn == answer).float().mean() > 0.9  # bfloat16 may flip a near tie


def test_a_sample_rebuilt_from_its_trace_is_the_one_recorded(target, samples):
    engine = Engine(target, EngineConfig(prefill_rows=9))
    taps = Eagle3.taps_for(target.shape, Eagle3.Config())
    rebuilt = reread(engine, [(x.text, x.prompt_length) for x in samples[:4]], taps)
    assert all(same(a, b) for a, b in zip(samples[:4], rebuilt, strict=True))


def test_hidden_states_are_recomputed_for_many_texts_in_one_pass(target, samples, monkeypatch):
    passes, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: passes.append(1) or step(engine))
    taps = Eagle3.taps_for(target.shape, Eagle3.Config())
    states = hidden_states(target, EngineConfig(prefill_rows=4096), None, taps)
    rebuilt = states.samples((x.text, x.prompt_length) for x in samples[:12])
    assert all(same(a, b) for a, b in zip(samples[:12], rebuilt, strict=True))
    assert len(passes) == 1


def test_a_reader_that_stops_early_leaves_the_engine_idle(target, samples):
    engine = Engine(target, EngineConfig(prefill_rows=64))
    rebuilt = reread(engine, [(x.text, x.prompt_length) for x in samples[:12]], (2,))
    next(rebuilt)
    assert engine.busy
    rebuilt.close()
    assert not engine.busy


@pytest.fixture
def files(samples, tmp_path):
    traces, cached = tmp_path / "a.parquet", tmp_path / "a.safetensors"
    write_traces(traces, [Trace(x.text, x.prompt_length, "{}", "default") for x in samples])
    write_samples(cached, samples)
    return traces, cached


def test_the_split_loses_nothing_and_goes_by_the_prompt(samples, files):
    training, held_out = (x.stored(dict([files])) for x in split(files[:1], 0.25))
    low = [split_key(x.text[: x.prompt_length]) <= 0.25 for x in samples]
    assert 0 < sum(low) < len(low) / 2
    for stored, wanted in ((training, False), (held_out, True)):
        expected = [x for x, is_low in zip(samples, low, strict=True) if is_low == wanted]
        if wanted:
            expected.sort(key=lambda x: split_key(x.text[: x.prompt_length]))
        assert all(same(a, b) for a, b in zip(stored, expected, strict=True))


def test_a_truncated_file_counts_as_missing(files):
    assert holds_samples(files[1])
    files[1].write_bytes(files[1].read_bytes()[:-1])
    assert not holds_samples(files[1])


def test_the_cache_drops_its_oldest_files(tmp_path):
    for age, name in enumerate("bca"):
        (tmp_path / f"{name}.safetensors").write_bytes(bytes(10))
        os.utime(tmp_path / f"{name}.safetensors", (100 - age, 100 - age))
    trim_cache(tmp_path, 25)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["b", "c"]
