"""Pure: whom one daemon asks, and where it gets each range of a model.

It is told what happens, and says what to do next. So the daemon and the simulation in the
benchmarks drive the same code. A set of ranges is a bit mask, and times are in seconds.

No range is read from the origin twice while all goes well. A daemon answers as a loader before it
asks anyone, and claims nothing until it has its answers. So of any two, at least one has seen the
other's claims, or is known to the other as an owner.
"""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal, NamedTuple

from streamer.units import MiB

from .rendezvous import OWNERS, Loader, earliest, ranges_won, trackers

TAKES_AT_ONCE = 8
SENDS_AT_ONCE = 16
MOST_CONTACTS = 96
"""The most peers that one load ever talks to."""
_ALL_ASKED = 32  # A list of up to this many is asked whole. It also bounds the blind guesses.
_NEIGHBOURS, _NEAR_NEIGHBOURS = 16, 12
_POLL_SECONDS, _SLOW_POLL_SECONDS = 0.03, 5.0  # The first is for each neighbour that is loading.
FIRST_ANSWER_SECONDS = 2.0
_BUSY_SECONDS = 0.1
_COLD_SECONDS, _PATIENCE_SECONDS = 2.0, 10.0
_CLAIMS_AT_ONCE = 2
_FIRST_CLAIM, _LARGEST_CLAIM = 4, 64  # In ranges.


class Status(NamedTuple):
    """What a peer says of one model."""

    instance: str
    state: Literal["idle", "loading", "ready"] = "idle"
    began: float = 0.0
    """As in `Loader`. Zero once it is ready."""
    have: int = 0
    claimed: int = 0
    """What it is reading from the origin."""
    stale: int = 0
    """What it has or claims but may not give to the asker, since the version is weak."""
    owning: bool = False
    received: int = 0
    """Grows with every byte that it gets."""
    lineage: str = ""
    """Copies with one lineage have the same bytes, even if their version is weak."""
    loaders: Sequence[Loader] = ()


@dataclass(slots=True)
class _Contact:
    address: str
    near: bool
    added: float
    sampled: bool
    """One of its regular neighbours, rather than a tracker or an owner."""
    status: Status | None = None
    due: float = 0.0
    """When to ask it next."""
    asking: bool = False
    asked: float = -math.inf
    """When `status` was asked for."""
    takes: int = 0
    busy_until: float = 0.0
    progress: tuple[int, float] = (0, math.inf)
    """What it had received, and when, as it last made headway on its claims."""
    wins: int | None = None


