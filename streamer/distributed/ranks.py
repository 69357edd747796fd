"""Keeping the ranks of a collective load in step, through failures too.

They move by votes. Each says that it is busy, that it is ready, or that it has failed, and data
follows only a vote in which all are ready. A busy rank votes all the same, from a thread of its
own. So silence means death, however slow a source or a consumer is, and a rank that fails tells
the others at the next vote, which leaves the group fit for further use.
"""

import json
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

import torch
import torch.distributed as dist

from streamer.errors import OptionError, SourceError, StreamerError, error_for
from streamer.runtime.job import Job, Stopped

from .failure_detector import FailureDetector
from .group import Collectives, Group

_BUSY = 0  # Above it: ready, with so many bytes to share. Below: failed, with so many to say.
_HEARTBEAT = 0.1

_in_use: dict[int, Job] = {}


class Ranks:
    """Calls block. Another rank's failure aborts the job."""

    def __init__(self, job: Job, group: Group) -> None:
        self.rank = group.handle.rank()
        self.device = group.device
        self._job = job
        self._world_ranks = dist.get_process_group_ranks(group.handle)
        self._turn = threading.Lock()
        self._over = threading.Event()
        self._roll = roll = FailureDetector(group.handle, job.config.timeout)
        job.add_cleanup(roll.close)  # In case the next line raises.
        self._collectives = Collectives(group, roll.patience, lambda: roll.alarmed)
        self._heart = threading.Thread(target=self._beat, name="streamer-ranks", daemon=True)
        self._heart.start()

    def named(self, ranks: Sequence[int]) -> str:
        """By their numbers in the world, which are those in the launcher's logs."""
        shown = ", ".join(str(self._world_ranks[rank]) for rank in ranks[:8])
        more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
        return f"rank{'s' * (len(ranks) > 1)} {shown}{more}"

    def share(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, which is not empty."""
        with self._speaking():
            return list(self._collectives.gather_bytes(data, self._meet(len(data))).values())

    def exchange(self, buffers: Mapping[int, torch.Tensor]) -> None:
        """Fill each buffer from the rank that is its key."""
        with self._speaking():
            self._meet(1)
            self._collectives.broadcast(buffers)

    def finish(self) -> None:
        """No rank succeeds unless all do: another may hold the checksum for our bytes."""
        with self._speaking():
            self._meet(1)
            self._over.set()

    def leave(self, error: BaseException | None) -> None:
        """Unless the load is over for all, tell the others why it is for this rank."""
        notice = json.dumps(_notice(error)).encode()
        with suppress(Stopped), self._speaking():
            self._vote(-len(notice), notice)
        self._heart.join()
        self._roll.close()

    def _beat(self) -> None:
        with suppress(Stopped):
            while not self._over.wait(_HEARTBEAT):
                with self._speaking():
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
    def _speaking(self) -> Iterator[None]:
        with self._turn:
            if self._over.is_set():
                raise Stopped
            try:
                yield
            except (RuntimeError, TimeoutError) as cause:
                self._over.set()
                self._job.abort(self._lost(cause))
                # Only after the roll call, by when no other rank believes what it receives.
                self._collectives.abandon()
                raise Stopped from None

    def _lost(self, cause: Exception) -> SourceError:
        absent = self._roll.absent()
        detail = f" ({str(cause).splitlines()[0][:200]})" if str(cause) and not absent else ""
        return SourceError(
            f"{self.named(absent) if absent else 'a rank'} died, or was silent for "
            f"{self._roll.patience:.3g} s, in a collective load{detail}; see its log, or raise "
            "Config.timeout if it was only late, and make a new process group"
        )


@asynccontextmanager
async def joined(job: Job, group: Group | None) -> AsyncIterator[Ranks | None]:
    """The body succeeds on every rank, or raises on every rank."""
    if group is None:
        yield None
        return
    if _in_use.setdefault(id(group.handle), job) is not job:
        raise OptionError(
            "another load is using this process group; let it end, or give each a group of its own"
        )
    try:
        ranks = Ranks(job, group)
        cause: BaseException | None = None
        try:
            yield ranks
            await job.run(ranks.finish)
        except BaseException as error:
            cause = job.failure or error
            raise
        finally:
            await job.run(ranks.leave, cause)
            del cause
    finally:
        del _in_use[id(group.handle)]


def _notice(error: BaseException | None) -> tuple[str, str]:
    if isinstance(error, StreamerError):
        return error.code, str(error)
    if isinstance(error, Exception):  # Its text is not ours, and may hold anything.
        return SourceError.code, f"it raised {type(error).__name__}; see its log"
    return SourceError.code, "its load was cancelled, closed early or past its deadline"
