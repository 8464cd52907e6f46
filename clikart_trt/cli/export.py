"""`clikart-trt export`."""

from pathlib import Path
from typing import Annotated

import typer

from clikart_trt.cli import build_options as options


def export(
    model: Annotated[str, typer.Argument(help="An .onnx file, a folder or a Hugging Face id.")],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FOLDER", help="A new or empty folder.")
    ],
    adapter: options.Adapter = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Write a model as the ONNX decoder that a build starts from."""
    import clikart_builder

    path = clikart_builder.export(model, out, adapter=adapter, trust_remote_code=trust_remote_code)
    print(f"Wrote {path}")
