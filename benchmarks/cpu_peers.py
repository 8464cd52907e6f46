"""The CPU backend beside onnxruntime-genai, on genai's own exports, and beside llama.cpp.

    python -m benchmarks.cpu_peers FOLDER [--model ID] [--precision int4 fp32] [--batch 1 32]

It needs onnxruntime-genai. llama.cpp joins if llama-server is on the PATH and gguf is installed.
FOLDER keeps the exports and the bundles for the next run.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import clikart_trt  # noqa: F401  # before torch, as in the command line: see its __init__

# isort: split
import numpy as np
import onnxruntime_genai as genai
import torch
from huggingface_hub.constants import HF_HUB_CACHE
from transformers import AutoModelForCausalLM, AutoTokenizer

from clikart_builder import build
from clikart_trt import KVSpecOptions, Runtime, SamplingParams

Rows = list[list[int]]
Contender = Callable[[Rows, int], Rows]
"""Gives each prompt's greedy tokens, as many as asked."""


def ours(bundle: Path) -> Contender:
    runtime = Runtime.load(bundle, backend="onnxruntime")

    def run(prompts: Rows, new: int) -> Rows:
        params = SamplingParams(max_tokens=new, temperature=0, ignore_eos=True)
        return [completion.token_ids for completion in runtime.generate(prompts, params)]

    return run


def load_genai(export: Path, threads: int | None) -> genai.Model:
    config = genai.Config(str(export))
    options = {"session_options": {"intra_op_num_threads": threads}} if threads else {}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    return genai.Model(config)


def prefilled(model: genai.Model, prompts: Rows, new: int) -> genai.Generator:
    params = genai.GeneratorParams(model)
    length = len(prompts[0]) + new
    params.set_search_options(batch_size=len(prompts), min_length=length, max_length=length)
    generator = genai.Generator(model, params)
    generator.append_tokens(np.array(prompts, np.int32))
    return generator


def with_genai(model: genai.Model) -> Contender:
    def run(prompts: Rows, new: int) -> Rows:
        generator = prefilled(model, prompts, new)
        while not generator.is_done():
            generator.generate_next_token()
        return [generator.get_sequence(i)[len(p) :].tolist() for i, p in enumerate(prompts)]

    return run


def agreement(model: genai.Model, prompts: Rows, outputs: Rows) -> float:
    """The share of tokens that genai would choose too, after the same earlier ones."""
    same = []
    for prompt, output in list(zip(prompts, outputs, strict=True))[:4]:
        logits = prefilled(model, [prompt + output], 1).get_output("logits")
        same.append(logits[0, len(prompt) - 1 : -1].argmax(-1) == output)
    return float(np.mean(same))


def write_gguf(name: str, path: Path) -> None:
    """A Llama checkpoint with a byte-level tokenizer, in float32."""
    import gguf

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    words = json.loads(AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(words["vocab"], key=words["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in words["merges"]])
    writer.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if "q_proj" in key or "k_proj" in key:  # Its rotary turns neighbours, not halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
        array = weight.detach().flatten(0, -2) if weight.ndim > 1 else weight.detach()
        writer.add_tensor(names.get_name(key, [".weight"]), array.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_cpp(file: Path, batch: int, length: int) -> Iterator[Contender]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--port {port} -np {batch} -c {batch * length} -t {torch.get_num_threads()} -cram 0"
    # The setting that clikart_trt makes for torch would slow llama.cpp's threads.
    usual = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    command = ["llama-server", "-m", file, "--log-disable", *flags.split()]
    server = subprocess.Popen(command, env=usual)

    def ask(path: str, **body: Any) -> Any:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            return json.load(connection.getresponse())

    def run(prompts: Rows, new: int) -> Rows:
        how = {"n_predict": new, "top_k": 1, "ignore_eos": True, "return_tokens": True}
        reply = ask("/completion", prompt=prompts, **how)
        return [one["tokens"] for one in (reply if prompts[1:] else [reply])]

    try:
        while server.poll() is None:
            time.sleep(0.2)
            with suppress(ConnectionError):
                if "error" not in ask("/health"):
                    break
        yield run
    finally:
        server.kill()
        server.wait()


def prepare(model: str, folder: Path, precision: str, kv: KVSpecOptions) -> list[Path]:
    """genai's export, our bundle of it, and llama.cpp's file if that is installed."""
    export, gguf = folder / precision, folder / f"{precision}.gguf"
    bundle = folder / f"{precision}-{kv.batch}x{kv.past_len_max + 1}"
    if not export.exists():
        flags = ["-m", model, "-o", export, "-p", precision, "-e", "cpu", "-c", HF_HUB_CACHE]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, *flags, "--extra_options", "hf_token=false"], check=True)
    if not bundle.exists():
        build(export, bundle, kv=kv, backend="onnxruntime", progress=False)
    if not shutil.which("llama-server"):
        return [export, bundle]
    if not (floats := folder / "fp32.gguf").exists():
        write_gguf(model, floats)
    if not gguf.exists():
        subprocess.run(["llama-quantize", floats, gguf, "Q4_0"], check=True, capture_output=True)
    return [export, bundle, gguf]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", nargs="+", default=["int4", "fp32"])
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--new", type=int, default=64)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    if max(args.batch) > 32:
        parser.error("onnxruntime-genai takes batches of up to 32")

    text = AutoTokenizer.from_pretrained(args.model).encode(
        " ".join(topics.values()), verbose=False
    )
    starts, length = np.random.default_rng(0), args.prompt + args.new
    kv = KVSpecOptions(batch=max(args.batch), past_len_opt=args.prompt, past_len_max=length)
    print("| Export | Batch | Runner | Output tokens/s | Ours is faster by | genai agrees |")
    print("|---|--:|---|--:|--:|--:|")
    for precision in args.precision:
        export, bundle, *gguf = prepare(args.model, args.folder, precision, kv)
        contenders = {"clikart-trt": ours(bundle)}
        judge = load_genai(export, torch.get_num_threads())
        contenders |= {
            "genai, all cores": with_genai(judge),
            "genai, its default": with_genai(load_genai(export, None)),
        }
        for batch in args.batch:
            with ExitStack() as stack:
                for file in gguf:
                    contenders["llama.cpp"] = stack.enter_context(
                        llama_cpp(file, batch, 2 * length)
                    )
                for run in contenders.values():
                    run([text[:8]] * batch, 2)
                best, agreed = dict.fromkeys(contenders, np.inf), {}
                for _ in range(args.turns):  # New prompts each time, so that no prefix is reused.
                    first = starts.integers(len(text) - length, size=batch)
                    prompts = [text[at : at + args.prompt] for at in first]
                    for name, run in contenders.items():
                        time.sleep(0.2)  # The last one's threads stop spinning.
                        start = time.perf_counter()
                        outputs = run(prompts, args.new)
                        best[name] = min(best[name], time.perf_counter() - start)
                        assert np.shape(outputs) == (batch, args.new), name
                        agreed[name] = agreed.get(name) or agreement(judge, prompts, outputs)
            for name, seconds in best.items():
                print(
                    f"| {precision} | {batch} | {name} | {batch * args.new / seconds:.0f} "
                    f"| {seconds / best['clikart-trt']:.2f}x | {agreed[name]:.0%} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
