"""Runs a transformers model on our cache, attention op and scheduler, with no TensorRT.

    python samples/transformers_runtime.py HuggingFaceTB/SmolLM2-135M-Instruct "Hello, my name is"

The model keeps its dense layers. Its attention is ours, so it takes packed ragged batches, and on
a GPU its steps replay as CUDA graphs. This suits Llama-like models: rotary positions, and
perhaps a sliding window.
"""

import argparse

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from clikart_plugins.ops.attention.kernel import KernelAttention
from clikart_plugins.ops.attention.params import AttentionParams
from clikart_plugins.ops.attention.reference import ReferenceAttention
from clikart_plugins.ops.base import Executor
from clikart_trt import KVCache, LayerSpec, Runtime, SamplingParams
from clikart_trt.backends.graphed import GraphedBackend, StepTensors
from clikart_trt.specs import Limits


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: None,
    *,
    clikart: Executor | list[AttentionParams],
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: object,
) -> tuple[torch.Tensor, None]:
    """Takes `[1, heads, T, D]`. Given a list as `clikart`, it only notes the layer's settings."""
    q, k, v = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
    out = torch.empty_like(q)
    if isinstance(clikart, list):
        sizes = {"heads": q.shape[1], "kv_heads": k.shape[1], "head_dim": q.shape[2]}
        clikart.append(
            AttentionParams(**sizes, scale=scaling, window=sliding_window, softcap=softcap)
        )
    else:
        clikart.run(module.layer_idx, q, k, v, out)
    return out[None], None


AttentionInterface.register("clikart", packed_attention)


@torch.no_grad()
def runtime_for(
    model: PreTrainedModel, limits: Limits, *, capture: bool = True, **runtime_options: object
) -> Runtime:
    model.eval().set_attn_implementation("clikart")
    layers: list[AttentionParams] = []
    model(torch.zeros((1, 1), dtype=torch.long, device=model.device), clikart=layers)

    cache = KVCache(
        [LayerSpec(kv_heads=p.kv_heads, head_dim=p.head_dim, window=p.window) for p in layers],
        max_sequences=limits.max_sequences,
        max_seq_len=limits.max_seq_len,
        device=model.device,
        dtype=model.dtype,
    )
    kind = KernelAttention if model.device.type == "cuda" else ReferenceAttention
    attention = kind(layers, cache.pools, dtype=model.dtype, max_tokens=limits.max_tokens)

    @torch.no_grad()
    def run(step: StepTensors) -> None:
        output = model(
            input_ids=step.input_ids[None],
            position_ids=step.position_ids[None],
            logits_to_keep=step.logit_rows,
            use_cache=False,
            clikart=attention,
        )
        step.logits.copy_(output.logits[0])

    vocab = model.config.vocab_size
    backend = GraphedBackend(
        run, attention, limits=limits, vocab=vocab, device=model.device, capture=capture
    )
    return Runtime(
        cache, backend, limits=limits, vocab=vocab, backend_name="transformers", **runtime_options
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hugging Face id or folder")
    parser.add_argument("prompts", nargs="+")
    args = parser.parse_args()

    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    runtime = runtime_for(
        model,
        Limits(max_sequences=8, max_seq_len=1024, max_tokens=512),
        tokenizer=tokenizer,
        eos_token_ids=[tokenizer.eos_token_id],
    )
    completions = runtime.generate(args.prompts, SamplingParams(max_tokens=32, temperature=0))
    for prompt, completion in zip(args.prompts, completions, strict=True):
        print(prompt + completion.text)


if __name__ == "__main__":
    main()
