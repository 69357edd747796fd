"""`streamer serve`."""

import os
import signal
from pathlib import Path
from typing import Annotated

from typer import Option


def serve(
    host: Annotated[str | None, Option(help="Address to bind.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(help="0 picks a free one.", show_default="8470")] = None,
    socket: Annotated[Path | None, Option(help="Where clients attach.")] = None,
    preload: Annotated[
        list[str] | None, Option(metavar="[NAME=]SOURCE", help="Load and pin it before /readyz.")
    ] = None,
    host_memory: Annotated[
        str | None, Option(metavar="SIZE", help="The most weights in host memory.")
    ] = None,
    gpu_memory: Annotated[
        str | None, Option(metavar="SIZE", help="The most weights on each card.")
    ] = None,
    cache_dir: Annotated[Path | None, Option(help="Keep remote bytes here.")] = None,
    cache_size: Annotated[str | None, Option(metavar="SIZE", help="The cache's bound.")] = None,
    state_dir: Annotated[
        Path | None, Option(help="A folder on a tmpfs, where host models outlive the daemon.")
    ] = None,
    allow: Annotated[
        list[str] | None, Option(metavar="PREFIX", help="Read only under these paths and URLs.")
    ] = None,
    peer: Annotated[
        list[str] | None, Option(metavar="URL", help="Take models from the daemons at this URL.")
    ] = None,
    token_file: Annotated[Path | None, Option(help="Require the token in this file.")] = None,
    max_loads: Annotated[
        int | None, Option(help="Loads running or queued at once.", show_default="64")
    ] = None,
) -> None:
    """Run the daemon. Each flag also reads a variable, such as STREAMER_PORT."""
    flags = dict(locals())

    from ..server.settings import read_settings

    settings = read_settings(**flags)

    # Process 1 ignores a signal that it has no handler for, and importing torch takes seconds.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))

    from ..server import daemon

    daemon.serve(settings)
