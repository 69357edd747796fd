"""`streamer folder`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import streamer

from . import flags
from .output import print_json


def folder(
    source: Annotated[str, Argument(help="A model's folder or URL, or a file within it.")],
    root: Annotated[
        Path | None,
        Option(envvar="STREAMER_FOLDER_ROOT", help="Where the folders of remote models are kept."),
    ] = None,
    json: flags.Json = False,
) -> None:
    """Fetch a model's config and tokenizer files, and print the folder that holds them."""
    path = streamer.model_folder(source, root=root)
    if json:
        print_json({"folder": str(path)})
    else:
        print(path)
