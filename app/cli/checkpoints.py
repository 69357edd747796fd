"""The commands that read a checkpoint in this process, without a daemon."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

import streamer
from streamer.config import Config
from streamer.errors import OptionError, StreamerError, quote_all
from streamer.runtime.bridge import run_blocking
from streamer.spec import parse_spec
from streamer.stats import Stats, stats_to_json
from streamer.units import format_size, parse_size
from streamer.urls import parse_source

from ..logs import as_text
from .flags import Device, Json, Sources, Verify, flag, load_options
from .output import print_json, print_stats, print_table

_Version = Annotated[int | None, Option(help="A channel's version. By default, its newest.")]


@load_options("variant", "include", "exclude")
def inspect(sources: Sources, version: _Version = None, json: Json = False, **options: Any) -> None:
    """List a checkpoint's tensors, from its headers alone."""
    from streamer.api.inspection import read_headers

    spec = parse_spec(version=version, **options)
    found = run_blocking(read_headers(parse_source(sources), spec, Config(), lambda it: it.name))
    tensors = [(t.name, t.dtype, list(t.shape), t.bytes) for t in found.tensors.values()]
    if json:
        summary = {key: getattr(found, key) for key in ("format", "files", "bytes", "metadata")}
        listed = {n: {"dtype": d, "shape": s, "bytes": b} for n, d, s, b in tensors}
        return print_json(summary | {"tensors": listed})
    rows = [(name, dtype, shape, format_size(nbytes)) for name, dtype, shape, nbytes in tensors]
    print_table([("NAME", "DTYPE", "SHAPE", "SIZE"), *rows])
    print()
    total = f"{len(tensors)} tensors, {format_size(found.bytes)}, {found.format}"
    files = [("file", name) for name in found.files]
    metadata = [("metadata", f"{key}={value[:200]}") for key, value in found.metadata.items()]
    print_table([("total", total), *files, *metadata])


@load_options("variant", "key")
def verify(sources: Sources, version: _Version = None, json: Json = False, **options: Any) -> None:
    """Check every checksum that a checkpoint or its store carries, without loading it."""
    try:
        found = streamer.verify(sources, version=version, **options)
    except StreamerError as error:
        if json:
            print_json({"result": "failed", "code": error.code, "message": str(error)})
        raise
    checked = found.tensors - sum(map(len, found.unchecked.values()))
    result = "unchecked" if not found.checksums else "partial" if found.unchecked else "verified"
    if json:
        return print_json({"result": result, "checked_tensors": checked, **asdict(found)})
    if found.checksums:
        passed = ", ".join(f"{count} {name}" for name, count in found.checksums.items())
        print(f"{result}: {checked} of {found.tensors} tensors pass their checksums ({passed})")
    else:
        print("nothing to verify: the headers are valid, but there are no checksums")
    for file, names in found.unchecked.items():
        print(as_text(f"not checked: {len(names)} tensors of {file}: {quote_all(names, 3)}"))


@load_options()
def convert(
    sources: Sources,
    destination: Annotated[
        str, Argument(metavar="DEST", help="A file, a folder ending in /, or an s3:// URL.")
    ],
    format: Annotated[
        str | None, flag("FORMAT", "safetensors, tensorizer or pt. Else by the suffix.")
    ] = None,
    shard_size: Annotated[
        str | None, flag("SHARD_SIZE", "Write safetensors shards of this size, as 5G.")
    ] = None,
    verify: Annotated[bool, flag("VERIFY", "Check the source's checksums on the way.")] = True,
    new_key: Annotated[
        str | None, flag("NEW_KEY", "A passphrase for DEST. Prefer the variable.")
    ] = None,
    version: _Version = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Rewrite a checkpoint in another format or place, without holding it in memory."""
    options |= {"format": format, "shard_bytes": shard_size, "verify": verify, "new_key": new_key}
    done = streamer.convert(sources, destination, version=version, **options)
    if json:
        return print_json(asdict(done) | {"encrypted": new_key is not None})
    total = f"{done.tensors} tensors, {format_size(done.bytes)}, {done.format}"
    wrote = ("wrote", f"{total}, {'not ' * (new_key is None)}encrypted")
    source = ("source", "checksums match" if done.verified else "not verified")
    print_table([wrote, source, *(("file", path) for path in done.files)])


def folder(
    source: Annotated[str, Argument(help="A model's folder or URL, or a file within it.")],
    root: Annotated[
        Path | None, flag("FOLDER_ROOT", "Where the folders of remote models are kept.")
    ] = None,
    code: Annotated[bool, flag("CODE", "Also copy the .py files.", "--code")] = False,
    version: _Version = None,
    json: Json = False,
) -> None:
    """Make a local folder that stands for a model, and print its path."""
    path = streamer.model_folder(source, root=root, code=code, version=version)
    if json:
        return print_json({"folder": str(path)})
    print(path)


@load_options()
def bench(
    sources: Sources,
    device: Device = "cpu",
    verify: Verify = False,
    readers: Annotated[int | None, flag("READERS", "Ranges read at once.")] = None,
    chunk_bytes: Annotated[str, flag("CHUNK_BYTES", "The longest request.")] = "16MiB",
    staging_bytes: Annotated[str, flag("STAGING_BYTES", "The buffer pool.")] = "256MiB",
    gds: Annotated[bool, flag("GDS", "Try GPUDirect Storage.", "--gds")] = False,
    trace: Annotated[Path | None, flag("TRACE", "Write a timeline for Perfetto here.")] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Load a checkpoint once, in this process, and print the figures."""
    from streamer.loading.options import LoadOptions, parse_options
    from streamer.loading.trace import traced_load

    chunk, staging = parse_size(chunk_bytes), parse_size(staging_bytes)
    config = Config(readers=readers, chunk_bytes=chunk, staging_bytes=staging, gds=gds)
    reports: list[Stats] = []
    options |= {"device": device, "verify": verify, "progress": reports.append, "config": config}
    timeline = traced_load(parse_source(sources), parse_options(cast(LoadOptions, options)))
    if json:
        print_json(stats_to_json(reports[-1]))
    else:
        print_stats(reports[-1])
    if trace is not None:
        try:
            trace.write_text(timeline)
        except OSError as error:
            raise OptionError(f"cannot write the trace to {trace}: {error.strerror}") from None
