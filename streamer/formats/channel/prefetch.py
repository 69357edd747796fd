"""Fetching small deltas into memory, in order, while their first blocks are being patched."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source
from streamer.sources.memory import BytesReader
from streamer.units import MiB

_REQUEST_BYTES = MiB
# With more requests for one file at once, a slow link would end them all late, and none early.
_FEWEST_REQUESTS, _MOST_REQUESTS = 4, 32


class _Prefetched(Source):
    """A read waits for the requests that cover it, and raises their errors."""

    def __init__(self, file: Source) -> None:
        self.name, self.size, self.version, self.file = file.name, file.size, file.version, file
        self.step = file.size + 1 if file.sequential else _REQUEST_BYTES
        self.pieces: list[Future[bytes]] = []

    def reader(self, offset: int, nbytes: int) -> Reader:
        pieces = []
        for number in range(offset // self.step, -(-(offset + nbytes) // self.step)):
            start = offset - number * self.step
            pieces.append(memoryview(self.pieces[number].result())[max(start, 0) : start + nbytes])
        return BytesReader(b"".join(pieces), 0, nbytes)


def prefetched(job: Job, files: Sequence[Source]) -> list[Source]:
    """The same files. Every delta of a chain starts at the first block, so they advance abreast."""
    copies = [_Prefetched(file) for file in files]
    requests = [(it, start) for it in copies for start in range(0, it.size, it.step)]
    threads = min(max(len(files), _FEWEST_REQUESTS), _MOST_REQUESTS)
    pool = ThreadPoolExecutor(threads, "streamer-deltas")
    job.add_cleanup(partial(pool.shutdown, cancel_futures=True))
    for it, start in sorted(requests, key=lambda request: request[1] / request[0].size):
        it.pieces.append(pool.submit(it.file.read, start, min(it.step, it.size - start)))
    return list(copies)
