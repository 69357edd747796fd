"""Agreeing between ranks on the version that all of them move to."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

from streamer.distributed.group import Collectives, Group
from streamer.errors import SourceError, StreamerError, error_for

from .feeds import Offer, Version


class Agreement:
    """Every rank calls `reach` the same number of times."""

    def __init__(self, group: Group, timeout: float) -> None:
        self._collectives = Collectives(group, timeout, lambda: False)
        self._timeout, self._broken = timeout, False

    def reach(
        self, mine: Offer | None, is_new: bool = False, failure: Exception | None = None
    ) -> tuple[bool, Version | None]:
        """Whether every rank can hold `mine` now, and if not, the version that all should stage.

        A `failure` is raised on the other ranks. `is_new` says that `mine` is staged, not held.
        """
        vote = 0
        if mine and not failure:
            vote = 1 + int.from_bytes(sha256(mine.key.encode(errors="replace")).digest()[:7])
        with self._exchanging():
            if set(self._collectives.gather_numbers(vote)) == {vote} and vote:
                return True, None
            staged = [mine.order, mine.version] if mine and is_new else None
            notice = json.dumps([staged, failure and _notice(failure)]).encode()
            sizes = self._collectives.gather_numbers(len(notice))
            notices = map(json.loads, self._collectives.gather_bytes(notice, sizes).values())
        offers, failures = zip(*notices, strict=True)
        for rank, failed in enumerate(() if failure else failures):
            if failed:
                raise error_for(failed[0], f"rank {rank} of the group failed: {failed[1]}")
        return False, max(filter(None, offers), key=lambda it: it[0], default=[0, None])[1]

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        # After an exchange that was left midway, a vote could be taken for that of another call.
        if not self._broken:
            self._broken = True
            try:
                yield
                self._broken = False
                return
            except (RuntimeError, TimeoutError):
                self._collectives.abandon()
        raise SourceError(
            f"a rank died, was interrupted, or did not call update() within {self._timeout:g} s; "
            "see its log, or raise Config.timeout, and follow with a new process group"
        )


def _notice(error: Exception) -> tuple[str, str]:
    if isinstance(error, StreamerError):
        return error.code, str(error)
    return SourceError.code, f"it raised {type(error).__name__}; see its log"
