"""The `streamer` command."""

import sys
import warnings
from typing import Annotated

import typer

from streamer import __version__
from streamer.errors import StreamerError

from .bench import bench
from .convert import convert
from .doctor import doctor
from .folder import folder
from .inspect import inspect
from .models import load, ls, unload
from .output import as_text
from .serve import serve
from .verify import verify

cli = typer.Typer(
    help="Stream model weights into memory, and keep them there for other processes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Its tracebacks can show locals, and so keys.
)
for command in (serve, load, ls, unload, inspect, verify, convert, folder, bench, doctor):
    cli.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@cli.callback()
def _common_flags(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {as_text(message)}\n"
    try:
        cli(prog_name="streamer")
    except StreamerError as error:
        sys.exit(f"error: {as_text(error)}")
