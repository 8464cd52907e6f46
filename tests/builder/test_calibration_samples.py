"""What a build calibrates on."""

from transformers import AutoTokenizer

from clikart_builder.precision.samples import PROSE, sample_sequences
from tests.support.models import VOCAB, tiny_checkpoint


def test_with_a_tokenizer_they_are_a_text_a_chat_and_random_ids():
    tokenizer = AutoTokenizer.from_pretrained(tiny_checkpoint())
    text, chat, random = sample_sequences(tokenizer, VOCAB, [120, 5], 110)
    assert tokenizer.decode(text) == PROSE[:110]
    assert tokenizer.decode(chat).startswith("<s>user: What is")
    assert len(set(random)) > 10
