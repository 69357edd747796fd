"""A simulated fleet that runs the daemon's own scheduling: `python -m benchmarks.fleet_simulation`.

Only the network is modelled. A transfer gets an equal share of its sender's link or of its
receiver's, whichever is less. The origin is one more sender. A question takes one round trip.
"""

import argparse
import random
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamer.units import MiB
from streamer_app.peers import Call
from streamer_app.peers.ranges import range_bytes
from streamer_app.peers.rendezvous import Callers
from streamer_app.peers.schedule import SENDS_AT_ONCE, Schedule
from streamer_app.peers.share import Share, answer
from streamer_app.peers.swarm import TICK_SECONDS

KEY = "model"
_SILENT_SECONDS = 5.0
_CLOCK_ERROR = 0.005
_LONGEST_SECONDS = 600.0


@dataclass(frozen=True)
class Fleet:
    nodes: int
    model_bytes: float = 16e9
    link_rate: float = 3e9
    origin_rate: float = 12.5e9
    asked: int | None = None
    """How many of the nodes are asked for the model. By default, all."""
    spread: float = 0.5
    """They are asked at random moments within this many seconds."""
    zones: int = 1
    step: float = 0.005
    """The clock's resolution, and the time of a round trip."""
    frozen: int = 0
    """This many owners stop answering, halfway through the time of one copy."""
    listed: float = 1.0
    """Each node's list has this fraction of the others."""
    seed: int = 0

    @property
    def one_copy(self) -> float:
        return self.model_bytes / min(self.link_rate, self.origin_rate)


class Outcome(NamedTuple):
    seconds: float
    copies_from_origin: float
    between_zones: float
    """The fraction of the bytes between peers."""
    most_contacts: int


class Node:
    def __init__(self, number: int, fleet: Fleet, chance: random.Random) -> None:
        self.number, self.zone = number, number % fleet.zones
        self.address, self.instance = f"node {number}", f"{chance.getrandbits(64):x}"
        self.callers, self.share = Callers(), None
        self.sending, self.next_tick, self.frozen = 0, 0.0, False
        self.contacts = set()

    @property
    def schedule(self) -> Schedule | None:
        return self.share and self.share.schedule

    def call(self) -> Call:
        fields = {"began": self.schedule.began, "port": 0, "age": 0.0, "weak": False, "lineage": ""}
        return Call.model_construct(instance=self.instance, owning=self.schedule.owning, **fields)


