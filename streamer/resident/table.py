"""Where each tensor lies in a segment, as JSON rows."""

import json
from collections.abc import Iterable
from functools import cache

import torch

from streamer.devices.tensors import Placed
from streamer.dtypes import dtype_name, dtype_named
from streamer.errors import DaemonError, quote
from streamer.formats.index import View


def encode_table(placed: Iterable[Placed]) -> bytes:
    name_of = cache(dtype_name)
    rows = [(name, name_of(dtype), *rest) for name, dtype, *rest in placed]
    return json.dumps(rows, separators=(",", ":")).encode()


def decode_table(table: bytes) -> list[Placed]:
    return [
        (name, _dtype(dtype), tuple(shape), start, nbytes, view and View(view[0], tuple(view[1])))
        for name, dtype, shape, start, nbytes, view in json.loads(table)
    ]


@cache
def _dtype(name: str) -> torch.dtype:
    dtype = dtype_named(name)
    if dtype is None:
        raise DaemonError(f"the model has the dtype {quote(name)}; upgrade this process's torch")
    return dtype
