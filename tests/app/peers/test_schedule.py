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


def seconds_to_load(status_of, peers):
    """For one late loader of 128 ranges, from an origin that needs 8 s, beside such peers."""
    schedule = Schedule("model", "me", 100.0, [1 << n for n in range(128)], Random(0), 0.0)
    schedule.set_members(dict.fromkeys(map(str, range(peers)), True), [], now := 0.0)
    while schedule.wanted:
        for address in schedule.asks(now):
            schedule.heard(address, status_of(address), now, now)
            schedule.answered(address)
        numbers = schedule.claim(now)
        now += max(0.05, len(numbers) / 16)
        for number in numbers:
            schedule.gained(number, now)
        if numbers:
            schedule.fetched(len(numbers) / 16)
    return now


def test_peers_that_may_give_nothing_do_not_keep_a_late_loader_from_the_origin():
    assert seconds_to_load(lambda it: Status(it, "ready", stale=-1, lineage=it), 20) < 9


def test_one_that_has_to_help_itself_goes_on_at_full_speed():
    assert 20 < seconds_to_load(lambda it: Status(it, "loading", 1.0, owning=True), 8) < 30


def test_a_silent_peer_is_asked_but_not_waited_for_and_one_that_has_left_is_not_asked():
    schedule = Schedule("model", "me", 1.0, [1, 2], Random(0), 0.0)
    schedule.unawaited = {"silent"}
    many = dict.fromkeys(map(str, range(200)), True)
    schedule.set_members({"silent": True}, [], 0.0)
    assert schedule.asks(0.0) == ["silent"] and schedule.claim(0.0)
    schedule.set_members(many, [], 0.0)
    gone = min(many.keys() - schedule.asks(0.0))
    schedule.learn([(gone, 0.5)])
    schedule.set_members({it: True for it in many if it != gone}, [], 0.0)
    assert gone not in schedule.asks(60.0)
