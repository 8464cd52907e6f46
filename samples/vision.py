"""Feeds a vision tower's output to our decoder, and compares the tokens with transformers'.

    python samples/vision.py HuggingFaceTB/SmolVLM-256M-Instruct photo.jpg "What is this?"

The bundle holds the checkpoint's text model. The tower stays in PyTorch, and its embeddings take
the places of the prompt's image tokens. This suits models whose image tokens have plain positions
and causal attention, such as LLaVA and SmolVLM.
"""

import argparse
import tempfile
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from clikart_builder import build
from clikart_trt import KVSpecOptions, Runtime, SamplingParams

NEW_TOKENS = 24


def mixed_prompt(model: Any, inputs: dict[str, torch.Tensor]) -> list[Any]:
    """The prompt's ids, with one row of the tower's output for each image token."""
    pixels = {name: tensor for name, tensor in inputs.items() if name.startswith("pixel")}
    features = model.get_image_features(**pixels, return_dict=True).pooler_output
    rows = iter(torch.cat(list(features)).split(1))
    ids, image = inputs["input_ids"][0].tolist(), model.config.image_token_id
    return [next(rows) if token == image else token for token in ids]


@torch.no_grad()
def compare(checkpoint: str, inputs: dict[str, torch.Tensor], bundle: str) -> bool:
    model = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)
    prompt = mixed_prompt(model, inputs)
    kv = KVSpecOptions(batch=2, past_len_max=len(prompt) + NEW_TOKENS)
    runtime = Runtime.load(build(checkpoint, bundle, kv=kv, dtype="float32"))

    params = SamplingParams(max_tokens=NEW_TOKENS, temperature=0)
    (first,), (again,) = runtime.generate([prompt], params), runtime.generate([prompt], params)
    print(first.text or first.token_ids)
    print(f"Asked again, {again.cached_tokens} of {len(prompt)} tokens came from the cache.")
    theirs = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    return first.token_ids == again.token_ids == theirs[0, len(prompt) :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hugging Face id or folder")
    parser.add_argument("image", help="an image file")
    parser.add_argument("question")
    args = parser.parse_args()

    content = [{"type": "image", "path": args.image}, {"type": "text", "text": args.question}]
    inputs = AutoProcessor.from_pretrained(args.model).apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    with tempfile.TemporaryDirectory() as folder:
        same = compare(args.model, dict(inputs), f"{folder}/bundle")
    print("The tokens are transformers'." if same else "The tokens differ from transformers'.")


if __name__ == "__main__":
    main()
