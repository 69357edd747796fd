"""Where each tensor lies in a segment, as JSON rows."""

import json
from collections.abc import Iterable

from streamer.dtypes import DTYPES
from streamer.errors import DaemonError, quote
from streamer.regions import Placed, View


def encode_table(placed: Iterable[Placed]) -> bytes:
    rows = [(name, dtype.name, *rest) for name, dtype, *rest in placed]
    return json.dumps(rows, separators=(",", ":")).encode()


def decode_table(table: bytes) -> list[Placed]:
    try:
        return [
            (name, DTYPES[dtype], tuple(shape), at, nbytes, view and View(view[0], tuple(view[1])))
            for name, dtype, shape, at, nbytes, view in json.loads(table)
        ]
    except KeyError as error:
        raise DaemonError(
            f"the model has the dtype {quote(error.args[0])}; upgrade this process's streamer"
        ) from None
