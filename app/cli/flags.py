"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Sources = Annotated[
    list[str], Argument(metavar="SOURCE...", help="A file, index, folder or URL, or several files.")
]
Json = Annotated[bool, Option("--json", envvar="STREAMER_JSON", help="Print JSON.")]
Url = Annotated[str, Option(envvar="STREAMER_URL", help="The daemon's address.")]
TokenFile = Annotated[
    Path | None, Option(envvar="STREAMER_TOKEN_FILE", help="A file with the daemon's token.")
]
Device = Annotated[str, Option(envvar="STREAMER_DEVICE", help="cpu, cuda or cuda:N.")]
Dtype = Annotated[str | None, Option(envvar="STREAMER_DTYPE", help="Cast floats, as to bfloat16.")]
Variant = Annotated[
    str | None, Option(envvar="STREAMER_VARIANT", help="One of a folder's weight sets, as fp16.")
]
Include = Annotated[
    list[str] | None, Option(envvar="STREAMER_INCLUDE", help="Only names that match this glob.")
]
Exclude = Annotated[
    list[str] | None, Option(envvar="STREAMER_EXCLUDE", help="No names that match this glob.")
]
Verify = Annotated[
    bool, Option("--verify", envvar="STREAMER_VERIFY", help="Check every checksum there is.")
]
Key = Annotated[
    str | None,
    Option(envvar="STREAMER_KEY", help="An encrypted file's passphrase. Prefer the variable."),
]