class Schedule:
    def __init__(
        self,
        key: str,
        instance: str,
        began: float,
        units: Sequence[int],
        random: Random,
        now: float,
    ) -> None:
        """`began` is as in `Loader`, and `units` as in `Ranges`."""
        self.began = began
        self._key, self._instance, self._units, self._random = key, instance, units, random
        self.wanted = self._all = (1 << len(units)) - 1
        self.claimed = self._taking = 0
        self.owning = True
        self.unawaited: Container[str] = ()
        """Peers whose first answer it does not wait for."""
        self._members: Mapping[str, bool] = {}
        self._contacts: dict[str, _Contact] = {}
        self._dropped: dict[str, str] = {}
        """The instance that each had, if it ever answered."""
        self._loaders: dict[str, float] = {}
        self.earliest: list[Loader] = []
        self._calls: dict[str, tuple[float, Status]] = {}
        self._guesses = self._claims = 0
        self._claim_size, self._quickest = 0, math.inf
        self._gained = self._served = now
        """When it last got a range, and when it last saw that one was on its way from a peer."""

    @property
    def have(self) -> int:
        return self._all & ~self.wanted

    @property
    def statuses(self) -> dict[str, Status]:
        return {it.address: it.status for it in self._contacts.values() if it.status}

    def is_starved(self, now: float, *, patient: bool = False) -> bool:
        """Whether no range has come for long, and none is coming from a peer."""
        return not self._taking and now > self._gained + _PATIENCE_SECONDS * (1 + patient)

    def is_settled(self, now: float) -> bool:
        """Whether each peer has given its first answer, or has had the time to."""
        waited = now - FIRST_ANSWER_SECONDS
        awaited = (it for it in self._contacts.values() if it.address not in self.unawaited)
        return all(it.status or it.added < waited for it in awaited)

    # What happens.

    def set_members(
        self, members: Mapping[str, bool], callers: Iterable[Loader], now: float
    ) -> None:
        """`members` are the addresses that it may talk to, each with whether it is in this zone."""
        self._members, is_small = members, len(members) <= _ALL_ASKED
        self.learn(callers)
        for address in members if is_small else trackers(self._key, members):
            self._add(address, now, sampled=is_small)
        self._find_neighbours(now)

    def learn(self, loaders: Iterable[Loader]) -> None:
        """Hearsay adds no address to the members, since each peer that is asked gets the token."""
        for address, began in loaders:
            if address in self._loaders or address in self._dropped or began == self.began:
                continue
            contact = self._contacts.get(address)
            if address in self._members and not (contact and _is_idle(contact)):
                self._loaders[address] = began
                if len(self.earliest) < 2 * OWNERS or began < self.earliest[-1][1]:
                    self.earliest = earliest(dict(self.earliest) | {address: began})

    def called(self, address: str, status: Status, now: float) -> None:
        """A peer that loads the model has asked. It may be listed under another address."""
        if status.instance not in self._calls and self._dropped.get(address) not in (
            None,
            status.instance,
        ):
            del self._dropped[address]  # It was not listening yet, or it has restarted.
        self._calls[status.instance] = now, status
        for contact in self._contacts.values():
            if (old := contact.status) and old.instance == status.instance:
                if old.state == "idle":
                    contact.status, contact.due = status, now
                elif status.owning and not old.owning:
                    contact.status, contact.due = old._replace(owning=True), now
        self.learn([(address, status.began)])
        is_small = len(self._members) <= _ALL_ASKED
        if address in self._members and (is_small or (status.owning and self.owning)):
            self._add(address, now, sampled=is_small)

    def heard(self, address: str, status: Status, asked: float, now: float) -> None:
        """The answer to a question, or the status that came with a range."""
        if (contact := self._contacts.get(address)) is None or asked < contact.asked:
            return
        if status.instance == self._instance:
            self.drop(address)
            return
        called, as_caller = self._calls.get(status.instance, (-math.inf, status))
        if called >= asked and status.state == "idle":  # It has begun since it answered.
            status = as_caller._replace(loaders=status.loaders)
        if contact.status and contact.status.instance != status.instance:
            contact.wins = None
        contact.status, contact.asked, contact.due = status, asked, math.inf
        self.learn(status.loaders)
        if status.state == "idle":
            return self._forget(address)
        self.learn([(address, status.began)])
        if not status.claimed:
            contact.progress = status.received, math.inf
        elif contact.progress[1] == math.inf or status.received > contact.progress[0] + MiB:
            contact.progress = status.received, now
        if status.state == "loading":
            often = _POLL_SECONDS * max(3, min(len(self._contacts), _NEIGHBOURS))
            contact.due = now + (often if contact.sampled or self.owning else _SLOW_POLL_SECONDS)

    def ask_again(self) -> None:
        """What the peers have said of their ranges no longer applies."""
        for contact in self._contacts.values():
            contact.due = 0.0
            contact.status = contact.status and contact.status._replace(have=0)

    def answered(self, address: str) -> None:
        """A question has ended, in any way."""
        if contact := self._contacts.get(address):
            contact.asking = False

    def drop(self, address: str) -> bool:
        """Talk no more to a peer. Returns False if it was dropped already."""
        contact = self._contacts.pop(address, None)
        self._dropped.setdefault(
            address, contact.status.instance if contact and contact.status else ""
        )
        self._forget(address)
        return contact is not None

    def took(self, address: str, number: int, arrived: bool, now: float) -> None:
        """A take has ended. If its range has not arrived, the peer was busy, or has failed."""
        self._taking &= ~(1 << number)
        if (contact := self._contacts.get(address)) and contact.takes:
            contact.takes -= 1
            contact.busy_until = 0.0 if arrived else now + _BUSY_SECONDS
        if arrived:
            self.gained(number, now)
            self._served = now

    def gained(self, number: int, now: float) -> None:
        self.wanted &= ~(1 << number)
        self.claimed &= ~(1 << number)
        self._gained = now

    def fetched(self, seconds: float) -> None:
        """A claim has been read. Claim more at once for as long as that takes no longer."""
        self._claims -= 1
        self._quickest = min(self._quickest, seconds)
        keeps_up = seconds < 0.5 or self._quickest < seconds < 1.3 * self._quickest
        size = self._claim_size * 2 if keeps_up else self._claim_size
        self._claim_size = min(_LARGEST_CLAIM, max(1, size // 2 if seconds > self._slow else size))

    # What to do.

    def asks(self, now: float) -> list[str]:
        """The peers to ask now. Call `answered` for each."""
        self._find_neighbours(now)
        working = [it for it in self.earliest if self._may_help(it[0], now)][:OWNERS]
        is_early = len(working) < OWNERS or self.began < working[-1][1]
        self.owning = is_early or self._is_desperate(now)
        # Those that it has only heard of may be gone, so it asks them if nothing comes.
        is_cold = self.wanted == self._all and now > self._gained + _COLD_SECONDS
        for address, _ in working if self.owning or is_cold or self.is_starved(now) else ():
            self._add(address, now, sampled=False)
        due = [it for it in self._contacts.values() if it.due <= now and not it.asking]
        for contact in due:
            contact.asking = True
        return [contact.address for contact in due]

    def take(self, now: float) -> tuple[str, int] | None:
        """A peer, and a range to get from it. Call `took` once that has ended."""
        if self._taking.bit_count() >= TAKES_AT_ONCE:
            return None
        free = self.wanted & ~(self._taking | self.claimed)
        offers = [(it, it.status.have & free) for it in self._contacts.values() if it.status]
        nearby = _union(offer for it, offer in offers if it.near and it.busy_until <= now)
        offers = [
            (it, left)
            for it, offer in offers
            if it.busy_until <= now and (left := offer if it.near else offer & ~nearby)
        ]
        if not offers:
            return None
        self._random.shuffle(offers)
        contact, offer = min(offers, key=lambda offer: offer[0].takes)
        # At random, so that neighbours soon have different ranges to give one another.
        first = self._random.randrange(offer.bit_length())
        number = first + _lowest(offer >> first)
        self._taking |= 1 << number
        contact.takes += 1
        return contact.address, number

    def claim(self, now: float) -> list[int]:
        """Ranges to read from the origin. Call `gained` for each, and then `fetched`."""
        held = coming = theirs = owners = 0
        for contact in self._contacts.values():
            if (status := contact.status) is None:
                continue
            held |= status.have
            if not self._stalled(contact.address, now):
                coming |= status.claimed
                if status.owning and self.owning:
                    if contact.wins is None:
                        them, us = status.instance, self._instance
                        contact.wins = ranges_won(self._key, them, us, self._units)
                    theirs, owners = theirs | contact.wins & ~status.stale, owners + 1
        if coming & self.wanted or self._taking:
            self._served = now
        if not self.owning or self._claims >= _CLAIMS_AT_ONCE or not self.is_settled(now):
            return []
        others = coming if self._is_desperate(now) else coming | held | theirs
        free, numbers = self.wanted & ~(self.claimed | others), list[int]()
        self._claim_size = self._claim_size or max(1, _FIRST_CLAIM // (1 + owners))
        while free and len(numbers) < self._claim_size:
            unit = self._units[_lowest(free)]
            free &= ~unit
            if not unit & self._taking:
                self.claimed |= (missing := unit & self.wanted)
                numbers += (n for n in range(_lowest(unit), unit.bit_length()) if missing >> n & 1)
        self._claims += bool(numbers)
        return numbers

    @property
    def _slow(self) -> float:
        return max(1.0, 2 * self._quickest)

    def _is_desperate(self, now: float) -> bool:
        """Nothing has been on its way for long, as when lists disagree. It then helps itself."""
        return now > self._served + 2 * _PATIENCE_SECONDS

    def _may_help(self, address: str, now: float) -> bool:
        """A peer that has finished is no owner if, its version being weak, it may give nothing."""
        status = self._contacts[address].status if address in self._contacts else None
        if status and status.state == "ready":
            return bool(status.have & self.wanted)
        return not self._stalled(address, now)

    def _stalled(self, address: str, now: float) -> bool:
        contact = self._contacts.get(address)
        return contact is not None and now > contact.progress[1] + _PATIENCE_SECONDS

    def _forget(self, address: str) -> None:
        if self._loaders.pop(address, None) is not None:
            self.earliest = earliest(self._loaders)

    def _add(self, address: str, now: float, *, sampled: bool) -> None:
        is_new = address not in self._contacts and address not in self._dropped
        has_room = len(self._contacts) + len(self._dropped) < MOST_CONTACTS
        if is_new and has_room and address in self._members:
            self._contacts[address] = _Contact(address, self._members[address], now, sampled)

    def _find_neighbours(self, now: float) -> None:
        """In a large fleet, choose some at random: mostly in this zone, and known loaders first."""
        if len(self._members) <= _ALL_ASKED:
            return
        sampled = [it for it in self._contacts.values() if it.sampled]
        useful = [it.near for it in sampled if not _is_idle(it)]
        while len(useful) < _NEIGHBOURS:
            near = sum(useful) < _NEAR_NEIGHBOURS
            known = self._unused(self._loaders)
            guesses = self._unused(self._members) if self._guesses < _ALL_ASKED else []
            fitting = ([it for it in own if self._members[it] == near] for own in (known, guesses))
            if not (choices := next(filter(None, (*fitting, known, guesses)), None)):
                return
            address = self._random.choice(choices)
            self._guesses += address not in self._loaders
            self._add(address, now, sampled=True)
            useful.append(self._members[address])

    def _unused(self, addresses: Iterable[str]) -> list[str]:
        unused = (it for it in addresses if it not in self._contacts and it not in self._dropped)
        return [address for address in unused if address in self._members]


def _is_idle(contact: _Contact) -> bool:
    return contact.status is not None and contact.status.state == "idle"


def _lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def _union(masks: Iterable[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union
