"""Coverage-guided fuzzing of one parser, from the repository's root:

    python -m fuzz.fuzz_formats TARGET CORPUS_FOLDER [libFuzzer flags, as -max_total_time=600]

An input is indexed, and then every byte that the index points to is read and every view is made.
"""

import os
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris
import torch

from .running import run

with atheris.instrument_imports(include=["streamer.formats"]):
    from streamer.formats import index_file
    from streamer.formats.parsing import Context
    from streamer.formats.pytorch.tree import flatten
    from streamer.formats.pytorch.unpickler import unpickle
    from streamer.formats.pytorch.vocabulary import PickleError, Vocabulary

from streamer.config import Config
from streamer.devices.tensors import to_torch
from streamer.errors import FormatError, IntegrityError
from streamer.runtime.job import Job
from streamer.sources.local import FileSource
from tests.formats.mutation import seed_file, seed_pickle
from tests.formats.writers import KEY

SEEDS = {
    "safetensors": ["safetensors", "summed"],
    "tensorizer": ["tensorizer", "encrypted"],
    "zip": ["zip", "rezipped", "deflated"],
    "legacy": ["legacy"],
    "pickle": [],  # On its own, since in an archive its CRC would refuse nearly every mutant.
}
MOST_READ = 1 << 20
FILE = os.memfd_create("input")


def as_source(data):
    os.ftruncate(FILE, 0)
    os.pwrite(FILE, data, 0)
    return FileSource(FILE, "input")


def make_view(dtype, shape, nbytes, view):
    """torch raises if the parser let through a shape or a view that its storage cannot hold."""
    dtype = to_torch(dtype)
    if not nbytes:
        assert torch.empty(shape, dtype=dtype, device="meta").numel() == 0
    elif nbytes <= MOST_READ:
        flat = torch.frombuffer(bytearray(nbytes), dtype=dtype)
        flat.view(shape) if view is None else flat.as_strided(shape, view.stride, view.offset)


def fuzz_file(data):
    source = as_source(data)
    for verify in (False, True):
        job = Job(Config())
        try:
            index = index_file(source, Context(job, lambda _: [], verify, KEY))
            for _, dtype, shape, plain, offset, nbytes, view, _ in index.entries:
                assert 0 <= offset <= offset + nbytes <= plain.size
                make_view(dtype, shape, nbytes, view)
                plain.read(offset, min(nbytes, MOST_READ))
            for check in index.checks:
                assert 0 <= check.start <= check.stop <= check.source.size
        except (FormatError, IntegrityError):
            pass
        finally:
            job.close()


def fuzz_pickle(data):
    job, source = Job(Config()), as_source(b"")
    vocabulary = Vocabulary(job, source)
    with suppress(PickleError, FormatError):
        root, _ = unpickle(data, 0, vocabulary)
        for tensor in flatten(root, vocabulary, len(data)).values():
            assert tensor.nbytes <= tensor.storage.nbytes
            make_view(tensor.dtype, tensor.shape, tensor.nbytes, tensor.view)


def main():
    target, corpus, *flags = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.bin")
        seeds = {kind: seed_file(kind, path) for kind in SEEDS[target]}
        if target == "pickle":
            seeds = {f"protocol-{n}": seed_pickle(path, n) for n in (1, 2, 5)}
    warnings.simplefilter("ignore")
    run(fuzz_pickle if target == "pickle" else fuzz_file, seeds, corpus, flags)


if __name__ == "__main__":
    main()
