"""`clikart-trt inspect`."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any

import typer

from clikart_plugins.errors import ClikartError
from clikart_trt.cli import build_options as options

_RECURRENT = ("convolution", "linear_attention", "selective_scan")


def inspect(
    target: Annotated[str, typer.Argument(metavar="MODEL|BUNDLE", help="What to describe.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
    trtexec: Annotated[
        bool, typer.Option("--trtexec", help="Print only the profiles, as trtexec's flags.")
    ] = False,
    polygraphy: Annotated[
        bool, typer.Option("--polygraphy", help="Print only the profiles, as Polygraphy's flags.")
    ] = False,
    batch: options.Batch = None,
    past_len: options.PastLen = None,
    max_tokens: options.MaxTokens = None,
    layout: options.LayoutOption = None,
    follow: options.Follow = None,
    long_rope: options.LongRope = False,
    encoder_len: options.EncoderLen = None,
    outputs: options.Outputs = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Show the KV inputs, layers and profiles of a model or a bundle, and a bundle's cost.

    To hand a model's own ONNX file to trtexec or Polygraphy, their flags default to the concat
    layout, which leaves its inputs as they are.
    """
    if as_json + trtexec + polygraphy > 1:
        raise ClikartError("Give only one of --json, --trtexec and --polygraphy.")
    from clikart_builder.inspection import describe, is_bundle

    if (trtexec or polygraphy) and not is_bundle(target):
        layout = layout or "concat"
    facts = describe(
        target,
        **options.kv_options(batch, past_len),
        max_tokens=max_tokens,
        layout=layout,
        follow=follow,
        long_rope=long_rope or None,
        encoder_len=encoder_len,
        outputs=options.output_names(outputs) or None,
        trust_remote_code=trust_remote_code,
    )
    if as_json:
        print(json.dumps(facts, indent=2))
    elif trtexec or polygraphy:
        print(shlex.join(facts["trtexec_flags" if trtexec else "polygraphy_flags"]))
    else:
        _show(facts)


def _show(facts: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    # Tensor names and paths are text, never markup.
    console = Console(markup=False, highlight=False, emoji=False)
    for line in _summary(facts):
        console.print(line, soft_wrap=True)
    for section in (_inputs, _layers, _experts, _profiles, _backends, _cost):
        headings, *rows = section(facts)
        if rows:
            columns = (Column(heading, overflow="fold") for heading in headings)
            table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for row in rows:
                table.add_row(*map(str, row))
            console.print("", table)
    for note in facts["notes"]:
        console.print(f"\n{note}", soft_wrap=True)


def _summary(facts: dict[str, Any]) -> Iterator[str]:
    from rich.filesize import decimal

    limits, sizes = facts["limits"], facts["kv_bytes_per_token"]
    full = sizes["16-bit"] * limits["max_sequences"] * limits["max_seq_len"]
    yield f"Source:  {facts['source']}"
    vocab = f"a vocabulary of {facts['vocab']:,}" if facts["vocab"] else "no vocabulary"
    yield f"Layout:  {facts['layout']}, with {vocab}"
    if size := facts["embedding_size"]:
        yield f"Takes:   embeddings of size {size:,}"
    yield "Outputs: " + ", ".join(f"{t['name']} {list(t['shape'])}" for t in facts["outputs"])
    yield (
        f"Range:   {limits['max_sequences']} sequences of up to {limits['max_seq_len']:,} tokens, "
        f"{limits['max_tokens']:,} new tokens a step"
    )
    yield (
        f"Cache:   {sizes['16-bit']:,} bytes per token in 16 bits ({decimal(full)} at the full "
        f"range), {sizes['fp8']:,} in FP8"
    )
    if size := facts["state_bytes_per_sequence"]:
        kinds = Counter(each["kind"] for each in facts["layers"] if each["kind"] in _RECURRENT)
        layers = ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in kinds.items())
        yield f"State:   {decimal(size)} per sequence, for recurrent layers: {layers}"
    if facts["kind"] == "bundle":
        tokenizer = "a" if facts["has_tokenizer"] else "no"
        yield f"Files:   {decimal(facts['size_bytes'])}, with {tokenizer} tokenizer"
        yield f"Rebuild: {facts['rebuild_command']}"


