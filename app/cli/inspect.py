"""`streamer inspect`."""

from streamer.config import Config
from streamer.runtime.bridge import run_blocking
from streamer.spec import parse_spec
from streamer.units import format_size
from streamer.urls import parse_source

from . import flags
from .output import print_json, print_table


def inspect(
    sources: flags.Sources,
    variant: flags.Variant = None,
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    json: flags.Json = False,
) -> None:
    """List a checkpoint's tensors, from its headers alone."""
    from streamer.api.inspection import read_headers

    spec = parse_spec(variant=variant, include=include or None, exclude=exclude)
    found = run_blocking(read_headers(parse_source(sources), spec, Config(), lambda it: it.name))
    tensors = [(t.name, t.dtype, list(t.shape), t.bytes) for t in found.tensors.values()]
    if json:
        print_json(
            {
                "format": found.format,
                "files": found.files,
                "bytes": found.bytes,
                "metadata": found.metadata,
                "tensors": {n: {"dtype": d, "shape": s, "bytes": b} for n, d, s, b in tensors},
            }
        )
        return
    rows = [(name, dtype, shape, format_size(nbytes)) for name, dtype, shape, nbytes in tensors]
    print_table([("NAME", "DTYPE", "SHAPE", "SIZE"), *rows])
    print()
    total = f"{len(tensors)} tensors, {format_size(found.bytes)}, {found.format}"
    files = [("file", name) for name in found.files]
    metadata = [("metadata", f"{key}={value[:200]}") for key, value in found.metadata.items()]
    print_table([("total", total), *files, *metadata])
