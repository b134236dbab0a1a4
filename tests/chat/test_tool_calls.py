"""An answer is read into the same thinking, text and calls, however its text is cut."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftloop.chat.answers import AnswerFormat, AnswerReader
from draftloop.chat.parts import joined, text_of
from draftloop.chat.thinking import place_after
from draftloop.chat.tool_calls import Callables, CallReader
from tests.chat.habits import Words

CALL = '{"name": "f", "arguments": {"a": 1}}'
TAGGED = f"<tool_call>{CALL}</tool_call>"
OTHER = '<tool_call>{"name": "other", "arguments": {}}</tool_call>'
XML = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
TYPES = {"a": {"type": "integer"}, "text": {"type": "string"}, "flag": {"type": "boolean"}}
WHOLE = Callables({"f": {"properties": TYPES}})
TOOLS = replace(WHOLE, streamed=True)
SIZES = (*range(1, 13), 999)


def reader(prompt="", tools=TOOLS):
    return AnswerReader(place_after(prompt), CallReader(tools))


def read(text, size, reading=None):
    """The thinking, the text, and each call's arguments."""
    reading, starts = reading or reader(), range(0, len(text), size)
    parts = joined(
        part for at in starts for part in reading.push(text[at : at + size], at == starts[-1])
    )
    calls = [part for part in parts if part.call]
    assert [(x.call.number, x.call.name) for x in calls] == [(n, "f") for n in range(len(calls))]
    return text_of(parts, "thinking"), text_of(parts, "text"), [part.text for part in calls]


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n{TAGGED}", "Let me see.", 2),
        (f"{TAGGED}\nOne moment.", "\nOne moment.", 1),
        (f"The tag is <tool_call>, so: {TAGGED}", "The tag is <tool_call>, so:", 1),
        (f"{OTHER}\n{TAGGED}", OTHER, 1),
        (f"[note] {TAGGED}", "[note]", 1),
        (f"<tool_call>{CALL}", "", 1),
        ('<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", 1),
        (CALL.replace("arguments", "parameters"), "", 1),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}', "", 1),
        (f" [{CALL}, {CALL}]", "", 2),
        (f"{CALL}; {CALL}", "", 2),
        ('[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]f[ARGS]{"a": 1}', "", 2),
        ('Well. [TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', "Well.", 1),
        ('[TOOL_CALLS]f{"a": 1}', "", 1),
        (f"Well.[TOOL_CALLS] [{CALL}]", "Well.", 1),
        (f"<|tool_call|>[{CALL}, {CALL}]<|/tool_call|>", "", 2),
        (f"Well.\n\n{XML}\n{XML}", "Well.", 2),
        ("a <tool b <tool_ ", None, 0),
        ('{"name": "other", "arguments": {}}', None, 0),
        ('{"name": "f", "age": 3}', None, 0),
        (XML.replace("=f", "=other"), None, 0),
        (f"Send {CALL}", None, 0),
        ('f {"a": 1}', None, 0),
        ("[1, 2]", None, 0),
        ("[]", None, 0),
    ],
)
def test_calls_are_read_in_each_models_format_however_the_text_is_cut(text, content, count):
    expected = "", text if content is None else content, ['{"a": 1}'] * count
    assert read(text, 999, reader(tools=WHOLE)) == expected
    for size in SIZES:
        assert read(text, size) == expected


