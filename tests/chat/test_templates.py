import json
import random
import re

import pytest

from draftloop.chat.prompt import encode_answer, encode_chat
from draftloop.errors import RequestError
from tests.chat.habits import HABITS, SPECIAL, STYLES, UNFLAGGED, Words, call, template, tool, turn

ASKS = turn("user", "When?")
EXCHANGE = [
    turn("system", "Be brief."),
    ASKS,
    turn("assistant", "Looking.", tool_calls=[call("c1", port="Arva"), call("c2", port="Brin")]),
    turn("tool", "noon", tool_call_id="c1"),
    turn("tool", "dusk", tool_call_id="c2"),
]


def rendered(text, messages, tools=()):
    words = Words(template=text)
    return words.text(encode_chat(words, messages, tools))


def draw(chance, spelled):
    """A conversation, its tools, and the texts that must reach the prompt."""
    texts = []

    def text(hostile=True):
        control = spelled(chance.choice(SPECIAL + UNFLAGGED)) if hostile else ""
        texts.append(f"w{len(texts)}é{control}z")
        return texts[-1]

    def content():
        if chance.random() < 0.7:
            return text()
        return [{"type": kind, "text": text()} for kind in ("text", "input_text")]

    messages = []
    for _ in range(chance.randint(1, 5)):
        role = chance.choice(["system", "developer", "user", "user", "assistant", "assistant"])
        if role != "assistant":
            messages.append(turn(role, content()))
            continue
        ids = [f"call_{len(texts)}_{at}" for at in range(chance.randint(0, 3))]
        calls = [call(x, text(), **{text(): text()}) for x in ids]
        for function in (x["function"] for x in calls):
            function["arguments"] = json.dumps(function["arguments"])
        said = text(False) if not calls or chance.random() < 0.5 else None
        thought = text(False) if chance.random() < 0.5 else None
        messages.append(turn(role, said, tool_calls=calls, reasoning=thought))
        chance.shuffle(ids)
        messages += [turn("tool", content(), tool_call_id=x) for x in ids[chance.randint(0, 1) :]]
    described = (text() if chance.random() < 0.7 else None for _ in range(chance.randint(0, 2)))
    return messages, [tool(text(), description, text()) for description in described], texts


@pytest.mark.parametrize("style", STYLES)
def test_no_text_is_lost_and_none_becomes_a_control_token_whatever_the_habits(style):
    words, chance = Words(style), random.Random(style)
    for _ in range(20):
        habits = chance.sample(HABITS, chance.randint(0, 5))
        words.tokenizer.chat_template = template(*habits)
        for seed in (chance.random() for _ in range(4)):
            messages, tools, texts = draw(random.Random(seed), str)
            tokens = encode_chat(words, messages, tools)
            prompt = words.text(tokens)
            assert [text for text in texts if text not in prompt] == [], (habits, messages)
            harmless = encode_chat(words, *draw(random.Random(seed), lambda _: "x")[:2])
            assert words.controls(tokens) == words.controls(harmless), (habits, messages)


@pytest.mark.parametrize("style", STYLES)
def test_a_conversation_that_the_template_takes_has_the_tokens_of_transformers(style):
    words = Words(style, template("trims"))
    later = [turn("assistant", "<think>a</think> a", reasoning_content="So."), turn("system", "a")]
    later += [turn("user", " a<b [1] <table> harbour <|sta ", name="Ann"), ASKS]
    for messages, tools in ([ASKS], None), (EXCHANGE + later, [tool()]):
        assert encode_chat(words, messages, tools) == words.reference(messages, tools)


@pytest.mark.parametrize(
    ("habit", "roles"),
    [
        ("refuses system", "user assistant tool tool"),
        ("drops system when a tool ends", "user assistant tool tool"),
        ("one call", "system user assistant tool assistant tool"),
        ("first call only", "system user assistant tool assistant tool"),
        ("alternates", "system user assistant tool assistant tool"),
        ("drops text beside calls", "system user assistant assistant tool tool"),
        ("drops results", "system user assistant user user"),
        ("ids of nine", "system user assistant tool tool"),
        ("text arguments", "system user assistant tool tool"),
        ("parts", "system user assistant tool tool"),
        ("needs descriptions", "system user assistant tool tool"),
    ],
)
def test_a_habit_costs_only_the_rewrite_that_it_needs(habit, roles):
    prompt = rendered(template(habit), EXCHANGE, [tool(description=None)])
    assert re.findall(r"<\|start\|>(\w+) ", prompt) == roles.split()
    assert '(tide {"port": "Arva"})' in prompt
    assert "You can call" not in prompt


