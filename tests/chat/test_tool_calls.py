import pytest

from draftloop.chat.tool_calls import CallReader, open_thinking

CALL = '{"name": "f", "arguments": {"a": 1}}'
TAGGED = f"<tool_call>{CALL}</tool_call>"
OTHER = '<tool_call>{"name": "other", "arguments": {}}</tool_call>'


def read(text, size, **options):
    reader = CallReader(lambda name, arguments: name == "f", None, **options)
    pieces = [
        reader.push(text[at : at + size], at + size >= len(text))
        for at in range(0, len(text), size)
    ]
    return "".join(piece for piece, _ in pieces), [call["function"] for call in pieces[-1][1]]


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n{TAGGED}", "Let me see.", 2),
        (f"{TAGGED}\nOne moment.", "\nOne moment.", 1),
        (f"The tag is <tool_call>, so: {TAGGED}", "The tag is <tool_call>, so:", 1),
        (f"{OTHER}\n{TAGGED}", OTHER, 1),
        (f"[note] {TAGGED}", "[note]", 1),
        (f"<tool_call>{CALL}", "", 1),
        (CALL.replace("arguments", "parameters"), "", 1),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}', "", 1),
        (f" [{CALL}, {CALL}]", "", 2),
        (f"{CALL}; {CALL}", "", 2),
        ('[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]f[ARGS]{"a": 1}', "", 2),
        ('Well. [TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', "Well.", 1),
        ('[TOOL_CALLS]f{"a": 1}', "", 1),
        (f"Well.[TOOL_CALLS] [{CALL}]", "Well.", 1),
        (f"<think>Perhaps {TAGGED}?</think>\n\n{TAGGED}", f"<think>Perhaps {TAGGED}?</think>", 1),
        (f"\n<think>So.</think>\n{CALL}", "\n<think>So.</think>", 1),
        ('[THINK]So.[/THINK][TOOL_CALLS]f[ARGS]{"a": 1}', "[THINK]So.[/THINK]", 1),
        (f"<think>Perhaps {TAGGED}</think> No.", None, 0),
        (f"<think>Perhaps {TAGGED}", None, 0),
        ("a <tool b <tool_ ", None, 0),
        ('{"name": "other", "arguments": {}}', None, 0),
        ('{"name": "f", "age": 3}', None, 0),
        ('<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}', None, 0),
        (f"<tool_call>{CALL[:-3]}", None, 0),
        (f"{CALL} is what I would send", None, 0),
        (f"Send {CALL}", None, 0),
        ('f {"a": 1}', None, 0),
        ("[1, 2]", None, 0),
        ("[]", None, 0),
    ],
)
def test_calls_are_read_in_each_models_format_however_the_text_is_cut(text, content, count):
    calls = [{"name": "f", "arguments": '{"a": 1}'}] * count
    for size in (*range(1, 13), len(text)):
        assert read(text, size) == (text if content is None else content, calls)


def test_thinking_that_the_prompt_opened_holds_no_call():
    until, thought = open_thinking("<assistant><think>\n"), f"Not {TAGGED}.</think>"
    assert open_thinking("<think></think>") is None
    for size in 1, 5, 500:
        assert read(thought, size, thinking_until=until) == (thought, [])
        assert len(read(thought + TAGGED, size, thinking_until=until)[1]) == 1


def test_thinking_is_streamed_as_it_comes():
    reader = CallReader(lambda name, arguments: True, None)
    assert reader.push("<think>{ <tool_call> a", False) == ("<think>{ <tool_call> a", [])
