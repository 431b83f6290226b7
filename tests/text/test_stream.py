import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.errors import LeadoutError
from leadout.text import TextStream, Tokenizer
from tests.support.text_samples import SMOLLM, T5, hub_folder, marked_texts, trained_sentencepiece


@pytest.fixture(scope="module", params=[SMOLLM, T5, "byte fallback"])
def tokenizer(request):
    if request.param == "byte fallback":
        return Tokenizer.from_gguf(trained_sentencepiece()[1], "model.gguf")
    return Tokenizer.from_folder(hub_folder(request.param))


@settings(derandomize=True, deadline=None)
@given(data=st.data())
def test_pieces_join_to_the_decoded_text_for_any_ids(tokenizer, data):
    # Low ids hold the single bytes, so broken UTF-8 comes up often.
    ids = data.draw(st.lists(st.integers(0, 300) | st.integers(0, tokenizer.size + 9)))
    stream = TextStream(tokenizer, [])
    joined = "".join(map(stream.push, ids)) + stream.flush()
    assert joined == stream.text == tokenizer.decode(ids)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(text=marked_texts, data=st.data())
def test_the_stream_ends_at_the_token_that_completes_a_stop_string(tokenizer, text, data):
    ids = tokenizer.encode(text)
    source = tokenizer.decode(ids) + "never"
    spans = st.tuples(st.integers(0, len(source) - 1), st.integers(1, 6))
    stops = [source[at : at + n] for at, n in data.draw(st.lists(spans, max_size=3))]
    stream = TextStream(tokenizer, [], stops)
    joined, expected = "", ""
    for count, token in enumerate(ids, 1):
        joined += stream.push(token)
        decoded = tokenizer.decode(ids[:count])
        starts = [decoded.index(stop) for stop in stops if stop in decoded]
        expected = decoded[: min(starts, default=None)]
        assert stream.stopped == bool(starts)
        if stream.stopped:
            break
    assert joined + stream.flush() == stream.text == expected


def test_a_continuation_keeps_its_leading_space(tokenizer):
    context = tokenizer.encode("the", special_tokens=False)
    rest = tokenizer.encode("the cat", special_tokens=False)[len(context) :]
    assert "".join(map(TextStream(tokenizer, context).push, rest)) == " cat"


def test_a_context_of_special_tokens_is_the_start_of_the_text(tokenizer):
    stream = TextStream(tokenizer, [tokenizer.eos_id])
    assert "".join(map(stream.push, tokenizer.encode("cat"))) == "cat"


def test_only_what_may_become_a_stop_string_or_a_character_is_held(tiny):
    stream = TextStream(tiny, [], ["123"])
    pieces = [stream.push(token) for token in tiny.encode("0112é12")]
    assert pieces == ["0", "", "1", "", "", "12é", "", ""]
    assert (stream.flush(), stream.stopped) == ("12", False)


@pytest.mark.parametrize(
    ("text", "stop", "minimum", "expected"),
    [("0123012", "12", 3, "01230"), ("0123", "12", 2, "0"), ("1112", "11", 2, "1")],
)
def test_a_stop_string_completed_too_early_is_text(tiny, text, stop, minimum, expected):
    stream = TextStream(tiny, [], [stop])
    for index, token in enumerate(tiny.encode(text)):
        stream.push(token, may_stop=index >= minimum)
    assert (stream.text, stream.stopped, stream.flush()) == (expected, True, "")


def test_an_empty_stop_string_is_refused(tiny):
    with pytest.raises(LeadoutError, match="non-empty"):
        TextStream(tiny, [], [""])
