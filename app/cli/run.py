"""The command that starts another, with its model on the way."""

import math
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from streamer.errors import OptionError, StreamerWarning

from .flags import TokenFile, Verify, flag, load_options


@load_options("variant", "key")
def run(
    source: Annotated[str, Argument(help="A model's folder or URL, or a file in it.")],
    command: Annotated[
        list[str], Argument(metavar="-- COMMAND...", help="{} in it becomes the model's folder.")
    ],
    url: Annotated[str | None, flag("URL", "Have this daemon hold the model.")] = None,
    token_file: TokenFile = None,
    code: Annotated[bool, flag("CODE", "Copy the model's .py files too.", "--code")] = False,
    verify: Verify = False,
    version: Annotated[int | None, Option(help="One version of a channel.")] = None,
    refresh: Annotated[
        bool, flag("REFRESH", "Read the origin again, whatever is held.", "--refresh")
    ] = False,
    cache_dir: Annotated[Path | None, flag("CACHE_DIR", "Keep remote bytes here.")] = None,
    host_memory: Annotated[
        str | None, flag("HOST_MEMORY", "The most weights to fetch ahead.", metavar="SIZE")
    ] = None,
    linger: Annotated[
        float, flag("LINGER", "Keep them this long after the last read.", metavar="SECONDS")
    ] = 10,
    **options: Any,
) -> None:
    """Start a command, and fetch its model while it starts."""
    from streamer.config import Config
    from streamer.protocol.client import DaemonClient
    from streamer.spec import parse_spec
    from streamer.units import parse_size
    from streamer.urls import expand_home, parse_source, scheme_of

    from ..running.command import trusts_code
    from ..running.main import run_command
    from ..running.settings import RunSettings

    if math.isnan(linger) or linger < 0:
        raise OptionError(f"--linger must be a number of seconds, not {linger}")
    if url and cache_dir:
        message = "the daemon does the fetching, so it is the daemon that needs --cache-dir"
        warnings.warn(message, StreamerWarning, stacklevel=1)
    [source] = parse_source(source)
    settings = RunSettings(
        source=source if scheme_of(source) else str(Path(expand_home(source)).absolute()),
        command=command,
        spec=parse_spec(verify=verify, version=version, **options),
        config=Config(refresh=refresh, cache_dir=cache_dir),
        code=code or trusts_code(command),
        client=DaemonClient(url, token_file),
        uses_daemon=bool(url),
        host_memory=None if host_memory is None else parse_size(host_memory),
        linger=linger,
    )
    run_command(settings)
