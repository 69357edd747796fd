"""`--reserve`: shared memory that is faulted in before a load asks for it.

Most of a warm load's time goes to the kernel, which zeroes each page at its first touch. The
reserve is one segment whose pages have had that touch. A load takes the whole segment, and the next
reserve is a new one. So no memory is used twice, and a model's padding holds only zeros.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future

from streamer.resident.segments import HostSegment

_SMALLEST_TAKER = 64  # A load of less than this fraction of the reserve leaves it for a larger one.


class Reserve:
    """Use it on the loop. The slow work is queued on `worker`, which must have one thread."""

    def __init__(self, worker: Executor) -> None:
        self.nbytes = 0
        self._worker = worker
        self._segment: HostSegment | None = None

    async def grow(self, nbytes: int, make_segment: Callable[[], HostSegment]) -> None:
        """Fault in more, up to `nbytes` in all. A new segment has the largest size to come."""
        self._segment = self._segment or make_segment()
        start, self.nbytes = self.nbytes, nbytes
        await asyncio.wrap_future(self._worker.submit(self._segment.fault_in, start, nbytes))

    def shrink(self, nbytes: int) -> Future[None]:
        """Keep only `nbytes`. The rest is free once the future is done."""
        segment, self.nbytes = self._segment, nbytes
        assert segment is not None
        if nbytes:
            return self._worker.submit(segment.resize, nbytes)
        self._segment = None
        return self._worker.submit(segment.close)

    def suits(self, size: int) -> bool:
        return 0 < self.nbytes <= size * _SMALLEST_TAKER

    def take(self, size: int) -> tuple[HostSegment, Future[None]]:
        """The segment, which is the caller's to close. It has `size` once the future is done."""
        segment, self._segment, self.nbytes = self._segment, None, 0
        assert segment is not None
        return segment, self._worker.submit(segment.resize, size)
