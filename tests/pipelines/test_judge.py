from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.relaxed.settings import Setting
from draftloop.pipelines.answer_checks import Check
from draftloop.pipelines.judge import Labeller
from draftloop.pipelines.questions import answers_to
from draftloop.train.head import fit_head
from tests import tiny
from tests.relaxed import Reciting, questions_of, rule_of


def test_the_judge_learns_which_drafts_harm_the_answer_and_keeps_only_the_others(target):
    engine, drafter = Engine(target, EngineConfig()), Reciting(target, target.source.encode("ab7"))
    questions = questions_of(target, tiny.sentences(24), 10)
    labeller = Labeller(engine, drafter, Setting.parse("judge"), Check("tests.relaxed:no_seven"))
    labels = list(labeller.labels(questions[:16], most=6))
    assert len(labels) == 96 and 20 < sum(label.harmful for label in labels) < 45
    head, auc = fit_head(labels)
    assert auc > 0.9

    def written(threshold):
        rule = rule_of(target, f"judge:threshold={threshold}", head)
        return [r.answer_text()[1:] for _, r in answers_to(questions[16:], engine, drafter, rule)]

    assert all("7" in text for text in written(1))
    assert "".join(judged := written(0.4)).count("7") <= 1 and all("ab" in x for x in judged)


def test_the_routers_label_is_that_of_a_whole_step(target):
    engine, asked = Engine(target, EngineConfig()), questions_of(target, ["red owl"], 9)
    for rule, step, harmful in [
        ("router", "a7", {True}),
        ("router", "ab", {False}),
        ("judge", "a7", {True, False}),
    ]:
        drafter = Reciting(target, target.source.encode(step))
        setting = Setting.parse(f"{rule}:drafts=4")
        labels = Labeller(engine, drafter, setting, Check("tests.relaxed:no_seven")).labels(
            asked, 9
        )
        assert {label.harmful for label in labels} == harmful


def test_an_answer_that_was_cut_off_has_no_final_answer_to_label(target):
    engine, drafter = Engine(target, EngineConfig()), Reciting(target, target.source.encode("ab7"))
    labeller = Labeller(engine, drafter, Setting.parse("judge"), Check("text"))
    assert not list(labeller.labels(questions_of(target, ["red owl"], 9), 9))
