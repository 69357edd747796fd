"""The `streamer` command."""

import sys
import warnings
from typing import Annotated

import typer

from streamer import __version__
from streamer.errors import StreamerError

from .commands.bench import bench
from .commands.convert import convert
from .commands.doctor import doctor
from .commands.folder import folder
from .commands.inspect import inspect
from .commands.models import load, ls, unload
from .commands.output import as_text
from .commands.serve import serve
from .commands.verify import verify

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
