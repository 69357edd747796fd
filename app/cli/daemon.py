"""The commands that run the daemon, or talk to it."""

import os
import signal
import sys
from contextlib import closing, suppress
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import streamer
from streamer.config import Config
from streamer.errors import DaemonError
from streamer.protocol.daemon_api import DEFAULT_URL
from streamer.protocol.status import ModelStatus, status_to_json
from streamer.runtime.job import Job

from ..logs import as_text
from .flags import Device, Json, Sources, TokenFile, Url, Verify, flag, load_options
from .listing import move_line, print_activity, print_history, print_models
from .output import print_json, print_stats
from .variables import unknown_variables


def serve(
    context: Context,
    host: Annotated[str | None, Option(help="Address to bind.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(help="0 picks a free one.", show_default="8470")] = None,
    socket: Annotated[Path | None, Option(help="Where clients attach. It serves HTTP too.")] = None,
    preload: Annotated[
        list[str] | None, Option(metavar="[NAME=]SOURCE", help="Load and pin it before /readyz.")
    ] = None,
    follow: Annotated[
        list[str] | None,
        Option(metavar="NAME=CHANNEL", help="Keep the name on the channel's newest version."),
    ] = None,
    host_memory: Annotated[
        str | None, Option(metavar="SIZE", help="The most weights in host memory.")
    ] = None,
    gpu_memory: Annotated[
        str | None, Option(metavar="SIZE", help="The most weights on each GPU.")
    ] = None,
    reserve: Annotated[
        str | None, Option(metavar="SIZE", help="Keep this much host memory ready for a load.")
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
    tokens_file: Annotated[
        Path | None, Option(help="Also accept the scoped tokens in this JSON file.")
    ] = None,
    tls_cert: Annotated[Path | None, Option(help="Serve HTTPS, with this PEM chain.")] = None,
    tls_key: Annotated[Path | None, Option(help="The certificate's key.")] = None,
    peer_ca: Annotated[
        Path | None, Option(help="Check the certificates of peers against this CA.")
    ] = None,
    max_loads: Annotated[
        int | None, Option(help="Loads running or queued at once.", show_default="64")
    ] = None,
    log_level: Annotated[
        str | None, Option(metavar="LEVEL", help="From debug to error.", show_default="info")
    ] = None,
) -> None:
    """Run the daemon. Each flag also reads a variable, such as STREAMER_PORT."""
    flags = dict(locals())
    del flags["context"]
    from ..server.settings import read_settings

    settings = read_settings(**flags)
    # Handle SIGTERM before the slow imports, since a container's process 1 would ignore it.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    from ..server import daemon

    daemon.serve(settings, unknown_variables(context.find_root().command))


@load_options()
def load(
    sources: Sources,
    name: Annotated[str | None, flag("NAME", "Its id by default.")] = None,
    device: Device = "auto",
    verify: Verify = False,
    pin: Annotated[bool | None, flag("PIN", "Never evict it.")] = None,
    refresh: Annotated[
        bool, flag("REFRESH", "Read the origin again, whatever is held.", "--refresh")
    ] = False,
    version: Annotated[
        int | None, flag("CHANNEL_VERSION", "Of a channel.", show_default="the newest")
    ] = None,
    follow: Annotated[
        bool, Option("--follow", help="Keep --name on the channel's newest version.")
    ] = False,
    code: Annotated[bool, flag("CODE", "Keep the folder's Python files too.", "--code")] = False,
    progress: Annotated[
        bool | None, flag("PROGRESS", "Show a bar.", show_default="on a terminal")
    ] = None,
    wait: Annotated[bool, flag("WAIT", "Wait until it is ready.")] = True,
    url: Url = DEFAULT_URL,
    token_file: TokenFile = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Have the daemon hold a model."""
    options |= {"name": name, "device": device, "verify": verify, "pin": pin, "wait": wait}
    options |= {"version": version, "follow": follow, "code": code}
    progress = wait and sys.stderr.isatty() if progress is None else progress
    client = streamer.Client(url, token_file)
    status = client.load(sources, refresh=refresh, progress=progress, **options)
    if json:
        return print_json(status_to_json(status))
    print_models([status])
    if status.stats and status.stats.done:
        print()
        print_stats(status.stats)


def ls(url: Url = DEFAULT_URL, token_file: TokenFile = None, json: Json = False) -> None:
    """List the daemon's models, and what keeps it or a load from being ready."""
    models = (client := streamer.Client(url, token_file)).models()
    if json:
        return print_json([status_to_json(status) for status in models])
    print_models(models)
    with suppress(DaemonError), closing(Job(Config())) as job:  # An older daemon lacks the route.
        print_activity(client._async._api.call(job, "GET", "/activity"))


def alias(
    name: Annotated[str, Argument(help="The name to make or move.")],
    target: Annotated[str, Argument(help="A name or an id.")],
    url: Url = DEFAULT_URL,
    token_file: TokenFile = None,
    json: Json = False,
) -> None:
    """Point a name at a model that the daemon holds, in one step."""
    _print_status(streamer.Client(url, token_file).alias(name, target), json)


def history(
    name: str, url: Url = DEFAULT_URL, token_file: TokenFile = None, json: Json = False
) -> None:
    """List the weights that a name has had, the oldest first."""
    moves = streamer.Client(url, token_file).history(name)
    return print_json(list(map(vars, moves))) if json else print_history(moves)


def rollback(
    name: str, url: Url = DEFAULT_URL, token_file: TokenFile = None, json: Json = False
) -> None:
    """Give a name exactly the weights that it had before."""
    _print_status(streamer.Client(url, token_file).rollback(name), json)


def watch(
    name: str, url: Url = DEFAULT_URL, token_file: TokenFile = None, json: Json = False
) -> None:
    """Print a line for a name now, and another each time that it moves."""
    for status in streamer.Client(url, token_file).watch(name):
        print(dumps(status_to_json(status)) if json else move_line(status), flush=True)


def _print_status(status: ModelStatus, json: bool) -> None:
    return print_json(status_to_json(status)) if json else print_models([status])


def unload(
    name: Annotated[str, Argument(help="A name or an id.")],
    force: Annotated[bool, flag("FORCE", "Even with clients attached.", "--force")] = False,
    url: Url = DEFAULT_URL,
    token_file: TokenFile = None,
    json: Json = False,
) -> None:
    """Cancel or unload a model."""
    streamer.Client(url, token_file).unload(name, force=force)
    if json:
        return print_json({"unloaded": name})
    print(f"unloaded {as_text(name)}")