@pytest.mark.parametrize(
    ("prompt", "text", "thought", "content", "count"),
    [
        ("", f"<think>Perhaps {TAGGED}?</think>\n\n{TAGGED}", f"Perhaps {TAGGED}?", "", 1),
        ("", f"\n<think>\nSo.\n\nThus.\n</think>\n{CALL}", "So.\n\nThus.", "", 1),
        ("", '[THINK]So.[/THINK][TOOL_CALLS]f[ARGS]{"a": 1}', "So.", "", 1),
        ("", f"<think>Perhaps {TAGGED}</think> No.", f"Perhaps {TAGGED}", " No.", 0),
        ("", f"<think>Perhaps {TAGGED}</thi", f"Perhaps {TAGGED}</thi", "", 0),
        ("", "Write <think>a</think>.", "", "Write <think>a</think>.", 0),
        ("", " <thin", "", " <thin", 0),
        ("<assistant><think>\n", f"Not {TAGGED}.</think>\n\nNo.", f"Not {TAGGED}.", "No.", 0),
        ("<think>\n\n</think>\n\n", "<think>a", "", "<think>a", 0),
    ],
)
def test_thinking_is_only_at_the_start_and_holds_no_call(prompt, text, thought, content, count):
    for size in SIZES:
        assert read(text, size, reader(prompt)) == (thought, content, ['{"a": 1}'] * count)


@pytest.mark.parametrize(
    ("begun", "kind", "passed"),
    [
        ("<think>{ <tool_call> a", "thinking", "{ <tool_call> a"),
        ('<tool_call>\n{"name": "f", "arguments": {"text": "hi', "call", '{"text": "hi'),
        ('{"name": "f", "parameters": {"text": "hi', "call", '{"text": "hi'),
        ('[TOOL_CALLS]f[ARGS]{"text": "hi', "call", '{"text": "hi'),
        ('<tool_call>\n<function=f>\n<parameter=text>\n"hi\n</par', "call", '{"text": "\\"hi'),
    ],
)
def test_thinking_and_arguments_are_passed_on_as_they_are_written(begun, kind, passed):
    assert [part[:2] for part in reader().push(begun, finished=False)] == [(kind, passed)]


@pytest.mark.parametrize(
    "text", [f"<tool_call>{CALL[:-3]}", '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}']
)
def test_a_faulty_call_is_text_unless_it_is_streamed(text):
    assert read(text, 999, whole := reader(tools=WHOLE)) == ("", text, [])
    assert not whole.broken
    for size in SIZES:
        assert (read(text, size, streamed := reader())[1], len(streamed.broken)) == ("", 1)


HEAD, STRING = '<tool_call>{"name": "f", "arguments": ', "<tool_call><function=f><parameter=text>"


@pytest.mark.parametrize(
    ("faulty", "arguments", "left"),
    [
        (XML.replace("</function>\n", ""), '{"a": 1', ""),
        (f"{STRING}hi</function></tool_call>", '{"text": "hi', ""),
        (f"{STRING}hi</tool_call>", '{"text": "hi', ""),
        ("<function=f><parameter=a> takes a number.", "{", " takes a number."),
        (HEAD + '{"a": 1,}}</tool_call>', '{"a": 1,}', ""),
        (HEAD + '{"a": [1</tool_call>', '{"a": [1', ""),
        (HEAD + '{"text": "hi}}</tool_call>', '{"text": "hi}}', ""),
        (HEAD + '{"text": "hi\nOr not.', '{"text": "hi', "\nOr not."),
        ('[TOOL_CALLS]f[ARGS]{"a": 1, or so.', '{"a": 1, ', "or so."),
    ],
)
def test_a_stream_reads_on_behind_a_malformed_call(faulty, arguments, left):
    for size in SIZES:
        assert read(f"{faulty} Done.", size) == ("", f"{left} Done.", [arguments])
        for sound in TAGGED, XML:
            found = read(f"{faulty}{sound} Done.", size, reading := reader())
            assert found == ("", f"{left} Done.", [arguments, '{"a": 1}'])
            assert [call.number for call in reading.broken] == [0]


def test_a_functions_tag_in_a_sentence_is_text_and_does_not_hold_the_stream_up():
    text = "You write <function=f> and then the rest of my answer."
    assert text_of(reader().push(text, finished=False), "text") == text
    for size in SIZES:
        assert read(text, size) == ("", text, [])


def test_a_sound_call_may_have_a_closing_tag_in_a_string():
    arguments = '{"text": "a </tool_call> b"}'
    for size in SIZES:
        for text in f"{HEAD}{arguments}}}", f"{STRING}a </tool_call> b</parameter></function>":
            assert read(text, size) == ("", "", [arguments])


