"""`clikart-trt build`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from clikart_trt.cli import build_options as options


def build(
    model: Annotated[str, typer.Argument(help="An .onnx file, a folder or a Hugging Face id.")],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="BUNDLE", help="The folder to write.")
    ],
    batch: options.Batch = None,
    past_len: options.PastLen = None,
    max_tokens: options.MaxTokens = None,
    layout: options.LayoutOption = None,
    dtype: Annotated[
        Literal["auto", "float16", "bfloat16", "float32"],
        typer.Option(help="The dense layers' type on a GPU. auto measures what fits."),
    ] = "auto",
    backend: Annotated[
        str, typer.Option(help="auto, or any of tensorrt,tensorrt-rtx,onnxruntime with commas.")
    ] = "auto",
    quantize: Annotated[
        Literal["int8", "fp8", "int4"] | None,
        typer.Option(help="Round the linear layers' weights to this type."),
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="sm_89,sm_120", help="The GPUs to build for. Default: all that suit the model."
        ),
    ] = None,
    piecewise: Annotated[
        bool, typer.Option("--piecewise", help="One engine between attention ops, and no plugin.")
    ] = False,
    verify: Annotated[bool, typer.Option(help="Compare the bundle with the model.")] = True,
    follow: options.Follow = None,
    long_rope: options.LongRope = False,
    encoder_len: options.EncoderLen = None,
    shape_value: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=MIN:OPT:MAX", help="The values of an input that sets a shape."),
    ] = None,
    outputs: options.Outputs = None,
    adapter: options.Adapter = None,
    trust_remote_code: options.TrustRemoteCode = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
) -> None:
    """Build a model into a bundle, and compare the two."""
    ranges = options.kv_options(batch, past_len)
    shape_values = {}
    for text in shape_value or ():
        name, _, points = text.rpartition("=")
        shape_values[name] = options.parse_range(
            "--shape-value NAME=", points if name else "", text
        )

    from clikart_builder.garbage import collecting_seldom

    with collecting_seldom():
        from clikart_builder import build

    build(
        model,
        out,
        **ranges,
        layout=layout,
        dtype=dtype,
        backend=backend,
        quantize=quantize,
        gpu=gpu,
        max_tokens=max_tokens,
        piecewise=piecewise,
        verify=verify,
        follow=follow,
        long_rope=long_rope,
        encoder_len=encoder_len,
        shape_values=shape_values or None,
        outputs=options.output_names(outputs),
        adapter=adapter,
        trust_remote_code=trust_remote_code,
        progress=not quiet,
    )
