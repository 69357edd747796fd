"""The scheduling, in simulated fleets. A simulation fails if a node never finishes."""

from random import Random

import pytest

from benchmarks.fleet_simulation import Fleet, simulate
from streamer_app.peers.schedule import MOST_CONTACTS, Schedule, Status

SMALL = {"model_bytes": 2**27, "link_rate": 2**26, "origin_rate": 2**26, "step": 0.02}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("nodes", "asked"), [(2, 2), (8, 8), (8, 3), (20, 20), (300, 5)])
def test_the_origin_sends_one_copy(nodes, asked, seed):
    outcome = simulate(Fleet(nodes, asked=asked, seed=seed, **SMALL))
    assert outcome.copies_from_origin == 1


def test_a_large_fleet_has_bounded_contacts_and_stays_mostly_in_its_zones():
    fleet = Fleet(120, zones=3, **SMALL)
    outcome = simulate(fleet)
    assert outcome.most_contacts <= MOST_CONTACTS < fleet.nodes
    assert outcome.copies_from_origin < 1.5
    assert outcome.between_zones < 0.45  # Two thirds, if zones were ignored.


@pytest.mark.parametrize(("nodes", "frozen"), [(8, 2), (8, 7), (40, 8)])
def test_frozen_owners_cost_only_bytes(nodes, frozen):
    assert simulate(Fleet(nodes, frozen=frozen, **SMALL)).copies_from_origin < 3


@pytest.mark.parametrize("seed", range(3))
def test_lists_that_disagree_cost_only_bytes(seed):
    assert simulate(Fleet(10, listed=0.7, seed=seed, **SMALL)).copies_from_origin < 5


def test_a_peer_that_was_not_listening_yet_is_asked_again_but_a_faulty_one_is_not():
    schedule = Schedule("model", "me", 1.0, [1, 2], Random(0), 0.0)
    schedule.set_members({"late": True, "faulty": True}, [], 0.0)
    assert schedule.asks(0.0) == ["late", "faulty"]
    schedule.heard("faulty", Status("f", "loading", 2.0), 0.0, 0.1)
    for address in ("late", "faulty"):
        schedule.drop(address)
    schedule.called("late", Status("l", "loading", 3.0, owning=True), 1.0)
    schedule.called("faulty", Status("f", "loading", 2.0, owning=True), 1.0)
    assert schedule.asks(1.0) == ["late"]


def test_hearsay_adds_no_address():
    schedule = Schedule("model", "me", 1.0, [1, 2], Random(0), 0.0)
    schedule.set_members({"listed": True}, [("stranger", 0.1)], 0.0)
    schedule.heard("listed", Status("l", "loading", 2.0, loaders=[("stranger", 0.1)]), 0.0, 0.1)
    schedule.called("stranger", Status("s", "loading", 0.1, owning=True), 0.1)
    assert schedule.asks(60.0) == ["listed"]
