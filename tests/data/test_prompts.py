import csv
import gzip
import io
import json
import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftloop.config import ReadingConfig
from draftloop.data.prompt_files import json_files
from draftloop.data.prompt_files.records import MOST_CHARACTERS
from draftloop.data.prompts import read_as, read_prompts
from draftloop.errors import UserError
from tests.chat.habits import call, tool, turn
from tests.processes import ROOT

FORMATS = ROOT.parent / "shared/data/formats"


def contents(name, limit=None, **reading):
    found = read_prompts(str(name), limit, ReadingConfig(**reading))
    return [prompt.messages[-1]["content"] for prompt in found]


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
        (b"[" * 100_000, "nested over 100"),
        (b'{"prompt": "x", "y": ' + b"[" * 101 + b"]" * 101 + b"}", "nested over 100"),
        (b'{"prompt": "' + b"x" * MOST_CHARACTERS + b'"}', "characters"),
        (b"7", "expected an object"),
        (b'{"id": 1, "body": "x"}', "found id, body"),
        (b'{"prompt": 7}', "must be text"),
        (b'{"prompt": " "}', "not empty"),
        (b'{"prompt": "caf\xe9"}', "--encoding"),
        (b'{"messages": [{"role": "user"}]}', "role and content"),
        (b'{"messages": []}', "no turn"),
        (b'{"prompt": "\\ud800"}', "Unicode"),
        (b'{"prompt": "' + b"x" * 300 + b'"}', "context of 256"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_its_line_or_skipped_and_counted(
    target, tmp_path, caplog, line, cause
):
    path = tmp_path / "prompts.jsonl"
    fine = '{"prompt": "né"}\n'.encode()
    path.write_bytes(fine + b"\n" + line + b"\n" + fine)

    def read(**reading):
        encode = lambda prompt: prompt.encode(target.source, 8, 256)  # noqa: E731
        return list(read_as(encode, str(path), None, ReadingConfig(**reading)))

    with pytest.raises(UserError, match=f"prompts.jsonl, line 3: .*{cause}"):
        read()
    assert len(read(skip_bad=True)) == 2
    assert "line 3" in caplog.text
    assert "1 of 3 records" in caplog.text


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
    assert contents("acme/sums", split="test", column="input") == ["ctx"] * 2
    with pytest.raises(UserError, match="not a dataset"):
        contents("acme/absent")


LAYOUTS = {
    "plain": lambda text: {"id": "1", "prompt": text},
    "shouted": lambda text: {" PROMPT ": text},
    "alpaca": lambda text: {"instruction": text, "input": "", "output": "x"},
    "chat": lambda text: {"messages": [{"role": "user", "content": text}]},
    "parts": lambda text: {
        "messages": [{"role": "user", "content": [{"type": "text", "text": text}]}]
    },
    "batch": lambda text: {"custom_id": "1", "body": LAYOUTS["chat"](text)},
    "sharegpt": lambda text: {
        "conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "x"}]
    },
    "mt-bench": lambda text: {"turns": [text, "Again."]},
}


def as_table(rows, separator, title):
    out = io.StringIO(title, newline="")
    out.seek(len(title))
    writer = csv.writer(out, delimiter=separator, lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(x if isinstance(x, str) else json.dumps(x) for x in row.values())
        out.write("\n")
    return out.getvalue()


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    texts=st.lists(
        st.text("ab0 ,;|\t\n\"'{[\\é€", min_size=1).filter(str.strip)
        | st.sampled_from(["007", "NA", "null", "1e3", "prompt"]),
        min_size=1,
        max_size=5,
    ),
    layout=st.sampled_from(sorted(LAYOUTS)),
    suffix=st.sampled_from(["jsonl", "json", "csv", "TSV", "parquet", "txt"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    separator=st.sampled_from(",;\t|"),
    title=st.sampled_from(["", "Our prompts, March\n\n"]),
    zipped=st.booleans(),
)
def test_every_format_encoding_and_layout_reads_back(
    tmp_path_factory, texts, layout, suffix, encoding, newline, separator, title, zipped
):
    tabular = suffix in ("csv", "TSV")
    texts = [text.replace("\n", "") for text in texts] if suffix == "txt" else texts
    rows = [LAYOUTS["chat" if tabular and layout == "batch" else layout](x) for x in texts]
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
        content = buffer.getvalue()
    else:
        text = {
            "jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
            "json": json.dumps(rows, ensure_ascii=False, indent=1),
            "txt": "\n".join(texts),
        }.get(suffix) or as_table(rows, separator, title)
        content = text.replace("\n", newline).encode(encoding)
    path = tmp_path_factory.getbasetemp() / f"every.{suffix}{'.gz' * zipped}"
    path.write_bytes(gzip.compress(content) if zipped else content)
    assert contents(path) == texts


@pytest.mark.parametrize(
    ("name", "content", "cause", "reading", "expected"),
    [
        ("a.csv", b"id,text_a\n1,x", "--column", {"column": "Text_A"}, ["x"]),
        ("a.csv", b"x, y\nz", "--format text", {"format": "text"}, ["x, y", "z"]),
        ("a.tsv", b'id\tprompt\n1\t"x" y', "line 2.*unquoted", {"format": "unquoted"}, ['"x" y']),
        ("a.csv", b'id,prompt\n1,"x\ny"\n2,a,b', "line 4: 3 cells", {"skip_bad": True}, ["x\ny"]),
        ("a.csv", b"type,body\nquestion,x", "--column", {"column": "body"}, ["x"]),
        ("a.csv", b"Question\nid,prompt\n1,x", "--column", {"column": "prompt"}, ["x"]),
        ("a.csv", b"id,prompt,\n1,x,y\n2,z,", "line 2: 3 cells", {"skip_bad": True}, ["z"]),
        ("a.csv", b'id, prompt, n\n1, x\n2, "y, z", 3', "line 2", {"skip_bad": True}, ["y, z"]),
        ("a.log", b"x", "--format", {"format": "text"}, ["x"]),
        ("a.txt", "x".encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}, ["x"]),
        ("a.json", b'[\n"x",\n{"y": 1}]', "line 3.*found y", {"skip_bad": True}, ["x"]),
    ],
)
def test_a_refusal_names_the_flag_that_settles_it(
    tmp_path, name, content, cause, reading, expected
):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        contents(path)
    assert contents(path, **reading) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", b'["x", "y"'),
        ("a.json", b'["x", {"prompt": "y'),
        ("a.csv", b'prompt\n"x\ny'),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "x"}', mtime=0)[:-9]),
        ("a.parquet", b"PAR1"),
        ("a.jsonl", b'["x", "y"]\n["z"]'),
    ],
)
def test_a_file_that_was_cut_short_is_refused_even_when_skipping(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        contents(tmp_path / name, skip_bad=True)


@pytest.mark.parametrize(
    ("record", "texts"),
    [
        ({"prompt": "x", "tools": ["search"], "custom_id": "1", "body": {"a": 1}}, ["x"]),
        ({"body": {"instructions": "w", "input": "x"}}, ["w", "x"]),
        ({"instruction": "z", "system": "w", "history": [["x", "y"]]}, ["w", "x", "y", "z"]),
        ({"conversations": [{"from": x, "value": x} for x in ("human", "bot")]}, ["human"]),
    ],
)
def test_a_records_other_fields_take_their_places(tmp_path, record, texts):
    (path := tmp_path / "a.txt").write_text(json.dumps([record]))
    [prompt] = read_prompts(str(path))
    assert [turn["content"] for turn in prompt.messages] == texts


def test_folders_and_globs_are_read_in_order(tmp_path):
    (tmp_path / "b").mkdir()
    for name in "c.txt", "a.txt", "b/a.txt", ".hidden.txt", "notes.md", "b/README":
        (tmp_path / name).write_text(name)
    assert contents(tmp_path) == ["a.txt", "b/a.txt", "c.txt"]
    assert contents(tmp_path / "*.txt") == ["a.txt", "c.txt"]


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv"])
def test_a_file_is_never_held_whole(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(json_files, "_BLOCK", 7777)
    rows = [{"prompt": "é" * 20_000}] * 500
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    forms = {"json": f"[{','.join(lines)}]", "jsonl": "\n".join(lines)}
    (path := tmp_path / f"a.{suffix}").write_text(forms.get(suffix) or as_table(rows, ",", ""))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_prompts(str(path))) == 500
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(not FORMATS.exists(), reason="the shared sample files are absent")
@pytest.mark.parametrize(
    ("name", "records", "answers"),
    [
        ("alpaca.json", 17, 17),
        ("mt_bench.jsonl", 16, 0),
        ("openai_batch.jsonl", 2, 0),
        ("openai_chat.jsonl", 20, 20),
        ("openai_content_parts.jsonl", 1, 0),
        ("openai_tool_calls.jsonl", 6, 6),
        ("prompts.csv", 12, 0),
        ("sharegpt.json", 20, 20),
    ],
)
def test_real_files_are_read_whole(name, records, answers):
    found = list(read_prompts(str(FORMATS / name)))
    assert (len(found), sum(bool(prompt.answer) for prompt in found)) == (records, answers)
    for prompt in found:
        assert prompt.messages[-1]["role"] == "user"
        assert len(prompt.follow_ups) == (name == "mt_bench.jsonl")
        assert bool(prompt.tools) == ("tool" in name)
        assert prompt.left_out == ("parts" in name)


def record_of(folder, record, **reading):
    (path := folder / "a.jsonl").write_text(json.dumps(record))
    [prompt] = read_prompts(str(path), None, ReadingConfig(**reading))
    return prompt


@pytest.mark.parametrize(
    "record",
    [
        {"system": [{"type": "text", "text": "Be brief."}], "messages": [turn("user", "When?")]},
        {"system": "Be brief.", "messages": [turn("system", "Be brief."), turn("user", "When?")]},
        {"instructions": "Be brief.", "input": "When?"},
        {"request": {"instructions": "Be brief.", "input": [turn("user", "When?")]}},
        {"prompt": [turn("developer", "Be brief."), turn("user", "When?")]},
        {"system": "Be brief.", "query": "When?"},
    ],
)
def test_the_system_text_and_the_tools_are_kept_in_every_layout(tmp_path, record):
    record.get("request", record)["tools"] = json.dumps([tool()["function"]])
    prompt = record_of(tmp_path, record)
    assert prompt.messages == [turn("system", "Be brief."), turn("user", "When?")]
    assert (prompt.tools, prompt.left_out) == ([tool()], 0)


def test_a_system_field_is_kept_beside_another_system_turn(tmp_path):
    turns = [turn("system", "Use UTC."), turn("user", "When?")]
    prompt = record_of(tmp_path, {"system": "Be brief.", "messages": turns})
    assert prompt.messages == [turn("system", "Be brief."), *turns]


@pytest.mark.parametrize("column", ["log", "Log.input", "log.input"])
def test_a_column_reaches_into_an_object(tmp_path, column):
    record = {"text": "x", "log": {"input": [turn("user", "When?")], "tools": [tool()]}}
    prompt = record_of(tmp_path, record, column=column)
    assert (prompt.messages, prompt.tools) == ([turn("user", "When?")], [tool()])


def test_an_answer_that_is_stored_as_turns_keeps_its_reasoning(tmp_path):
    answer = turn("assistant", "Six.", reasoning_content="Easy.")
    record = {"prompt": [turn("user", "When?")], "completion": [answer]}
    assert record_of(tmp_path, record).answer == answer


@pytest.mark.parametrize("kind", ["parquet", "hub", "json column"])
def test_the_nulls_that_pad_a_table_are_dropped_and_those_of_json_are_not(
    tmp_path, monkeypatch, kind
):
    given = [{"port": "Arva"}, {"day": "Monday"} | ({"port": None} if "json" in kind else {})]
    rows = [
        {
            "messages": [turn("assistant", "", tool_calls=[call("c", **x)]), turn("tool", "noon")],
            "tools": [tool(key=next(iter(x)))],
        }
        for x in given
    ]
    table = pa.Table.from_pylist(rows)
    if kind == "json column":
        cells = pa.array([json.dumps(row["messages"]) for row in rows], pa.json_())
        table = table.set_column(0, "messages", cells)
    pq.write_table(table, name := str(tmp_path / "train.parquet"))
    if kind == "hub":
        load, name = datasets.load_dataset, "acme/tides"
        monkeypatch.setattr(
            datasets, "load_dataset", lambda _, *a, **k: load(str(tmp_path), *a, **k)
        )
    assert [{"messages": x.messages, "tools": x.tools} for x in read_prompts(name)] == rows
