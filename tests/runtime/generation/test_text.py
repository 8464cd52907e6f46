"""Streamed text is what the tokenizer decodes: whole characters, stop strings, leading spaces."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clikart_trt.generation.text import TextStream
from clikart_trt.generation.vocabulary import Vocabulary
from tests.support.tokenizer_kinds import KINDS, tokenizer_of

TEXT = st.text(["a", "b", " ", ".", "\n", "é", "🙂"], max_size=12)
quick = settings(derandomize=True, deadline=None, max_examples=80)


def pieces(tokenizer, tokens, stop=(), prompt=()):
    """A second stream finds the words that the first has met, and a third decodes all at once."""
    vocabulary = Vocabulary(tokenizer)
    first, second = (streamed(TextStream(vocabulary, prompt, stop), tokens) for _ in range(2))
    assert first == second
    if not stop:
        (whole := TextStream(vocabulary, prompt, stop)).hold(tokens)
        assert whole.take(last=True) == "".join(first)
    return first


def streamed(stream, tokens):
    found = []
    for token in tokens:
        if word := stream.pass_on(token):
            found.append(word)
            continue
        stream.push(token)
        if stream.stopped:
            break
        found.append(stream.take(last=False))
    return [*found, stream.take(last=True)]


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback", "unigram"])
@quick
@given(text=TEXT, cut=st.integers(0, 20), specials=st.integers(0, 6), opening=st.integers(0, 1))
def test_the_output_continues_a_prompt_that_ends_anywhere(kind, text, cut, specials, opening):
    tokenizer = tokenizer_of(kind)
    ids = encode(tokenizer, "🙂" * 21 * opening + text + " a")
    cut = max(len(ids) - cut, 0)
    whole = tokenizer.decode(ids, skip_special_tokens=True)
    starts = (tokenizer.decode(ids[:n], skip_special_tokens=True) for n in range(cut + 1))
    ends = [len(start) for start in starts if whole.startswith(start)]
    prompt = ids[:cut] + [tokenizer.eos_token_id] * specials
    assert "".join(pieces(tokenizer, ids[cut:], prompt=prompt)) == whole[max(ends) :]


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_a_replacement_character_that_ends_the_prompt_is_not_repeated(kind):
    tokenizer = tokenizer_of(kind)
    prompt = encode(tokenizer, "a\ufffd")
    assert "".join(pieces(tokenizer, encode(tokenizer, " a"), prompt=prompt)) == " a"


@pytest.mark.parametrize("kind", KINDS)
@quick
@given(data=st.data())
def test_a_reply_of_any_tokens_is_decoded_on_its_own(kind, data):
    tokenizer = tokenizer_of(kind)
    tokens = st.integers(0, len(tokenizer) - 1) | st.sampled_from(encode(tokenizer, "a . b\n"))
    ids = data.draw(st.lists(tokens, max_size=12)) + encode(tokenizer, " a")
    assert "".join(pieces(tokenizer, ids)) == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
@quick
@given(text=TEXT, stop=st.lists(st.text("ab\né🙂", min_size=1, max_size=3), max_size=3))
def test_the_pieces_make_the_text_up_to_the_first_stop(kind, text, stop):
    tokenizer, text = tokenizer_of(kind), f"x{text}x"
    ended = next((text[:n] for n in range(len(text)) if any(s in text[:n] for s in stop)), text)
    cut = min((ended.find(s) for s in stop if s in ended), default=len(text))
    assert "".join(pieces(tokenizer, encode(tokenizer, text), stop)) == text[:cut]


def test_text_is_held_only_while_it_may_begin_a_stop():
    tokenizer = tokenizer_of("byte-level")
    found = pieces(tokenizer, encode(tokenizer, "xENxEND"), ["END"])
    assert found == ["x", "", "", "ENx", "", "", ""]


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
@pytest.mark.parametrize(
    ("stop", "want"),
    [("<|end|>", "a"), ("\n<|end|>b", "ab"), ("<|end|>x", "ab\nb"), ("<s>", "ab\nb")],
)
def test_a_stop_string_may_hold_a_special_token(kind, stop, want):
    tokenizer = tokenizer_of(kind)
    assert "".join(pieces(tokenizer, encode(tokenizer, "a<|end|>b\n<|end|>b"), [stop])) == want


def test_a_python_tokenizer_gives_its_text_at_the_end():
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    *early, last = pieces(tokenizer, tokenizer.encode("café! no"), ["!"], [5])
    assert (any(early), last) == (False, "café")


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_a_character_cut_off_by_the_limit_is_dropped_alone(kind):
    tokenizer = tokenizer_of(kind)
    assert "".join(pieces(tokenizer, encode(tokenizer, "a🙂🙂")[:-2])) == "a🙂"


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_the_bytes_of_tokens_make_the_text(kind):
    tokenizer = tokenizer_of(kind)
    ids = encode(tokenizer, "a é🙂\n<|end|>")
    assert b"".join(map(Vocabulary(tokenizer).bytes_of, ids)).lstrip() == "a é🙂\n<|end|>".encode()
