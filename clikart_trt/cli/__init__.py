"""The `clikart-trt` command. Commands import what they need when they run, so help is instant."""

import atexit
import os
import sys
from collections.abc import Sequence
from threading import Event
from typing import Annotated

import typer

from clikart_plugins.errors import ClikartError
from clikart_trt.cli.bench import bench
from clikart_trt.cli.build import build
from clikart_trt.cli.doctor import doctor
from clikart_trt.cli.export import export
from clikart_trt.cli.generate import generate
from clikart_trt.cli.inspect import inspect
from clikart_trt.cli.serve import serve
from clikart_trt.cli.verify import verify

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    # rich's help takes a tenth of a second to import, and its tracebacks print users' data.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (inspect, build, export, verify, generate, bench, serve, doctor):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"clikart-trt {version('clikart-trt')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Turn an ONNX decoder or a Hugging Face model into a TensorRT engine with a paged KV cache."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command and exits. A refusal is one message on standard error, and status 1."""
    succeeded = Event()
    if arguments is None:  # The process is ours. Registered first, this runs last.
        atexit.register(_exit_at_once, succeeded)
    try:
        app(args=arguments, prog_name="clikart-trt")
    except (ClikartError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
    except SystemExit as ending:
        if not ending.code:
            succeeded.set()
        raise


def _exit_at_once(succeeded: Event) -> None:
    """After a success, skips the 1.5 s in which Python takes torch and transformers apart."""
    if succeeded.is_set():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
