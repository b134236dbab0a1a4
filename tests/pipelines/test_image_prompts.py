"""Prompt files with images, on their way to traces, samples and `bench`."""

import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from draftloop.bench.run import bench
from draftloop.config import DistillConfig, ReadingConfig
from draftloop.data.prompts import read_prompts
from draftloop.data.samples import Samples, split
from draftloop.data.traces import read_traces
from draftloop.errors import UserError
from draftloop.models.vision.encoder import Encoder
from draftloop.models.vision.prompts import images_of
from draftloop.pipelines.corpus import prepare, read_tasks
from draftloop.pipelines.generate import Answerer
from draftloop.registry.resolve import open_target
from tests.vision import asking, picture, saved, url

FILE = saved(picture(0))
LAYOUTS = {
    "parts": {"messages": [asking(FILE, "What?")]},
    "a field": {"question": "What?", "image": url(FILE)},
    "LLaVA": {"conversations": [{"from": "human", "value": "<image>\nWhat?"}], "image": url(FILE)},
    "TRL": {
        "messages": [{"role": "user", "content": [{"type": "image", "index": 0}, "What?"]}],
        "images": [url(FILE)],
    },
}


@pytest.fixture
def config(config, vision_folders):
    return replace(config, target=str(vision_folders("idefics3")))


def written(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def tasks_of(target, settings):
    return read_tasks(settings, ReadingConfig(), target.source, 512, None, target.processor)


def test_each_layout_gives_the_same_turn(tmp_path):
    found = read_prompts(written(tmp_path / "a.jsonl", LAYOUTS.values()), images=True)
    assert [prompt.messages for prompt in found] == [[asking(FILE, "What?")]] * len(LAYOUTS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_image_that_is_left_out_is_warned_of(tmp_path, caplog, layout):
    list(read_prompts(written(tmp_path / "a.jsonl", [LAYOUTS[layout]])))
    assert "such as images are left out" in caplog.text


@pytest.mark.parametrize("images", [False, True])
def test_a_field_that_only_has_an_images_name_is_ignored(tmp_path, images):
    records = [{"prompt": "Fix it.", "image": "python:3.11"}, {"prompt": "Fix it.", "images": 3}]
    found = read_prompts(written(tmp_path / "a.jsonl", records), images=images)
    plain = [{"role": "user", "content": "Fix it."}]
    assert [(prompt.messages, prompt.left_out) for prompt in found] == [(plain, 0)] * 2


def test_a_datasets_image_column_is_read(config, tmp_path):
    rows = [{"question": "What?", "image": {"bytes": FILE, "path": "a.png"}}]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    [task] = tasks_of(open_target(config)[0], DistillConfig(prompts=str(path)))
    assert [image.file for image in images_of(task.prompt)] == [FILE]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"question": "What?", "image": "a.png"}, "no URL or path is read"),
        ({"question": "<image> or <image>?", "image": url(FILE)}, "places for 2"),
        ({"messages": [asking(FILE[:900])]}, "damaged"),
    ],
)
def test_a_bad_image_is_named_by_its_line(config, tmp_path, record, cause):
    settings = DistillConfig(prompts=written(tmp_path / "a.jsonl", [LAYOUTS["parts"], record]))
    with pytest.raises(UserError, match=f"line 2.*{cause}"):
        list(tasks_of(open_target(config)[0], settings))


def test_a_picture_falls_on_one_side_and_its_samples_can_be_made_again(config, tmp_path):
    records = [{"turns": ["What?", "Why?"], "image": url(picture(seed))} for seed in range(6)]
    prompts = written(tmp_path / "a.jsonl", records)
    settings, (target, route) = DistillConfig(prompts=prompts, max_tokens=6), open_target(config)
    corpus = prepare(tasks_of(target, settings), settings, target, route, (1,), tmp_path, tmp_path)
    [shard], made = corpus.shards, []
    for _ in range(2):  # from the prompts, and then from the traces
        shard.samples.unlink(missing_ok=True)
        Answerer(lambda: (target, config.engine), corpus)({"shard": 0})
        made.append(list(Samples([(shard.samples, row) for row in range(12)])))
    assert all(torch.equal(a.taps, b.taps) for a, b in zip(*made, strict=True))
    sides = [
        {images_of(trace.text) for trace in side}
        for side in split([shard.traces], corpus.held_out_key)
    ]
    assert all(sides) and sides[0].isdisjoint(sides[1])
    assert len(read_traces(shard.traces)) == 2 * sum(map(len, sides)) == 12


def test_bench_shows_the_model_each_picture(config, tmp_path, monkeypatch):
    shown, spans = set(), Encoder.spans
    monkeypatch.setattr(Encoder, "spans", lambda *x: shown.add(images_of(x[1])) or spans(*x))
    records = [{"messages": [asking(picture(seed), "What?")]} for seed in range(2)]
    settings = {"prompts": written(tmp_path / "a.jsonl", records), "max_tokens": 8, "repeats": 1}
    rows = bench(replace(config, bench=replace(config.bench, drafters=["lookup"], **settings)))
    assert len(shown) == 2 and rows[1].identical == 1
