"""`clikart-trt verify`."""

from pathlib import Path
from typing import Annotated

import typer

from clikart_trt.cli.build_options import Adapter, TrustRemoteCode


def verify(
    bundle: Annotated[Path, typer.Argument(help="A folder that `build` wrote.")],
    source: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The model to compare with. Default: the bundle's own."),
    ] = None,
    adapter: Adapter = None,
    backend: Annotated[str, typer.Option(help="The backend to run the bundle on.")] = "auto",
    quick: Annotated[
        bool, typer.Option("--quick", help="Only the short check of `build`.")
    ] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Compare a bundle with its source model, through Polygraphy."""
    from rich.console import Console

    from clikart_builder import verification

    with Console(stderr=True).status("Running the source and the bundle"):
        report = verification.verify(
            bundle,
            source,
            adapter=adapter,
            backend=backend,
            quick=quick,
            trust_remote_code=trust_remote_code,
        )
    Console().print(report)
    if not report.passed:
        raise typer.Exit(1)
