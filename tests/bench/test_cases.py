import json

from tests.bench.test_figures import by_category

MT_BENCH = "writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"
OTHERS = "translation", "summarization", "qa", "math_reasoning", "rag"


def test_a_file_with_spec_benchs_categories_is_reported_in_its_six(tmp_path):
    names = [name for name in MT_BENCH + OTHERS for _ in range(10)]
    records = [
        {"question_id": at, "category": name, "turns": [f"Question {at}?"]}
        for at, name in enumerate(names)
    ]
    (path := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, records)))
    cases = by_category(path, 8)
    assert (len(cases), {case.category for case in cases}) == (48, {"mt_bench", *OTHERS})
    assert [x.prompt.category for x in cases if x.category == "mt_bench"] == list(MT_BENCH)
