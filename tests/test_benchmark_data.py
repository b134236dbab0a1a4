"""`benchmarks/data.py`, on tiny sources that a model wrote in the layouts of the real ones."""

import gzip
import importlib.util
import json
from pathlib import Path

import pytest

SETS = ("chat", "math", "sql", "code")
SHOP = {
    "db_id": "shop",
    "table_names_original": ["item", "sqlite_sequence", "sale"],
    "column_names_original": [[-1, "*"], [0, "id"], [0, "price"], [1, "seq"], [2, "item_id"]],
}
SUMS = ["One and one?", "Two and two?", "One and one?", "Take three.\u2028Double it."]
QUESTIONS = ["Count items.", "Count sales. ", "Count items.", "List prices.", "word " * 200]
CHATS = [
    ("Name a blue fruit. ", ""),
    ("Name a blue fruit.", ""),
    ("Where is the café?", " It is by the mill. "),
    ("Why do kites fly?", ""),
    ("Too short", ""),
    ("Shorten this.", "word " * 200),
    ("Write to nobody@example.com today.", ""),
]


def jsonl(field, values):
    return "".join(json.dumps({field: value}) + "\n" for value in values).encode()


SOURCES = {
    "train.jsonl": jsonl("question", SUMS),
    "test.jsonl": b'{"question": "Four and four?", "answer": "#### 8"}\n',
    "question.jsonl": jsonl("turns", [["Describe a pond."]]),
    "tables.json": json.dumps([SHOP]).encode(),
    "train_spider.json": json.dumps(
        [{"db_id": "shop", "SpiderQuestion": question} for question in QUESTIONS]
    ).encode(),
    "mbpp_release_v1.jsonl": jsonl("prompt", ["def a():\n", "def b():\n"]),
    "HumanEval.jsonl.gz": gzip.compress(jsonl("prompt", ["\ndef c():\n", "def a():"])),
} | {
    f"local_training_{part}.json": json.dumps(
        [{"instruction": asked, "context": context} for asked, context in CHATS[part::10]]
    ).encode()
    for part in range(10)
}


@pytest.fixture
def script():
    path = Path(__file__).parents[1] / "benchmarks/data.py"
    spec = importlib.util.spec_from_file_location("benchmark_data", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.download = lambda source: SOURCES[source.rpartition("/")[2]]
    module.TRAIN_SIZES = dict.fromkeys(SETS, 2)
    module.MIXED_SIZES = dict.fromkeys(SETS, 1)
    return module


@pytest.fixture
def folder(script, tmp_path):
    script.main([str(tmp_path / "prompts")])
    return tmp_path / "prompts"


def prompts(folder, name):
    lines = (folder / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line)["prompt"] for line in lines]


def test_sources_become_distinct_and_filtered_prompts(folder):
    found = {name: sorted(prompts(folder, name) + prompts(folder, f"{name}_test")) for name in SETS}
    ask = (
        "Given these tables:\nitem(id, price)\nsale(item_id)\n\n"
        "Write an SQL query that answers this question: "
    )
    assert found == {
        "chat": [
            "Name a blue fruit.",
            "Where is the café?\n\nIt is by the mill.",
            "Why do kites fly?",
        ],
        "math": ["One and one?", "Take three.\nDouble it.", "Two and two?"],
        "sql": [ask + "Count items.", ask + "Count sales.", ask + "List prices."],
        "code": [f"Complete this Python function.\n\n```python\ndef {f}():\n```" for f in "abc"],
    }


@pytest.mark.parametrize("name", SETS)
def test_training_and_test_prompts_are_disjoint(folder, name):
    training, test = prompts(folder, name), prompts(folder, f"{name}_test")
    assert (len(training), len(test)) == (2, 1)
    assert set(training).isdisjoint(test)


def test_mixed_holds_the_first_training_prompts_of_each_set(folder):
    assert prompts(folder, "mixed") == [prompts(folder, name)[0] for name in SETS]


def test_gsm8k_and_spec_bench_are_unchanged(folder):
    assert (folder / "gsm8k.jsonl").read_bytes() == SOURCES["train.jsonl"]
    assert (folder / "gsm8k_test.jsonl").read_bytes() == SOURCES["test.jsonl"]
    assert (folder / "spec_bench.jsonl").read_bytes() == SOURCES["question.jsonl"]


def test_files_that_exist_are_kept_and_need_no_download(script, folder):
    (folder / "math.jsonl").write_text("mine")
    script.download = pytest.fail
    script.main([str(folder)])
    assert (folder / "math.jsonl").read_text() == "mine"
