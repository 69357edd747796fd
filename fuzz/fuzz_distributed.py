"""Coverage-guided fuzzing of torch's distributed checkpoints, from the repository's root:

    python -m fuzz.fuzz_distributed TARGET CORPUS_FOLDER [libFuzzer flags, as -max_total_time=600]

The input replaces one file of a valid checkpoint: `metadata`, `distcp`, `zstd` or `rank-file`. The
checkpoint is indexed and joined, and then every byte that the index points to is read.
"""

import math
import os
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import atheris

from tests.formats.distributed import seed_checkpoint

from .running import run

with atheris.instrument_imports(include=["streamer.formats"]):
    from streamer.formats import index_file
    from streamer.formats.distributed import rank_files
    from streamer.formats.joined import with_pieces_joined
    from streamer.formats.parsing import Context

from streamer.config import Config
from streamer.errors import FormatError, NotFoundError
from streamer.regions import extent, row_major
from streamer.runtime.job import Job
from streamer.sources.local import FileSource

MOST_READ = 1 << 20


def index_of(job, files):
    def open_siblings(paths):
        if not files.keys() >= set(paths):
            raise NotFoundError(paths)
        return [files[path] for path in paths]

    context = Context(job, open_siblings, verify=True)
    if ".metadata" in files:
        return index_file(files[".metadata"], context)
    return rank_files.join({name: index_file(file, context) for name, file in files.items()})


def read(entry):
    stride = entry.view.stride if entry.view else row_major(entry.shape)
    assert extent(entry.shape, stride) * entry.dtype.itemsize <= entry.nbytes
    assert 0 <= entry.offset <= entry.offset + entry.nbytes <= entry.source.size
    entry.source.read(entry.offset, min(entry.nbytes, MOST_READ))


def fuzz(descriptors, target, data):
    os.ftruncate(descriptors[target], 0)
    os.pwrite(descriptors[target], data, 0)
    job, files = Job(Config()), {name: FileSource(fd, name) for name, fd in descriptors.items()}
    for file in files.values():
        file.cached = True  # So that no threads are started.
    try:
        index = with_pieces_joined(index_of(job, files))
        for entry in index.entries:
            parts = [piece.entry for piece in entry.pieces] or [entry]
            assert sum(math.prod(it.shape) for it in parts) == math.prod(entry.shape)
            for part in parts:
                read(part)
        for check in index.checks:
            assert 0 <= check.start <= check.stop <= check.source.size
    except (FormatError, NotFoundError):
        pass
    finally:
        job.close()


def main():
    target, corpus, *flags = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        file, _ = seed_checkpoint(target, Path(folder))
        seeds = {"seed": file.read_bytes()}
        descriptors = {it.name: os.open(it, os.O_RDWR) for it in sorted(Path(folder).iterdir())}
    warnings.simplefilter("ignore")
    run(partial(fuzz, descriptors, file.name), seeds, corpus, flags)


if __name__ == "__main__":
    main()
