import json

import datasets
import pytest

from draftloop.data.prompts import read_prompts
from draftloop.errors import UserError


def contents(name, limit=None):
    return [prompt.messages[-1]["content"] for prompt in read_prompts(str(name), limit)]


def test_text_is_read_exactly_as_written(tmp_path):
    texts = ["007", "2024-01-01", "naïve \u2028 你好 \x85 🦉", "two\nlines", "à"]
    lines = [json.dumps({"prompt": text}, ensure_ascii=False) for text in texts]
    path = tmp_path / "my [1] prompts.jsonl"
    path.write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    assert contents(path) == texts
    assert contents(path, limit=2) == texts[:2]


def test_a_conversation_keeps_its_turns_but_not_its_last_answer(tmp_path):
    turns = [{"role": role, "content": "x"} for role in ("system", "user", "assistant")]
    path = tmp_path / "chat.jsonl"
    path.write_text(json.dumps({"messages": turns}))
    assert [prompt.messages for prompt in read_prompts(str(path))] == [turns[:2]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b'"bare"', "expected an object"),
        (b'{"id": 1, "body": "x"}', "found id, body"),
        (b'{"prompt": 7}', "must be text"),
        (b'{"prompt": " "}', "not empty"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"messages": [{"role": "user"}]}', "role and content"),
        (b'{"messages": []}', "no turn"),
        (b'{"prompt": "\\ud800"}', "Unicode"),
        (b'{"prompt": "' + b"x" * 300 + b'"}', "context of 256"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_its_line(target, tmp_path, line, cause):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(b'{"prompt": "fine"}\n\n' + line + b"\n")
    with pytest.raises(UserError, match=f"prompts.jsonl, line 3: .*{cause}"):
        [prompt.encode(target.source, 8, 256) for prompt in read_prompts(str(path))]


@pytest.mark.parametrize("content", ["", "\n \n"])
def test_an_empty_file_is_refused(tmp_path, content):
    (tmp_path / "empty.jsonl").write_text(content)
    with pytest.raises(UserError, match="holds no prompts"):
        contents(tmp_path / "empty.jsonl")


@pytest.mark.parametrize("name", ["missing.jsonl", "data/missing.jsonl", "/no/such/file"])
def test_a_missing_file_is_not_taken_for_a_dataset(name):
    with pytest.raises(UserError, match=r"no such file\.$"):
        contents(name)


def test_a_hub_dataset_is_streamed_from_its_training_split(tmp_path, monkeypatch):
    """The real loader reads a dataset repository, found on disk in place of the hub."""
    repository = tmp_path / "sums"
    repository.mkdir()
    for split, count in (("train", 5), ("test", 2)):
        rows = {"instruction": [f"{split} {n}" for n in range(count)], "input": ["ctx"] * count}
        datasets.Dataset.from_dict(rows).to_parquet(repository / f"{split}.parquet")
    load = datasets.load_dataset
    folders = {"acme/sums": str(repository)}
    monkeypatch.setattr(datasets, "load_dataset", lambda n, *a, **k: load(folders[n], *a, **k))
    assert contents("acme/sums", limit=2) == ["train 0\n\nctx", "train 1\n\nctx"]
    with pytest.raises(UserError, match="not a dataset"):
        contents("acme/absent")
