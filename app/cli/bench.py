"""`streamer bench`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from streamer.config import Config
from streamer.errors import OptionError
from streamer.stats import Stats, stats_to_json
from streamer.units import parse_size
from streamer.urls import parse_source

from . import flags
from .output import print_json, print_stats


def bench(
    sources: flags.Sources,
    device: flags.Device = "cpu",
    dtype: flags.Dtype = None,
    variant: flags.Variant = None,
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    verify: flags.Verify = False,
    key: flags.Key = None,
    readers: Annotated[
        int | None, Option(envvar="STREAMER_READERS", help="Ranges read at once.")
    ] = None,
    chunk_bytes: Annotated[
        str, Option(envvar="STREAMER_CHUNK_BYTES", help="The longest request.")
    ] = "16MiB",
    staging_bytes: Annotated[
        str, Option(envvar="STREAMER_STAGING_BYTES", help="The buffer pool.")
    ] = "256MiB",
    gds: Annotated[
        bool, Option("--gds", envvar="STREAMER_GDS", help="Try GPUDirect Storage.")
    ] = False,
    trace: Annotated[
        Path | None, Option(envvar="STREAMER_TRACE", help="Write a timeline for Perfetto here.")
    ] = None,
    json: flags.Json = False,
) -> None:
    """Load a checkpoint once, in this process, and print the figures."""
    from streamer.loading.options import parse_options
    from streamer.loading.trace import traced_load

    config = Config(
        readers=readers,
        chunk_bytes=parse_size(chunk_bytes),
        staging_bytes=parse_size(staging_bytes),
        gds=gds,
    )
    reports: list[Stats] = []
    options = parse_options(
        {
            "device": device,
            "dtype": dtype,
            "variant": variant,
            "include": include or None,
            "exclude": exclude,
            "verify": verify,
            "key": key,
            "progress": reports.append,
            "config": config,
        }
    )
    timeline = traced_load(parse_source(sources), options)
    if json:
        print_json(stats_to_json(reports[-1]))
    else:
        print_stats(reports[-1])
    if trace is not None:
        try:
            trace.write_text(timeline)
        except OSError as error:
            raise OptionError(f"cannot write the trace to {trace}: {error.strerror}") from None
