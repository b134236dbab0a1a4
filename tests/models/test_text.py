import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftloop.engine.options import Sampling
from draftloop.engine.request import Request
from draftloop.models.text import TextStream


def streamed(stream, tokens, data):
    pieces = []
    while tokens:
        size = data.draw(st.integers(1, 3))
        pieces.append(stream.push(tokens[:size], last=size >= len(tokens)))
        tokens = tokens[size:]
    return "".join(pieces)


@given(text=st.text(max_size=12), noise=st.lists(st.integers(0, 256), max_size=8), data=st.data())
def test_streamed_pieces_add_up_to_the_whole_text(target, text, noise, data):
    source = target.source
    tokens = source.encode(text) + noise + source.encode(text)
    stream = TextStream(source.decode, source.encode("é"))
    assert streamed(stream, tokens, data) == source.decode(tokens)


words = st.text("abé", min_size=1, max_size=3)


@given(
    st.lists(words, min_size=1, max_size=9),
    st.lists(words, min_size=1, max_size=3),
    st.integers(0, 3),
    st.data(),
)
def test_text_ends_before_the_first_stop_that_a_late_enough_token_completes(
    tokens, stops, min_tokens, data
):
    expected = "".join(tokens)
    for count in range(min_tokens + 1, len(tokens) + 1):
        text, before = "".join(tokens[:count]), len("".join(tokens[: count - 1]))
        found = [
            at
            for stop in stops
            for at in range(len(text))
            if text.startswith(stop, at) and at + len(stop) > before
        ]
        if found:
            expected = text[: min(found)]
            break
    assert streamed(TextStream("".join, (), stops, min_tokens), tokens, data) == expected


def test_a_stop_is_found_in_a_token_that_ends_with_half_a_character():
    stream = TextStream(lambda tokens: b"".join(tokens).decode(errors="replace"), stops=["."])
    assert (stream.push([b"a", b"b.\xc3"]), stream.stopped) == ("ab", True)


@pytest.mark.parametrize("filler", [b"", b"\xff", b"\xe2"])
def test_a_long_run_that_spells_nothing_is_not_decoded_again_and_again(filler):
    sizes, tokens = [], [b"a", *[filler] * 200, b"\xc3", b"\xa9"]

    def decode(part):
        sizes.append(len(part))
        return b"".join(part).decode(errors="replace")

    text = TextStream(decode).push(tokens, last=True)
    assert max(sizes) < 40
    assert text == decode(tokens)


@pytest.mark.parametrize(("chat", "text"), [(False, " world"), (True, "world")])
def test_only_a_continuation_keeps_the_space_that_a_tokenizer_drops_at_a_start(chat, text):
    def decode(tokens):
        return "".join(tokens).removeprefix(" ")

    request = Request([" Hello"], Sampling(), None, 9, frozenset(), decode, chat=chat)
    request.emit(" world")
    assert request.answer_text() == text
