"""Download public data sets, and write the prompt files that the other benchmarks take.

    python benchmarks/data.py FOLDER

Train on `NAME.jsonl` and measure on `NAME_test.jsonl`. A file that exists is left as it is.
Each file keeps the licence of its source:

- `gsm8k` is GSM8K with its reference answers, and `math` holds its training questions alone
  (OpenAI; Cobbe et al., 2021; MIT).
- `sql` is Spider (Yale LILY; Yu et al., 2018; CC-BY-SA-4.0), with the questions as Spider-Syn
  copies them (Gan et al., 2021).
- `code` is MBPP (Google; Austin et al., 2021) as MBXP's function stubs (Amazon; Athiwaratkun et
  al., 2022; CC-BY-4.0), and HumanEval (OpenAI; Chen et al., 2021; MIT). A model that is trained
  on it has seen their test prompts.
- `chat` is databricks-dolly-15k (copyright 2023 Databricks, Inc., with passages by Wikipedia's
  contributors; CC-BY-SA-3.0). It comes from the copy in FedAgg, whose order decides the sample.
- `spec_bench` is Spec-Bench (Xia et al., 2024; Apache-2.0). Its questions come from other data
  sets, and include news and Wikipedia text that has its own terms.
- `mixed` holds the first 800 chat, 350 math, 100 SQL and 50 code training prompts.
"""

import argparse
import gzip
import json
import random
import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import httpx2

from draftloop.storage import write_text

GSM8K = "openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math"
SPIDER = "taoyds/spider/b7b5b8c890cd30e35427348bb9eb8c6d1350ca7c"
SPIDER_SYN = "ygan/Spider-Syn/0b996a57b7e329c14c300a8fb13661da128a9ddc"
MBXP = "amazon-science/mxeval/e09974f990eeaf0c0e8f2b5eaff4be66effb2c86"
HUMAN_EVAL = "openai/human-eval/6d43fb980f9fee3c892a914eda09951f772ad10d"
DOLLY = "ZeenathulNizreen/FedAgg/934cc97210e40ad02efd1589f5e4b13d7b8871bd"
SPEC_BENCH = "hemingkx/Spec-Bench/fd2c1cd7d2201ef71db4c5f4e455008f017967bf"

UNCHANGED = {
    "gsm8k": f"{GSM8K}/data/train.jsonl",
    "gsm8k_test": f"{GSM8K}/data/test.jsonl",
    "spec_bench": f"{SPEC_BENCH}/data/spec_bench/question.jsonl",
}
TRAIN_SIZES = {"chat": 7700, "math": 7173, "sql": 6609, "code": 938}
MIXED_SIZES = {"chat": 800, "math": 350, "sql": 100, "code": 50}
TEST_SIZE = 100
WORD_LIMIT = 200
EMAIL_OR_PORNOGRAPHY = re.compile(r"\w@\w+\.\w|porn", re.IGNORECASE)


@cache
def download(source: str) -> bytes:
    url = f"https://raw.githubusercontent.com/{source}"
    return httpx2.get(url, follow_redirects=True, timeout=60).raise_for_status().content


def records(jsonl: bytes) -> list[dict[str, Any]]:
    return [json.loads(line) for line in jsonl.splitlines()]


def shuffled(prompts: Iterable[str]) -> list[str]:
    """The distinct prompts, in an order that is the same every time."""
    distinct = list(dict.fromkeys(prompts))
    random.Random(0).shuffle(distinct)
    return distinct


def math() -> list[str]:
    rows = records(download(UNCHANGED["gsm8k"]))
    return shuffled(row["question"].strip().replace("\N{LINE SEPARATOR}", "\n") for row in rows)


def schema(database: dict[str, Any]) -> str:
    """One line for each table, as in `name(column, column)`, without SQLite's own tables."""
    columns = database["column_names_original"]
    return "\n".join(
        f"{table}({', '.join(column for owner, column in columns if owner == index)})"
        for index, table in enumerate(database["table_names_original"])
        if not table.startswith("sqlite_")
    )


def sql() -> list[str]:
    databases = json.loads(download(f"{SPIDER}/evaluation_examples/examples/tables.json"))
    schemas = {database["db_id"]: schema(database) for database in databases}
    prompts = shuffled(
        f"Given these tables:\n{schemas[row['db_id']]}\n\n"
        f"Write an SQL query that answers this question: {row['SpiderQuestion'].strip()}"
        for row in json.loads(download(f"{SPIDER_SYN}/Spider-Syn/train_spider.json"))
    )
    return [prompt for prompt in prompts if len(prompt.split()) < WORD_LIMIT]


def code() -> list[str]:
    mbpp = records(download(f"{MBXP}/data/mbxp/mbpp_release_v1.jsonl"))
    human_eval = records(gzip.decompress(download(f"{HUMAN_EVAL}/data/HumanEval.jsonl.gz")))
    # The documented figures use the order of a shuffle with 2,780 more entries between the two.
    rows = [*mbpp, *[None] * 2780, *human_eval]
    random.Random(0).shuffle(rows)
    stubs = dict.fromkeys(row["prompt"].strip() for row in rows if row)
    return [f"Complete this Python function.\n\n```python\n{stub}\n```" for stub in stubs]


def chat() -> list[str]:
    parts = (download(f"{DOLLY}/data/10/local_training_{part}.json") for part in range(10))
    rows = (row for part in parts for row in json.loads(part))
    prompts = (f"{row['instruction'].strip()}\n\n{row['context'].strip()}".strip() for row in rows)
    return shuffled(
        prompt
        for prompt in prompts
        if 3 <= len(prompt.split()) < WORD_LIMIT and not EMAIL_OR_PORNOGRAPHY.search(prompt)
    )


PROMPT_SETS = {"chat": chat, "math": math, "sql": sql, "code": code}


def prompt_lines(name: str, start: int, count: int) -> str:
    prompts = PROMPT_SETS[name]()[start : start + count]
    return "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in prompts)


def files() -> dict[str, Callable[[], str]]:
    """Each file's name, with a function that downloads its sources and returns its text."""
    texts: dict[str, Callable[[], str]] = {}
    for name, source in UNCHANGED.items():
        texts[name] = partial(lambda source: download(source).decode(), source)
    for name, size in TRAIN_SIZES.items():
        texts[name] = partial(prompt_lines, name, 0, size)
        texts[f"{name}_test"] = partial(prompt_lines, name, size, TEST_SIZE)
    texts["mixed"] = lambda: "".join(prompt_lines(name, 0, n) for name, n in MIXED_SIZES.items())
    return texts


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where to write the files")
    folder = parser.parse_args(arguments).folder
    for name, text in files().items():
        path = folder / f"{name}.jsonl"
        if not path.exists():
            write_text(path, text())
            print(f"Wrote {path}")


if __name__ == "__main__":
    main()