@pytest.mark.parametrize("habit", ["trims", "one call", "ids of nine", "no calls"])
def test_results_follow_the_order_of_their_calls_when_no_id_is_shown(habit):
    prompt = rendered(template(habit), [*EXCHANGE[:3], EXCHANGE[4], EXCHANGE[3]])
    assert prompt.index("noon") < prompt.index("dusk")


def test_results_keep_their_order_when_the_template_shows_their_ids():
    words = Words(template="{{ tools }}{% for m in messages %}{{ m | tojson }}{% endfor %}")
    messages = [*EXCHANGE[:3], EXCHANGE[4], EXCHANGE[3]]
    assert encode_chat(words, messages) == words.reference(messages)


def test_arguments_that_a_template_prints_bare_are_json():
    text = template().replace("c.function.arguments | tojson", "c.function.arguments")
    assert '(tide {"port": "Arva"})' in rendered(text, EXCHANGE)


def test_a_template_that_knows_reasoning_may_drop_only_that_of_earlier_questions():
    recent = "m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role')"
    words = Words(template=template().replace("if m.reasoning_content", f"if {recent}"))
    old, new = turn("assistant", "Soon.", reasoning_content="old"), {"reasoning_content": "new"}
    messages = [ASKS, old, ASKS, EXCHANGE[2] | new, *EXCHANGE[3:]]
    tokens = encode_chat(words, messages)
    assert tokens == words.reference(messages)
    assert re.findall("<think>(.*?)</think>", words.text(tokens)) == ["new"]


def test_current_reasoning_survives_a_template_that_cuts_think_tags():
    text = template("no reasoning").replace("m.content", "m.content.split('</think>')[-1]")
    messages = [ASKS, EXCHANGE[2] | {"reasoning": "Use the table."}, *EXCHANGE[3:]]
    assert "<|role|>Use the table.\n\nLooking.(tide" in rendered(text, messages)


def test_tools_go_to_the_template_that_is_named_for_them():
    named = {"default": template("no tools", "no calls"), "tool_use": "USE" + template()}
    words = Words(template=named)
    assert encode_chat(words, EXCHANGE, [tool()]) == words.reference(EXCHANGE, [tool()])
    assert '<tool_call>{"name": "tide"' in words.text(encode_chat(words, EXCHANGE))


def test_joined_turns_keep_who_spoke():
    messages = [turn("user", "Port.", name="Ann"), turn("user", "Starboard.", name="Bo")]
    assert "Ann: Port.\n\nBo: Starboard." in rendered(template("alternates"), messages)


def test_a_template_that_shows_only_the_last_turn_gets_a_transcript():
    prompt = rendered("{{ messages[-1].content }}", [ASKS, turn("assistant", "Six."), ASKS])
    assert prompt == "user: When?\n\nassistant: Six.\n\nuser: When?"


def test_a_template_that_needs_a_system_turn_gets_an_empty_one():
    text = "{{ raise_exception('no') if messages[0].role != 'system' else '' }}" + template()
    assert rendered(text, [ASKS]).startswith("<|start|>system <|role|><|stop|><|start|>user")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ raise_exception('not ' + messages[0].content) }}", "not a </s> b$"),
        ("{% if %}", "template cannot render"),
        ("Hello.", "leaves out text"),
        ("{{ (messages[0].content | string)[:20] }}", "leaves out text"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_cannot_show_the_text_is_named_in_a_refusal(text, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        rendered(text, [turn("user", "a </s> b")])
    assert "template" in str(refusal.value)
    assert refusal.value.field == "messages"


def test_the_number_of_renderings_does_not_grow_with_the_conversation(monkeypatch):
    words = Words(template=template("one call", "ids of nine", "refuses system"))
    encode_chat(words, [ASKS])
    render, sizes = words.tokenizer.apply_chat_template, []

    def counted(turns, *args, **options):
        sizes.append(len(turns))
        return render(turns, *args, **options)

    monkeypatch.setattr(words.tokenizer, "apply_chat_template", counted)
    encode_chat(words, EXCHANGE * 2)
    few = len(sizes)
    encode_chat(words, EXCHANGE * 100)
    assert len(sizes) == 2 * few < 30
    assert max(sizes) <= 2 * len(EXCHANGE * 100)


def test_a_kept_answer_has_its_reasoning_and_the_end_token_of_the_template():
    words = Words(template=template())
    words.end_tokens = set(words.tokenizer.convert_tokens_to_ids(SPECIAL[1:]))
    tokens = encode_answer(words, turn("assistant", "Six.", reasoning_content="Easy."))
    assert words.text(tokens) == "<think>\nEasy.\n</think>\n\nSix.<|stop|>"
