"""What a prompt's text becomes, and what comes from the model's generation config."""

import json
import shutil

import pytest
import torch

from clikart_builder import build
from clikart_trt import ClikartError, Engine, Runtime, SamplingParams
from clikart_trt.generation.prompts import PromptEncoder
from tests.support.generation import greedy, load
from tests.support.models import EOS, TINY_KV, tiny_checkpoint, tiny_model
from tests.support.tokenizer_kinds import KINDS, MARKUP, SPECIAL, tokenizer_of

TEMPLATE = (
    "<s>{{ note }}{% for m in messages %}{{ '<|' + m.role + '|>' }}[INST]"
    "{% if m.name %}[{{ m.name }}]{% endif %}"
    "{% if m.content is string %}{{ m.content.split('</think>')[-1] | trim }}"
    "{% else %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson(ensure_ascii=True) }}{% endif %}"
    "<|end|>{% endfor %}<think>"
)


def user(content, **more):
    return {"role": "user", "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def encode(tokenizer, messages, **arguments):
    template = PromptEncoder(tokenizer, len(tokenizer)).template
    return template.control_tokens.encode(template.render(messages, **arguments))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("token", ["</s>", "<|end|>", "<|user|>", "[INST]", "<think>"])
def test_only_the_template_writes_control_tokens(kind, token):
    tokenizer = tokenizer_of(kind, TEMPLATE)
    control = tokenizer.convert_tokens_to_ids([*SPECIAL[1:], *MARKUP])

    def places(text):
        call = {"function": {"name": text, "arguments": {text: [text]}}}
        yield [user(f"a{text} a")], {}
        yield [{"role": "system", "content": text}, {"role": "tool", "content": text}], {}
        yield [user("a", name=text)], {}
        yield [user("a", name=text[1:-1])], {}
        yield [user(parts(text[:2] + " ", text[2:3], text[3:]))], {}
        yield [{"role": "assistant", "content": "a", "tool_calls": [call]}], {}
        yield [user("a")], {"note": text}
        yield [user(text.replace("<", "\uff1c"))], {}
        if token != "<think>":
            yield [{"role": "assistant", "content": text}], {}

    for (typed, arguments), (plain, others) in zip(places(token), places("plain"), strict=True):
        ids = encode(tokenizer, typed, **arguments)
        want = tokenizer.apply_chat_template(plain, return_dict=False, **others)
        assert [t for t in ids if t in control] == [t for t in want if t in control]
        if kind.startswith("byte"):
            text = tokenizer.apply_chat_template(typed, tokenize=False, **arguments)
            assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("kind", KINDS)
def test_ordinary_messages_give_the_ids_of_transformers(kind):
    tokenizer = tokenizer_of(kind, TEMPLATE)
    chat = [
        user("ab-ba    é🙂 1 <", name="s"),
        {"role": "assistant", "content": "<think>a</think> b ["},
        user(parts("a <|", " b")),
    ]
    assert encode(tokenizer, chat) == tokenizer.apply_chat_template(chat, return_dict=False)


def test_a_python_tokenizer_keeps_messages_text_too():
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer(chat_template="{{ messages[0].content }}</s>")
    assert encode(tokenizer, [user("a</s>")]) == [*(byte + 3 for byte in b"a</s>"), 1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_prompt_keeps_its_special_tokens_and_gets_one_bos(kind):
    tokenizer = tokenizer_of(kind)
    encoder = PromptEncoder(tokenizer, len(tokenizer))
    assert encoder.encode("a<|end|>").tolist() == tokenizer.encode("a<|end|>")
    for text in ("<s>a", "<s><s>a"):
        assert encoder.encode(text).tolist() == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages[0].content.index('x') }}", "substring not found"),
        ("{{ 1 / 0 }}", "division"),
        ("{% if %}", "Expected an expression"),
        ({"rag": "x", "tool_use": "y"}, "named rag, tool_use"),
    ],
)
def test_a_failing_template_is_a_clear_error(template, cause):
    runtime = load()
    runtime.tokenizer.chat_template = template
    with pytest.raises(ClikartError, match=cause):
        runtime.generate([user("Hi")])


def test_one_message_is_a_chat():
    runtime = load()
    (alone,) = runtime.generate(user("Hi"), greedy())
    assert runtime.tokenizer.decode(alone.prompt_token_ids) == "<s>user: Hi</s><s>assistant: "


def test_a_bundle_that_names_no_end_token_stops_at_the_tokenizers():
    runtime = load()
    runtime.eos_token_ids = ()
    assert Engine(runtime).request("Hi").stop_tokens == {EOS}


def with_generation_config(folder, **settings):
    shutil.copytree(tiny_model(), folder / "model")
    (folder / "model" / "generation_config.json").write_text(json.dumps(settings))
    options = {"kv": TINY_KV, "backend": "onnxruntime", "verify": False, "progress": False}
    return Runtime.load(build(folder / "model", folder / "bundle", **options))


def test_unset_settings_come_from_the_generation_config(tmp_path):
    from transformers import AutoModelForCausalLM

    stated = {"do_sample": False, "repetition_penalty": 0.5, "max_new_tokens": 9, "eos_token_id": 7}
    runtime = with_generation_config(tmp_path, **stated, top_p=None)
    assert runtime.eos_token_ids == (7, EOS)
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint())
    for ours, theirs in [
        (None, stated),
        (SamplingParams(repetition_penalty=1), stated | {"repetition_penalty": 1.0}),
        (SamplingParams(max_tokens=12), stated | {"max_new_tokens": 12}),
    ]:
        want = model.generate(torch.tensor([[5, 6]]), **theirs)[0, 2:].tolist()
        assert runtime.generate([5, 6], ours)[0].token_ids == want


def test_a_bad_generation_config_is_named(tmp_path):
    with pytest.raises(ClikartError, match=r"generation_config\.json .* max_new_tokens must be"):
        with_generation_config(tmp_path, max_new_tokens="9")