FRAGMENTS = [CALL, CALL[:-1], CALL[:-4], OTHER, XML, XML[:-25], "<tool_call>", "</tool_call>"]
FRAGMENTS += ["[TOOL_CALLS]", "f[ARGS]", "<think>", "</think>", *'[]{};, \n"a<']
FRAGMENTS += [HEAD + "{", STRING, "<function=f>", "</function>", "</parameter>", "true", "\\"]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=7).map("".join), st.integers(1, 30)
)
def test_how_a_stream_is_cut_changes_nothing_even_in_faulty_markup(text, size):
    assert read(text, size) == read(text, len(text))


def test_json_that_the_answer_goes_on_to_talk_about_is_no_call():
    assert read(text := f"{CALL} is what I would send", 999, reader(tools=WHOLE)) == ("", text, [])


def test_a_strict_tools_call_is_held_back_until_it_is_known_to_fit():
    for size in SIZES:
        for fits, expected in (True, ("", "", ['{"a": 1}'])), (False, ("", TAGGED, [])):
            tools = replace(TOOLS, judges={"f": lambda _, fits=fits: fits})
            assert read(TAGGED, size, reader(tools=tools)) == expected


def test_calls_beyond_the_one_that_is_allowed_are_dropped():
    for size in SIZES:
        one = reader(tools=replace(TOOLS, most=1))
        assert read(TAGGED + XML, size, one) == ("", "", ['{"a": 1}'])


@given(st.text('1 \n"\\</>{é', max_size=12), st.integers(), st.booleans(), st.integers(1, 9))
def test_xml_parameters_get_the_types_of_the_tools_schema(text, number, flag, size):
    values = {"text": text, "a": number, "flag": flag}
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    [arguments] = read(f"<tool_call>\n<function=f>\n{inner}</function>\n</tool_call>", size)[2]
    assert json.loads(arguments) == values


def shipping(**fields):
    source = Words()
    source.tokenizer.response_template = {"start_anchor": "<|role|>", "fields": fields}
    return AnswerFormat(source)


def reader_of(form):
    return form.reader(form.start([], "", False), TOOLS, False, True)


CALLED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
OWN_CALLS = {"open_pattern": r"<call:(?P<name>\w+)>", "close": "</call>", "repeats": True}
OWN_CALLS |= {"content": "json", "transform": CALLED}
CONTENT = {"content": "text"}


@pytest.mark.parametrize("opening", [{"open": "<muse>"}, {"open_pattern": "<mus+e>"}])
def test_a_model_with_a_response_template_is_read_by_transformers_parser(opening):
    thinking = opening | {"close": "</muse>", "content": "text"}
    form = shipping(thinking=thinking, tool_calls=OWN_CALLS, content=CONTENT)
    assert form.thinks_without_tags == ("open" not in opening)
    text = '<muse>So.</muse>Well.<call:f>{"a": 1}</call><call:f>{"a": 2}</call>'
    for size in SIZES:
        assert read(text, size, reading := reader_of(form)) == (
            "So.",
            "Well.",
            ['{"a": 1}', '{"a": 2}'],
        )
        assert reading.thinking == range(6, 9)
        for faulty in "Well.<call:other>{}</call> Ah.", "Well.<call:f>{]</call> Ah.":
            assert read(faulty, size, reader_of(form)) == ("", faulty, [])


def test_a_response_template_for_a_common_format_does_not_stop_arguments_from_streaming():
    calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    reading = reader_of(shipping(tool_calls=calls, content=CONTENT))
    assert [part.text for part in reading.push(f"<tool_call>{CALL[:-3]}", False)] == ['{"a": ']


def test_a_response_template_that_cannot_be_read_is_named_and_left_out(caplog):
    form = shipping(tool_calls={"content": "no such parser"})
    assert "response template is not used" in caplog.text
    assert read(TAGGED, 3, reader_of(form))[2] == ['{"a": 1}']
