"""The server gives a prompt to an encoder of text."""

from clikart_trt import Runtime
from tests.support import encoder_decoders as tiny
from tests.support.generation import openai_client, serving


def test_a_completion_equals_transformers_and_counts_the_encoder_s_tokens():
    runtime = Runtime.load(tiny.bundle("bart"))
    ids = runtime.tokenizer.encode("Good night.")
    with serving(runtime) as (port, _), openai_client(port) as client:
        reply = client.completions.create(
            model="tiny", prompt="Good night.", max_tokens=8, extra_body={"return_token_ids": True}
        )
    assert reply.choices[0].token_ids == tiny.greedy("bart", {"input_ids": [ids]}, [tiny.START], 8)
    assert reply.usage.prompt_tokens == len(ids) + 1
