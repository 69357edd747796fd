"""`streamer convert`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import streamer
from streamer.units import format_size

from . import flags
from .output import print_json, print_table


def convert(
    sources: flags.Sources,
    destination: Annotated[
        str, Argument(metavar="DEST", help="A file, a folder ending in /, or an s3:// URL.")
    ],
    format: Annotated[
        str | None,
        Option(envvar="STREAMER_FORMAT", help="safetensors, tensorizer or pt. Else by the suffix."),
    ] = None,
    shard_size: Annotated[
        str | None,
        Option(envvar="STREAMER_SHARD_SIZE", help="Write safetensors shards of this size, as 5G."),
    ] = None,
    dtype: flags.Dtype = None,
    variant: flags.Variant = None,
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    verify: Annotated[
        bool, Option(envvar="STREAMER_VERIFY", help="Check the source's checksums on the way.")
    ] = True,
    key: flags.Key = None,
    new_key: Annotated[
        str | None,
        Option(envvar="STREAMER_NEW_KEY", help="A passphrase for DEST. Prefer the variable."),
    ] = None,
    json: flags.Json = False,
) -> None:
    """Rewrite a checkpoint in another format or place, without holding it in memory."""
    done = streamer.convert(
        sources,
        destination,
        format=format,
        shard_bytes=shard_size,
        dtype=dtype,
        variant=variant,
        include=include or None,
        exclude=exclude,
        verify=verify,
        key=key,
        new_key=new_key,
    )
    if json:
        print_json(asdict(done) | {"encrypted": new_key is not None})
        return
    total = f"{done.tensors} tensors, {format_size(done.bytes)}, {done.format}"
    print_table(
        [
            ("wrote", f"{total}, {'not ' * (new_key is None)}encrypted"),
            ("source", "checksums match" if done.verified else "not verified"),
            *(("file", path) for path in done.files),
        ]
    )
