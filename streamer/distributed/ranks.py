"""Keeping the ranks of a collective load in step, through failures too.

They move by votes. Each says that it is busy, that it is ready, or that it has failed, and data
follows only a vote in which all are ready. A busy rank votes all the same, from a thread of its
own. So silence means death, however slow a source or a consumer is, and a rank that fails tells
the others at the next vote, which leaves the group fit for further use.
"""

import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from typing import Self
from weakref import WeakValueDictionary

import torch.distributed as dist

from streamer.devices.memory import Memory
from streamer.devices.tensors import as_tensor
from streamer.errors import OptionError, SourceError, StreamerError, error_for
from streamer.runtime.job import Job, Stopped

from .failure_detector import FailureDetector
from .group import Collectives, Group

# A positive vote means ready, with that many bytes to send. A negative vote means failed, with an
# error message of that many bytes.
_BUSY = 0
_HEARTBEAT = 0.1

_in_use: "WeakValueDictionary[int, Ranks]" = WeakValueDictionary()


class Ranks:
    """This rank's part in a collective load. Its calls block.

    The body of `async with` succeeds on every rank, or raises on every rank. Another rank's
    failure aborts the job.
    """

    def __init__(self, job: Job, group: Group) -> None:
        if _in_use.setdefault(id(group.handle), self) is not self:
            raise OptionError(
                "another load is using this process group; let it end, or give each a group of "
                "its own"
            )
        self._handle = group.handle
        self.rank = group.handle.rank()
        self.device = group.device
        self._job = job
        self._world_ranks = dist.get_process_group_ranks(group.handle)
        self._turn = threading.Lock()
        self._over = threading.Event()
        self._detector = detector = FailureDetector(group.handle, job.config.timeout)
        job.add_cleanup(detector.close)  # In case the next line raises.
        self._collectives = Collectives(group, detector.patience, lambda: detector.alarmed)
        self._heartbeat = threading.Thread(target=self._beat, name="streamer-ranks", daemon=True)
        self._heartbeat.start()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is None:
                await self._job.run(self.finish)
        except BaseException as late:
            error = late
            raise
        finally:
            await self._job.run(self.leave, self._job.failure or error)

    def named(self, ranks: Sequence[int]) -> str:
        """Name ranks by their global numbers, which are those in the launcher's logs."""
        shown = ", ".join(str(self._world_ranks[rank]) for rank in ranks[:8])
        more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
        return f"rank{'s' * (len(ranks) > 1)} {shown}{more}"

    def all_gather(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, which is not empty."""
        with self._voting():
            return list(self._collectives.gather_bytes(data, self._meet(len(data))).values())

    def exchange(self, buffers: Mapping[int, Memory]) -> None:
        """Fill each buffer from the rank that is its key."""
        with self._voting():
            self._meet(1)
            self._collectives.broadcast({rank: as_tensor(it) for rank, it in buffers.items()})

    def finish(self) -> None:
        """Wait until every rank has succeeded, since another may hold the checksum of our bytes."""
        with self._voting():
            self._meet(1)
            self._over.set()

    def leave(self, error: BaseException | None) -> None:
        """Tell the other ranks why this one is leaving, unless the load has ended for them all."""
        notice = json.dumps(_notice(error)).encode()
        with suppress(Stopped), self._voting():
            self._vote(-len(notice), notice)
        self._heartbeat.join()
        self._detector.close()
        del _in_use[id(self._handle)]

    def _beat(self) -> None:
        with suppress(Stopped):
            while not self._over.wait(_HEARTBEAT):
                with self._voting():
                    self._vote(_BUSY)

    def _meet(self, size: int) -> list[int]:
        while True:
            self._job.raise_if_cancelled()
            if _BUSY not in (votes := self._vote(size)):
                return votes

    def _vote(self, mine: int, notice: bytes = b"") -> list[int]:
        votes = self._collectives.gather_numbers(mine)
        if min(votes) >= _BUSY:
            return votes
        notices = self._collectives.gather_bytes(notice, [max(0, -vote) for vote in votes])
        self._over.set()
        if not notice:
            code, message = json.loads(notices[min(notices)])
            self._job.abort(error_for(code, f"{self.named([min(notices)])} failed: {message}"))
        raise Stopped

    @contextmanager
    def _voting(self) -> Iterator[None]:
        with self._turn:
            if self._over.is_set():
                raise Stopped
            try:
                yield
            except (RuntimeError, TimeoutError) as cause:
                self._over.set()
                self._job.abort(self._lost(cause))
                # Abort only now that the alarm is raised, so that no rank trusts what it receives.
                self._collectives.abandon()
                raise Stopped from None

    def _lost(self, cause: Exception) -> SourceError:
        absent = self._detector.absent()
        detail = f" ({str(cause).splitlines()[0][:200]})" if str(cause) and not absent else ""
        return SourceError(
            f"{self.named(absent) if absent else 'a rank'} died, or was silent for "
            f"{self._detector.patience:.3g} s, in a collective load{detail}; see its log, or raise "
            "Config.timeout if it was only late, and make a new process group"
        )


def joined(job: Job, group: Group | None) -> AbstractAsyncContextManager[Ranks | None]:
    return nullcontext() if group is None else Ranks(job, group)


def _notice(error: BaseException | None) -> tuple[str, str]:
    if isinstance(error, StreamerError):
        return error.code, str(error)
    if isinstance(error, Exception):  # Its text is not ours, and may hold anything.
        return SourceError.code, f"it raised {type(error).__name__}; see its log"
    return SourceError.code, "its load was cancelled, closed early or past its deadline"
