"""The `streamer` command. Slow imports are inside the commands that need them."""

import sys
import warnings
from typing import Annotated

import typer

from streamer import __version__
from streamer.errors import StreamerError, StreamerWarning

from ..logs import as_text
from . import doctor
from .checkpoints import bench, convert, folder, inspect, verify
from .daemon import alias, history, load, ls, rollback, serve, unload, watch
from .download import download
from .ready import ready
from .run import run
from .variables import unknown_variables

cli = typer.Typer(
    help="Stream model weights into memory, and keep them there for other processes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Its tracebacks can show local variables, such as keys.
)
for command in (run, serve, load, ls, ready, unload, alias, history, rollback, watch):
    cli.command()(command)
for command in (inspect, verify, convert, folder, download, bench, doctor.doctor):
    cli.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@cli.callback()
def _common_flags(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    if context.invoked_subcommand != "serve":  # The daemon puts them in its log.
        for message in unknown_variables(context.command):
            warnings.warn(message, StreamerWarning, stacklevel=1)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {as_text(message)}\n"
    try:
        cli(prog_name="streamer")
    except StreamerError as error:
        sys.exit(f"error: {as_text(error)}")
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] != "torch":
            raise
        sys.exit("error: this command needs torch, which is not installed; run `pip install torch`")
