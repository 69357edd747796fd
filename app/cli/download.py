"""`streamer download`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

import streamer
from streamer.protocol.daemon_api import DEFAULT_URL

from .flags import Json, TokenFile, Url, Verify, flag
from .output import print_json


def download(
    source: Annotated[str, Argument(help="A folder, a file, a channel or streamer://NAME.")],
    folder: Annotated[Path, Argument(help="The local folder that gets the files.")],
    include: Annotated[
        list[str] | None, flag("DOWNLOAD_INCLUDE", "Only paths that match this glob.")
    ] = None,
    exclude: Annotated[
        list[str] | None, flag("DOWNLOAD_EXCLUDE", "No paths that match this glob.")
    ] = None,
    version: Annotated[
        int | None, flag("CHANNEL_VERSION", "A channel's version. Else its newest.")
    ] = None,
    verify: Verify = False,
    url: Url = DEFAULT_URL,
    token_file: TokenFile = None,
    json: Json = False,
) -> None:
    """Copy every file of one version of a source into a folder, and print that folder."""
    path = streamer.download(
        source,
        folder,
        include=include or None,
        exclude=exclude,
        version=version,
        verify=verify,
        via=streamer.Client(url, token_file),
        progress=sys.stderr.isatty(),
    ).absolute()
    if json:
        return print_json({"folder": str(path)})
    print(path)
