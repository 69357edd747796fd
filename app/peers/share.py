"""What this daemon can offer its peers of one copy of a model.

A version that is only a time and a size can stand for two contents, and those must never be joined.
So a peer gets such a range in two cases only. Either the origin sent it after that peer's own load
began, which is as good as the peer reading it. Or the peer takes every range from one lineage.
"""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from . import Call
from .rendezvous import Callers
from .schedule import Schedule, Status


def new_lineage() -> str:
    return secrets.token_hex(8)


@dataclass
class Share:
    etag: str
    schedule: Schedule | None = None
    """Set while it is loading."""
    received: Callable[[], int] = int
    lineage: str = field(default_factory=new_lineage)
    """Empty while a load may join the origin's ranges with those of any peer."""
    numbers: dict[range, int] = field(default_factory=dict)
    checksums: dict[range, str] = field(default_factory=dict)
    """Of the ranges that have arrived, as their owners took them."""
    asked: dict[int, float] = field(default_factory=dict)
    """When the origin was asked for each range, on this daemon's clock."""

    @property
    def is_copying(self) -> bool:
        """It takes every range from one lineage, and so none from the origin."""
        return self.schedule is not None and bool(self.lineage)

    def status(self, instance: str, call: Call, now: float) -> Status:
        status = Status(instance, "ready", have=-1, lineage=self.lineage)
        if schedule := self.schedule:
            status = status._replace(
                state="loading",
                began=schedule.began,
                have=schedule.have,
                claimed=schedule.claimed,
                owning=schedule.owning and not self.is_copying,
                received=self.received(),
            )
        if not call.weak or (call.lineage and call.lineage == self.lineage):
            return status
        began = math.inf if call.lineage else now - call.age
        fresh = sum(1 << number for number, asked in self.asked.items() if asked >= began)
        have, claimed = status.have, status.claimed
        return status._replace(
            have=have & fresh, claimed=claimed & fresh, stale=(have | claimed) & ~fresh
        )

    def offers(self, span: range, status: Status) -> bool:
        """Whether a peer that was told `status` may have these bytes."""
        number = self.numbers.get(span)
        return status.have == -1 or (number is not None and bool(status.have >> number & 1))

    def age_of(self, span: range, now: float) -> float:
        return now - self.asked.get(self.numbers.get(span, -1), -math.inf)


def answer(
    instance: str, share: Share | None, callers: Callers, call: Call, address: str, now: float
) -> Status:
    """Take note of a peer's question, and tell it of this daemon and of other loaders."""
    status = share.status(instance, call, now) if share else Status(instance)
    if call.instance == instance:
        return status
    loaders = callers.loaders()
    callers.add((address, call.began), now)
    if share and share.schedule:
        caller = Status(call.instance, "loading", call.began, owning=call.owning)
        share.schedule.called(address, caller, now)
        loaders += share.schedule.earliest
    return status._replace(loaders=list(dict.fromkeys(loaders)))