class Simulation:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.chance = fleet, random.Random(fleet.seed)
        self.nodes = [Node(number, fleet, self.chance) for number in range(fleet.nodes)]
        self.by_address = {node.address: node for node in self.nodes}
        count = -(-int(fleet.model_bytes) // range_bytes(int(fleet.model_bytes)))
        self.units, self.range_bytes = [1 << n for n in range(count)], fleet.model_bytes / count
        self.step, self.later, self.woken, self.loading = 0, defaultdict(list), set(), set()
        self.flows, self.new_flows = np.empty((0, 3)), []
        """A row for each transfer: its sender, its receiver and the bytes that are left."""
        self.on_arrival = []
        self.from_origin = self.from_peers = self.between_zones = 0

    @property
    def now(self) -> float:
        return self.step * self.fleet.step

    def run(self) -> Outcome:
        fleet = self.fleet
        self.loading = set(self.chance.sample(range(fleet.nodes), fleet.asked or fleet.nodes))
        for number in sorted(self.loading):
            self.after(self.chance.uniform(0, fleet.spread), self.begin, self.nodes[number])
        self.after(fleet.one_copy / 2, self.freeze)
        while self.loading:
            self.step += 1
            assert self.now < _LONGEST_SECONDS, f"{len(self.loading)} nodes never finished"
            for function, arguments in self.later.pop(self.step, ()):
                function(*arguments)
            self.move_bytes()
            for number in sorted(self.loading):
                node = self.nodes[number]
                if node.schedule and (number in self.woken or self.now >= node.next_tick):
                    self.tick(node)
            self.woken.clear()
        return Outcome(
            self.now,
            self.from_origin / len(self.units),
            self.between_zones / max(1, self.from_peers),
            max(len(node.contacts) for node in self.nodes),
        )

    def after(self, seconds, function, *arguments):
        self.later[self.step + max(1, round(seconds / self.fleet.step))].append(
            (function, arguments)
        )

    def begin(self, node):
        chance = random.Random(self.chance.random())
        began = 1000 + self.now + chance.gauss(0, _CLOCK_ERROR)
        schedule = Schedule(KEY, node.instance, began, self.units, chance, self.now)
        listed = (it for it in self.nodes if chance.random() < self.fleet.listed)
        members = {it.address: it.zone == node.zone for it in listed}
        schedule.set_members(members, node.callers.loaders(), self.now)
        node.share = Share("", schedule, lineage="")
        node.share.received = lambda: int(schedule.have.bit_count() * self.range_bytes)

    def freeze(self):
        owners = [node for node in self.nodes if node.schedule and node.schedule.owning]
        for node in owners[: self.fleet.frozen]:
            node.frozen = True
            self.loading.discard(node.number)

    def tick(self, node):
        schedule, now = node.schedule, self.now
        node.next_tick = now + TICK_SECONDS
        if not schedule.wanted:
            node.share.schedule = None
            return self.loading.discard(node.number)
        for address in schedule.asks(now):
            node.contacts.add(address)
            self.after(0, self.ask, node, self.by_address[address], node.call(), now)
        while take := schedule.take(now):
            self.after(0, self.take, node, self.by_address[take[0]], take[1], now)
        if numbers := schedule.claim(now):
            self.from_origin += len(numbers)
            nbytes = len(numbers) * self.range_bytes
            self.transfer(len(self.nodes), node, nbytes, self.fetched, node, numbers, now)

    def ask(self, node, peer, call, asked):
        if peer.frozen:
            return self.after(_SILENT_SECONDS, self.time_out, node, peer, None)
        status = answer(peer.instance, peer.share, peer.callers, call, node.address, self.now)
        if schedule := node.schedule:
            schedule.heard(peer.address, status, asked, self.now)
            schedule.answered(peer.address)
            self.woken.add(node.number)

    def take(self, node, peer, number, asked):
        status = peer.share.status(peer.instance, node.call(), self.now)
        if peer.sending >= SENDS_AT_ONCE and not peer.frozen:
            return self.took(node, peer, number, status, asked, False)
        peer.sending += 1
        arguments = node, peer, number, status, asked, True
        self.transfer(peer.number, node, self.range_bytes, self.took, *arguments)

    def took(self, node, peer, number, status, asked, arrived):
        peer.sending -= arrived
        if peer.frozen:
            return self.after(_SILENT_SECONDS, self.time_out, node, peer, number)
        self.from_peers += arrived
        self.between_zones += arrived and peer.zone != node.zone
        node.schedule.heard(peer.address, status, asked, self.now)
        node.schedule.took(peer.address, number, arrived, self.now)
        self.woken.add(node.number)

    def time_out(self, node, peer, number):
        if schedule := node.schedule:
            schedule.drop(peer.address)
            if number is not None:
                schedule.took(peer.address, number, False, self.now)

    def fetched(self, node, numbers, began):
        for number in numbers:
            node.schedule.gained(number, self.now)
        node.schedule.fetched(self.now - began)
        self.woken.add(node.number)

    def transfer(self, sender, node, nbytes, function, *arguments):
        self.new_flows.append((sender, node.number, nbytes))
        self.on_arrival.append((function, arguments))

    def move_bytes(self):
        flows = np.concatenate([self.flows, np.reshape(self.new_flows, (-1, 3))])
        senders, receivers = flows[:, 0].astype(int), flows[:, 1].astype(int)
        fleet, self.new_flows = self.fleet, []
        links = np.where(senders == fleet.nodes, fleet.origin_rate, fleet.link_rate)
        sent = links / np.bincount(senders)[senders]
        received = fleet.link_rate / np.bincount(receivers)[receivers]
        flows[:, 2] -= np.minimum(sent, received) * fleet.step
        ended, calls = (flows[:, 2] <= 0).tolist(), self.on_arrival
        self.flows = flows[flows[:, 2] > 0]
        self.on_arrival = [call for call, has in zip(calls, ended, strict=True) if not has]
        for (function, arguments), has_ended in zip(calls, ended, strict=True):
            if has_ended:
                function(*arguments)


def simulate(fleet: Fleet) -> Outcome:
    return Simulation(fleet).run()


def like_the_benchmark(asked: int = 8) -> Fleet:
    """The eight real daemons of `benchmarks.fleet`, whose two cores carry about 1 GB/s in all."""
    return Fleet(8, 512 * MiB, link_rate=1e9 / 8, origin_rate=64 * MiB, asked=asked, spread=0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", nargs="*", type=int, default=[100, 1000])
    parser.add_argument("--zones", type=int, default=3)
    asked = parser.parse_args()
    fleets = [like_the_benchmark(), like_the_benchmark(3)]
    fleets += [Fleet(nodes, zones=asked.zones) for nodes in asked.nodes]
    print(
        "| Simulated nodes | Asked | Seconds | Times one copy's | Copies from the origin ", end=""
    )
    print("| Between zones | Most peers of one node |\n|" + " ---: |" * 7)
    for fleet in fleets:
        seconds, copies, between, contacts = simulate(fleet)
        times = f"{seconds:.1f} | {seconds / fleet.one_copy:.2f}"
        row = f"{fleet.nodes} | {fleet.asked or fleet.nodes} | {times} | {copies:.2f}"
        print(f"| {row} | {between:.0%} | {contacts} |", flush=True)


if __name__ == "__main__":
    main()