def _inputs(facts: dict[str, Any]) -> Iterator[Sequence[Any]]:
    yield "Input", "Role", "Type", "Shape"
    alike = defaultdict(list)
    for tensor in facts["inputs"]:
        alike[tensor["role"], tensor["dtype"], tuple(tensor["dims"])].append(tensor["name"])
    for (role, dtype, dims), (first, *others) in alike.items():
        name = f"{first} and {len(others)} more" if others else first
        yield name, role.replace("_", " "), dtype, f"[{', '.join(map(str, dims))}]"


def _layers(facts: dict[str, Any]) -> Iterator[Sequence[Any]]:
    yield "Layers", "Heads", "KV heads", "Head size", "Scale", "Features"
    alike = defaultdict(list)
    for index, layer in enumerate(each for each in facts["layers"] if "kv_heads" in each):
        features = [f"{name} {layer[name]:g}" for name in ("window", "softcap") if layer[name]]
        features += ["ALiBi"] * bool(layer["alibi_slopes"]) + ["sinks"] * bool(layer["sinks"])
        features += [name for name in ("chunked", "latent") if layer[name]]
        features += ["shared keys"] * (layer["kind"] == "shared_attention")
        sizes = layer["heads"], layer["kv_heads"], layer["head_dim"]
        alike[*sizes, f"{layer['scale']:.4g}", ", ".join(features) or "-"].append(index)
    for row, indices in alike.items():
        yield _spans(indices), *row


def _experts(facts: dict[str, Any]) -> Iterator[Sequence[Any]]:
    yield "Expert products", "Experts", "Chosen", "Sizes", "Activation", "Weights"
    alike: Counter[tuple[Any, ...]] = Counter()
    for layer in (each for each in facts["layers"] if each["kind"] == "experts"):
        up, down = layer["up"], layer["down"]
        sizes = [up["columns"], *([down["columns"], down["rows"]] if down else [up["rows"]])]
        gated = "gated " * (layer["gating"] != "none")
        function = gated + layer["activation"]["function"] if down else "-"
        shape = " > ".join(map(str, sizes))
        alike[layer["experts"], layer["top_k"], shape, function, up["element"]] += 1
    for row, count in alike.items():
        yield count, *row


def _spans(indices: list[int]) -> str:
    """[0, 1, 2, 5] as "0-2, 5"."""
    runs = ([i for _, i in run] for _, run in groupby(enumerate(indices), lambda p: p[1] - p[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _profiles(facts: dict[str, Any]) -> Iterator[Sequence[Any]]:
    yield "Profile", "Dimension", "Min", "Opt", "Max"
    for index, profile in enumerate(facts["profiles"]):
        for row, (name, points) in enumerate(profile["dims"].items()):
            yield "" if row else f"{index}: {profile['kind']}", name, *points


def _backends(facts: dict[str, Any]) -> Iterator[Sequence[Any]]:
    yield "Backend", "Graphs", "Dense", "Attention", "Built with", "For"
    for name, built in facts.get("backends", {}).items():
        version = built["tensorrt_version"]
        target = built["gpu"] or ("any supported GPU" if version else "CPU")
        yield (
            name,
            len(built["files"]),
            built["dtype"],
            built["attention_dtype"],
            version or "-",
            target,
        )


def _cost(facts: dict[str, Any]) -> Iterator[Sequence[Any]]:
    from rich.filesize import decimal

    yield "Cost on", "Weights", "Scratch", "Kernels per decode step"
    for name, cost in facts.get("cost", {}).items():
        sizes = decimal(cost["weight_bytes"]), decimal(cost["scratch_bytes"])
        yield name, *sizes, f"{cost['kernels_per_step']:,}"
