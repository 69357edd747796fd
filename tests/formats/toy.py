"""A toy format: a JSON manifest of tensors, whose pieces lie in raw files beside it."""

import json
import math
from itertools import product

from streamer.dtypes import dtype_named
from streamer.formats.index import Index, Piece, TensorEntry
from streamer.formats.parsing import truncated
from streamer.formats.pieces import assemble

SUFFIXES = (".toy",)


def matches(head):
    return head.startswith(b'{"toy": 1')


def read_index(source, context):
    manifest = json.loads(source.read(0, source.size))
    files = context.open_siblings(manifest["files"])
    entries = []
    for name, (dtype, shape, stored) in manifest["tensors"].items():
        dtype, pieces = dtype_named(dtype), []
        for corner, size, number, offset in stored:
            file, nbytes = files[number], math.prod(size) * dtype.itemsize
            if offset + nbytes > file.size:
                raise truncated(file, offset + nbytes)
            entry = TensorEntry(name, dtype, tuple(size), file, offset, nbytes)
            pieces.append(Piece(tuple(corner), entry))
        entries.append(assemble(name, tuple(shape), pieces))
    return Index(entries, [source], "toy")


def write(tensors, path, files=3):
    """Halve each tensor along every dimension, and spread the pieces over the files."""
    import torch

    contents, described, turn = [b""] * files, {}, 0
    for name, tensor in tensors.items():
        halves = [[(0, n // 2), (n // 2, n)] if n > 1 else [(0, n)] for n in tensor.shape]
        stored = []
        for box in product(*halves):
            piece = tensor[tuple(slice(*bounds) for bounds in box)]
            number, turn = turn % files, turn + 1
            stored.append([[start for start, _ in box], piece.shape, number, len(contents[number])])
            if piece.numel():
                contents[number] += piece.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        described[name] = [str(tensor.dtype), tensor.shape, stored]
    names = [f"part{number}.raw" for number in range(files)]
    for name, data in zip(names, contents, strict=True):
        (path.parent / name).write_bytes(data)
    path.write_text(json.dumps({"toy": 1, "files": names, "tensors": described}))
    return path
