"""`streamer verify`."""

from dataclasses import asdict

import streamer
from streamer.errors import StreamerError, quote_all

from . import flags
from .output import as_text, print_json


def verify(
    sources: flags.Sources,
    variant: flags.Variant = None,
    key: flags.Key = None,
    json: flags.Json = False,
) -> None:
    """Check every checksum that a checkpoint or its store carries, without loading it."""
    try:
        found = streamer.verify(sources, variant=variant, key=key)
    except StreamerError as error:
        if json:
            print_json({"result": "failed", "code": error.code, "message": str(error)})
        raise
    checked = found.tensors - sum(map(len, found.unchecked.values()))
    result = "unchecked" if not found.checksums else "partial" if found.unchecked else "verified"
    if json:
        print_json({"result": result, "checked_tensors": checked, **asdict(found)})
        return
    if found.checksums:
        passed = ", ".join(f"{count} {name}" for name, count in found.checksums.items())
        print(f"{result}: {checked} of {found.tensors} tensors pass their checksums ({passed})")
    else:
        print("nothing to verify: the headers are valid, but there are no checksums")
    for file, names in found.unchecked.items():
        print(as_text(f"not checked: {len(names)} tensors of {file}: {quote_all(names, 3)}"))
