"""A small tokenizer of each family."""

import string
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

KINDS = ["byte-level", "byte-fallback", "unigram", "wordpiece"]
SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>"]
MARKUP = ["<|user|>", "[INST]", "<think>", "</think>"]
"""Added, and not marked special. So are the words "ab-ba" and four spaces."""
_LETTERS = [*string.ascii_letters, *string.digits, *string.punctuation]


@cache
def tokenizer_of(kind, template=None):
    from transformers import PreTrainedTokenizerFast

    if kind == "byte-level":
        words = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
        tokenizer = Tokenizer(models.BPE(_numbered(words), []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    elif kind == "byte-fallback":
        words = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *_LETTERS, "▁a"]
        tokenizer = Tokenizer(models.BPE(_numbered(words), [("▁", "a")], byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    elif kind == "unigram":
        words = [*SPECIAL, "▁", "\n", *_LETTERS, "▁a"]
        tokenizer = Tokenizer(models.Unigram([(word, -1.0) for word in words], unk_id=0))
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        words = [*SPECIAL, *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]
        tokenizer = Tokenizer(models.WordPiece(_numbered(words), unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(word) for word in [*MARKUP, "ab-ba", "    "]])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
        clean_up_tokenization_spaces=kind == "wordpiece",
    )


def _numbered(words):
    return {word: index for index, word in enumerate(words)}
